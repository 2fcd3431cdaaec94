"""Times a run's bare image encoder and eager PyTorch on a GPU at batch 1, with transfers as the backends have."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from czsl_benchmarks.speed.baselines import export_plainly
from czsl_benchmarks.system.bare_encoder import time_engine
from czsl_core.options import Deployment, EngineOptions
from czsl_core.types import Array
from czsl_export.inference.torch_backend import TorchBackend, load_run
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.onnx_cuda_loader import cuda_session, load_runtime
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.engine import Engine
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.session import Session
from czsl_runtime.timing import Latency, measure
from czsl_train.backbones.base import ImageEncoder
from czsl_train.model import Model
from czsl_train.run import Run


class BareImageEncoder(nn.Module):
    """The pretrained network alone: no input normalisation, no intermediate features and no heads."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        """Return the pretrained network's own output for normalised images [B, 3, H, W]."""
        return self.encoder.bare(images)


def time_gpu_eager(run: Path, seconds: float, device: str = "cuda") -> Latency:
    """Time a run in eager PyTorch from pixels to the top k, with an fp16 image encoder and its text already encoded."""
    stored = Run.open(run)
    session = load_run(stored, Deployment(), device=device)
    _image_encoder_of(session).half()
    pixels = _example(stored)
    return measure(lambda: session.backend.infer(pixels), seconds)


def time_gpu_plain_onnx(run: Path, seconds: float) -> Latency:
    """Time a run's bare fp32 image encoder, as torch exports it, in ONNX Runtime's CUDA provider with its defaults."""
    onnxruntime = load_runtime()
    encoder, pixels = _load_encoder_and_example(run, torch.float32)
    with _exported_image_encoder(encoder, pixels) as (graph, images):
        session = cuda_session(onnxruntime, graph, {})
        return measure(lambda: session.run(None, {"images": images}), seconds)


def time_gpu_plain_engine(run: Path, backend: str, seconds: float) -> Latency:
    """Time a run's bare image encoder, all in fp16, as a "tensorrt" or "tensorrt-rtx" engine in a CUDA graph.

    The result is the GPU compute time alone, which is what a bundle's is compared with.
    """
    trt = TensorRT.load(backend)
    encoder, pixels = _load_encoder_and_example(run, torch.float16)
    with _exported_image_encoder(encoder, pixels) as (graph, images):
        folder = graph.parent
        plan = build_plan(trt, graph, EngineOptions(max_batch=1), folder / "timings")
        with closing(Engine(trt, plan, folder / "kernels")) as engine, closing(Cuda(backend)) as cuda:
            return time_engine(cuda, engine, images, seconds)


def _image_encoder_of(run_session: Session) -> ImageEncoder:
    assert isinstance(run_session.backend, TorchBackend)
    return run_session.backend.model.tower


def _load_encoder_and_example(run: Path, dtype: torch.dtype) -> tuple[ImageEncoder, Array]:
    """Load a run's image encoder in `dtype`, and one of its validation photos [1, H, W, 3]."""
    stored = Run.open(run)
    encoder = Model.load(stored).tower.to(dtype)
    return encoder, _example(stored)


def _example(run: Run) -> Array:
    return run.record.framing.load(run.sample_photos()[0])[None]


@contextmanager
def _exported_image_encoder(encoder: ImageEncoder, pixels: Array) -> Iterator[tuple[Path, Array]]:
    """Yield a temporary ONNX graph from "images" to "features", and its input for `pixels` [1, H, W, 3]."""
    images = encoder.normalise(torch.tensor(pixels)).contiguous()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "image_encoder.onnx"
        export_plainly(BareImageEncoder(encoder).eval(), images, "images", ["features"], path)
        yield path, images.numpy()
