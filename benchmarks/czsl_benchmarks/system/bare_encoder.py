"""Runs a bundle's image encoder alone on a GPU, to show what the runtime adds to it and whether attention fused."""

import json
import re
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from czsl_core.types import Array
from czsl_runtime import EngineOptions
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.onnx_cuda_loader import cuda_session, load_runtime
from czsl_runtime.backends.trt.cache import EngineCache
from czsl_runtime.backends.trt.cuda_graph import Chain
from czsl_runtime.backends.trt.engine import Engine
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.backends.trt.pipeline import Pipeline
from czsl_runtime.bundle import Bundle
from czsl_runtime.timing import Latency, measure, measure_stages

# TensorRT's kernels, such as _gemm_mha_v2, and ONNX Runtime's operators Attention and MultiHeadAttention.
_FUSED_ATTENTION = re.compile(r"_f?mha(_|\b)|^(MultiHead)?Attention$")


@dataclass(frozen=True)
class BareEncoder:
    """The image encoder at batch 1, with no scorer and none of this runtime around it.

    Attributes:
        latency: On TensorRT, the GPU's compute time. On `onnx-cuda`, a call of a session with the default options.
        layers: The engine's layers, or the operators that ONNX Runtime runs.
        fused_attention: How many of those are a whole attention. A ViT should have one for each block.
    """

    latency: Latency
    layers: int
    fused_attention: int


def measure_bare_encoder(bundle: Bundle, backend: str, options: EngineOptions, seconds: float) -> BareEncoder:
    """Time and inspect the encoder that a GPU backend runs."""
    bundle = bundle.for_gpu()
    pixels = bundle.expected().pixels[:1]
    run = _run_session if backend == "onnx-cuda" else _run_engine
    latency, layers = run(bundle, backend, options, pixels, seconds)
    return BareEncoder(latency, len(layers), count_fused_attention(layers))


def count_fused_attention(layers: list[str]) -> int:
    """Count the names of layers or operators that are a whole attention."""
    return sum(bool(_FUSED_ATTENTION.search(name)) for name in layers)


def time_engine(cuda: Cuda, engine: Engine, pixels: Array, seconds: float) -> Latency:
    """Measure the compute time of one engine in a CUDA graph, for one input."""
    pipeline = Pipeline(cuda, Chain(cuda, [engine], {}, max_batch=1))
    outputs = [name for name, tensor in engine.tensors.items() if not tensor.is_input]
    try:
        stages = measure_stages(lambda: pipeline.time_stages(pixels, outputs), seconds)
    finally:
        pipeline.drain()
    assert stages is not None
    return stages["compute"]


def _run_engine(
    bundle: Bundle, backend: str, options: EngineOptions, pixels: Array, seconds: float
) -> tuple[Latency, list[str]]:
    trt = TensorRT.load(backend, device=options.device)
    cache = EngineCache(trt, bundle, options)
    cuda = Cuda(backend, options.device)
    with cuda.current():
        engine = Engine(trt, cache.plan(bundle.encoder).data, cache.kernels(bundle.encoder))
        with closing(engine), closing(cuda):
            return time_engine(cuda, engine, pixels, seconds), engine.layer_names()


def _run_session(
    bundle: Bundle, backend: str, options: EngineOptions, pixels: Array, seconds: float
) -> tuple[Latency, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        graph = bundle.folder / bundle.encoder
        session = cuda_session(load_runtime(), graph, {"device_id": str(options.device)}, Path(folder) / backend)
        session.run(None, {"pixels": pixels})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    operators = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
    return measure(lambda: session.run(None, {"pixels": pixels}), seconds), operators
