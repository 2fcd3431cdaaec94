"""Trains and exports a model here, then measures every GPU backend and precision beside the baselines."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from czsl_benchmarks import bench, verify
from czsl_benchmarks.speed.latency import Benchmark
from czsl_benchmarks.system.machine import Machine
from czsl_core import isolation
from czsl_core.data.synthetic import draw_dataset
from czsl_core.errors import CzslError, require_training
from czsl_core.io.files import write_atomically
from czsl_core.io.schema import to_json
from czsl_core.log import log
from czsl_export import export
from czsl_export.verify import Verification
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import GPU_BACKENDS, probe
from czsl_runtime.bundle import Precision
from czsl_runtime.timing import Latency
from czsl_train import TrainConfig, train

_EAGER, _PLAIN_ONNX, _PLAIN_ENGINE = "eager fp16", "plain ONNX tower", "plain fp16 {} tower"


@dataclass(frozen=True)
class Variant:
    """At batch 1: eager's latency over this one's, and this one's GPU compute over the plain engine's."""

    backend: str
    precision: str
    verification: Verification
    benchmark: Benchmark
    speed_up_over_eager: float | None
    compute_over_plain_engine: float | None


@dataclass(frozen=True)
class GpuCheck:
    """`passed` is about errors and parity. Speed goals are reported, and fail nothing."""

    passed: bool
    architecture: str
    machine: Machine
    baselines: dict[str, Latency]
    variants: tuple[Variant, ...]
    unavailable: dict[str, str]
    errors: dict[str, str]


def run_gpu_check(out: Path, architecture: str, seconds: float) -> GpuCheck:
    require_training()
    unavailable: dict[str, str] = {}
    for name in GPU_BACKENDS:
        _attempt(unavailable, name, probe, name)
    backends = [name for name in GPU_BACKENDS if name not in unavailable]
    if not backends:
        raise CzslError("No GPU backend can run here. czsl-export doctor gives the cause and the fix for each.")
    errors: dict[str, str] = {}
    variants = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data, run, engine = *_train(folder, architecture), EngineOptions(cache=folder / "engines")
        baselines = _baselines(run, backends, seconds, errors)
        for precision in get_args(Precision):
            bundle, is_int8 = folder / precision, precision == "int8"
            if not (able := [backend for backend in backends if not is_int8 or backend != "onnx-cuda"]):
                continue
            try:
                export(run, bundle, precision=precision, backend=able[0], data=data if is_int8 else None)
            except CzslError as error:
                errors[f"export {precision}"] = str(error)
                continue
            for backend in able:
                label, on = f"{backend} {precision}", {"backend": backend, "engine": engine}
                verification = _attempt(errors, label, verify, bundle, run=run, data=data, **on)
                if verification and not verification.passed:
                    errors[label] = "; ".join(f"{c.name}: {c.detail}" for c in verification.checks if not c.passed)
                elif verification and (timing := _attempt(errors, label, bench, bundle, seconds=seconds, **on)):
                    variants.append(_variant(verification, timing, baselines))
    result = GpuCheck(not errors, architecture, Machine.here(), baselines, tuple(variants), unavailable, errors)
    card = result.machine.gpu.name if result.machine.gpu else "gpu"
    path = out / (re.sub(r"\W+", "-", f"{card} {architecture}".lower()) + ".json")
    write_atomically(path, to_json(result, indent=1).encode())
    log.info("Wrote %s", path)
    return result


def _attempt(errors: dict[str, str], label: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One backend's failure is recorded, and does not cost the others their figures."""
    log.info("%s: %s", label, function.__name__)
    try:
        return isolation.isolated(function, *args, **kwargs)
    except CzslError as error:
        errors[label] = str(error)
        return None


def _train(folder: Path, architecture: str) -> tuple[Path, Path]:
    """Speed does not depend on the weights, so the towers' are random."""
    import open_clip

    from czsl_train.backbones.random_clip import save_untrained_clip

    if architecture not in open_clip.list_models():
        raise CzslError(f"open_clip has no architecture '{architecture}'. Try ViT-B-16-quickgelu.")
    backbone = save_untrained_clip(folder / "clip", open_clip.get_model_config(architecture))
    data = draw_dataset(folder)
    train(data, folder / "run", TrainConfig(backbone=str(backbone), word_vectors="text-tower", epochs=5, cache_gb=0))
    return data, folder / "run"


def _baselines(run: Path, backends: list[str], seconds: float, errors: dict[str, str]) -> dict[str, Latency]:
    from czsl_benchmarks.speed import gpu_baselines

    found = {_EAGER: _attempt(errors, _EAGER, gpu_baselines.time_eager, run, seconds)}
    for backend in backends:
        if backend == "onnx-cuda":
            found[_PLAIN_ONNX] = _attempt(errors, _PLAIN_ONNX, gpu_baselines.time_plain_onnx, run, seconds)
        else:
            label = _PLAIN_ENGINE.format(backend)
            found[label] = _attempt(errors, label, gpu_baselines.time_plain_engine, run, backend, seconds)
    return {label: latency for label, latency in found.items() if latency}


def _variant(verification: Verification, timing: Benchmark, baselines: dict[str, Latency]) -> Variant:
    single, eager, plain = timing.batches[0], baselines.get(_EAGER), baselines.get(_PLAIN_ENGINE.format(timing.backend))
    speed_up = eager.median / single.latency.median if eager else None
    overhead = single.gpu["compute"].median / plain.median if plain and single.gpu else None
    return Variant(timing.backend, timing.precision, verification, timing, speed_up, overhead)
