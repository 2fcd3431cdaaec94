"""Trains and exports a model here, then measures every GPU backend and precision beside the baselines."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from czsl_benchmarks import bench, isolation, verify
from czsl_benchmarks.latency import Benchmark
from czsl_benchmarks.machine import Machine
from czsl_benchmarks.timing import Latency
from czsl_benchmarks.verification import Verification
from czsl_cli.output import print_table, to_json
from czsl_cli.pictures import draw_dataset
from czsl_cli.tables import print_machine
from czsl_core.errors import CzslError, require_training
from czsl_core.files import write_atomically
from czsl_core.progress import log
from czsl_core.wording import percent
from czsl_export import export
from czsl_runtime import EngineOptions
from czsl_runtime.backends.choice import GPU_BACKENDS, probe
from czsl_runtime.bundle import Precision
from czsl_train import TrainConfig, train

_EAGER, _PLAIN_ONNX, _PLAIN_ENGINE = "eager fp16", "plain ONNX tower", "plain fp16 {} tower"
_SPEED_UP_GOAL, _OVERHEAD_GOAL = 3.0, 1.05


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

    from czsl_train.towers.untrained import save_untrained_clip

    if architecture not in open_clip.list_models():
        raise CzslError(f"open_clip has no architecture '{architecture}'. Try ViT-B-16-quickgelu.")
    backbone = save_untrained_clip(folder / "clip", open_clip.get_model_config(architecture))
    data = draw_dataset(folder)
    train(data, folder / "run", TrainConfig(backbone=str(backbone), word_vectors="text-tower", epochs=5, cache_gb=0))
    return data, folder / "run"


def _baselines(run: Path, backends: list[str], seconds: float, errors: dict[str, str]) -> dict[str, Latency]:
    from czsl_benchmarks import gpu_baselines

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


def print_gpu_check(result: GpuCheck) -> None:
    print_machine(result.machine)
    rows = [(name, f"{latency.median:.2f}", "", "", "") for name, latency in result.baselines.items()]
    for v in result.variants:
        speed_up, overhead, parity = v.speed_up_over_eager, v.compute_over_plain_engine, v.verification.parity
        rows.append(
            (
                f"{v.backend} {v.precision}",
                f"{v.benchmark.batches[0].latency.median:.2f}",
                percent(parity.top1_agreement if parity else None),
                f"{speed_up:.2f}, {'met' if speed_up >= _SPEED_UP_GOAL else 'missed'}" if speed_up else "",
                f"{overhead:.2f}, {'met' if overhead <= _OVERHEAD_GOAL else 'missed'}" if overhead else "",
            )
        )
    goals = (f"Times eager (goal {_SPEED_UP_GOAL:g})", f"Over the plain engine (goal {_OVERHEAD_GOAL:g})")
    print_table((f"{result.architecture}, batch 1", "Median ms", "Top-1 as the run (%)", *goals), rows)
    for heading, problems in (("Not available", result.unavailable), ("FAILED", result.errors)):
        for label, problem in problems.items():
            print(f"{heading}: {label}. {problem}")
