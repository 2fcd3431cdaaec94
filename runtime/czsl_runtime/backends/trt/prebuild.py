"""Builds a bundle's engines ahead of their first use."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.files import write_atomically
from czsl_core.options import EngineOptions
from czsl_core.types import StrPath
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.registry import check_supported, open_backend, warn_if_slow_on_a_gpu
from czsl_runtime.backends.trt.cache import EngineCache
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import SCORER, Bundle


@dataclass(frozen=True)
class Build:
    """What `build` did.

    Attributes:
        backend: The library that built the engines.
        version: Its version.
        gpu: The GPU's name, or None if the engines were built without one, and so could not be checked.
        encoder: The image encoder's engine file.
        scorer: The scorer's engine file.
        cached: Whether all were already in the cache.
        seconds: How long it took.
    """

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
    """Build a bundle's TensorRT engines into the cache, and check them if there is a GPU.

    Args:
        bundle: The bundle's folder.
        backend: `tensorrt`, `tensorrt-rtx`, or `auto` for the first that is installed.
        out: A file to copy the image encoder's engine to.
        engine: The GPU, the engine cache and how engines are built.
        force: Rebuild cached engines, and overwrite `out`.

    Returns:
        Where the engines are, and what they were built for.

    Raises:
        CzslError: `out` cannot be used, TensorRT is missing, or the build fails.
        CheckFailed: The engines do not reproduce the bundle's expected outputs.
    """
    opened = Bundle.open(bundle).for_gpu()
    start = time.perf_counter()
    if out is not None and Path(out).is_dir():
        raise CzslError(f"{out} is a folder. Give --out a file name, or use --engine-cache.")
    if out is not None and Path(out).exists() and not force:
        raise CzslError(f"{out} exists. Choose another --out, or add --force.")

    engine = engine or EngineOptions()
    trt = TensorRT.load(backend, needs_gpu=False, device=engine.device)
    check_supported(opened, trt.name)
    cache = EngineCache(trt, opened, engine)
    with Cuda(trt.name, engine.device).current() if trt.gpu else contextlib.nullcontext():
        are_new = [cache.plan(graph, rebuild=force).is_new for graph in (opened.encoder, SCORER)]
    if trt.gpu is not None:
        open_backend(opened, trt.name, engine).close()  # this checks them, and replaces one that does not load
    else:
        warn_if_slow_on_a_gpu(opened)

    encoder = cache.plan(opened.encoder)
    scorer = cache.plan(SCORER)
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
