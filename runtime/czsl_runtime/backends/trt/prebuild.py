"""Builds a bundle's engines ahead of their first use."""

import time
from dataclasses import dataclass
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.files import write_atomically
from czsl_core.types import StrPath
from czsl_runtime.backends.registry import check_suits, open_backend
from czsl_runtime.backends.trt.cache import EngineCache, EngineOptions
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import ENCODER, SCORER, Bundle


@dataclass(frozen=True)
class Build:
    """`gpu` is None where the engines were built without one, and so could not be checked."""

    backend: str
    version: str
    gpu: str | None
    encoder: Path
    scorer: Path
    cached: bool
    seconds: float


def build(
    bundle: StrPath,
    backend: str = "auto",
    *,
    out: StrPath | None = None,
    engine: EngineOptions | None = None,
    force: bool = False,
) -> Build:
    """Put both engines in the cache, and copy the encoder's to `out`. `force` rebuilds and replaces."""
    stored, start = Bundle.open(bundle), time.perf_counter()
    if out is not None and Path(out).is_dir():
        raise CzslError(f"{out} is a folder. Give --out a file name, or use --engine-cache.")
    if out is not None and Path(out).exists() and not force:
        raise CzslError(f"{out} exists. Choose another --out, or add --force.")
    trt = TensorRT.load(backend, needs_gpu=False)
    check_suits(stored, trt.name)
    cache = EngineCache(trt, stored, engine or EngineOptions())
    are_new = [cache.plan(graph, rebuild=force).is_new for graph in (ENCODER, SCORER)]
    if trt.gpu is not None:
        open_backend(stored, trt.name, engine).close()  # this checks them, and replaces one that does not load
    encoder, scorer = cache.plan(ENCODER), cache.plan(SCORER)
    if out is not None:
        write_atomically(Path(out), encoder.data)
    return Build(
        backend=trt.name,
        version=trt.api.__version__,
        gpu=trt.gpu.name if trt.gpu else None,
        encoder=encoder.path if out is None else Path(out),
        scorer=scorer.path,
        cached=not any(are_new),
        seconds=time.perf_counter() - start,
    )
