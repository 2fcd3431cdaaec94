"""What the GPU backends are compared with at batch 1. Each pays for its own copies, as they do."""

import tempfile
from contextlib import closing
from pathlib import Path

import torch

from czsl_benchmarks.speed.baselines import export_bare_tower
from czsl_core.types import Array
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.onnx_cuda import cuda_session, load_runtime
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.cuda_graph import Chain
from czsl_runtime.backends.trt.engine import Engine
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.backends.trt.pipeline import Pipeline
from czsl_runtime.timing import Latency, measure, measure_stages
from czsl_train.inference.torch_backend import TorchBackend, load_run
from czsl_train.model import Model
from czsl_train.run import Run


def time_eager(run: Path, seconds: float, device: str = "cuda") -> Latency:
    """The run in PyTorch with an fp16 tower and its text already encoded, from pixels to the top k."""
    stored = Run.open(run)
    backend, pixels = load_run(stored, "open", device=device).backend, stored.validation().pixels[:1]
    assert isinstance(backend, TorchBackend)
    backend.model.tower.half()
    return measure(lambda: backend.infer(pixels), seconds)


def time_plain_onnx(run: Path, seconds: float) -> Latency:
    """The fp32 tower alone, as torch exports it, in ONNX Runtime's CUDA provider with its defaults."""
    ort = load_runtime()
    with tempfile.TemporaryDirectory() as folder:
        graph, images = _export_tower(run, Path(folder), torch.float32)
        session = cuda_session(ort, graph, {})
        return measure(lambda: session.run(None, {"images": images}), seconds)


def time_plain_engine(run: Path, backend: str, seconds: float) -> Latency:
    """GPU compute time of the tower alone, all in fp16, as an engine in a CUDA graph."""
    trt = TensorRT.load(backend)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        graph, images = _export_tower(run, folder, torch.float16)
        plan = build_plan(trt, graph, 1, folder / "timings")
        with closing(Engine(trt, plan, folder / "kernels")) as engine, closing(Cuda(backend)) as cuda:
            pipeline = Pipeline(cuda, Chain(cuda, [engine], {}, 1))
            stages = measure_stages(lambda: pipeline.time_stages(images, ["features"]), seconds)
            pipeline.drain()
    assert stages is not None
    return stages["compute"]


def _export_tower(run: Path, folder: Path, dtype: torch.dtype) -> tuple[Path, Array]:
    stored = Run.open(run)
    return export_bare_tower(Model.load(stored).tower.to(dtype), stored.validation().pixels[:1], folder)
