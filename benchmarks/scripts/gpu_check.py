"""Trains and exports a model on this machine, then verifies and times every GPU backend and precision."""

import argparse
import logging
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from czsl_benchmarks.speed.latency import Benchmark, bench
from czsl_benchmarks.system.machine import Machine
from czsl_cli.output import print_table
from czsl_cli.output.diagnostics import print_machine
from czsl_core import isolation
from czsl_core.data.synthetic import draw_dataset
from czsl_core.errors import CzslError, require_training
from czsl_core.formatting import percent
from czsl_core.io.files import write_atomically
from czsl_core.io.schema import to_json
from czsl_core.log import log
from czsl_export import export
from czsl_export.verify import Verification, verify
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import GPU_BACKENDS, backend_spec, probe
from czsl_runtime.manifest import Precision
from czsl_runtime.timing import Latency
from czsl_train import TrainConfig, train

_SPEED_UP_GOAL = 3.0
_OVERHEAD_GOAL = 1.05
# The baselines' keys in the JSON result. The last takes the backend's name.
_EAGER = "eager fp16"
_PLAIN_ONNX = "plain ONNX tower"
_PLAIN_ENGINE = "plain fp16 {} tower"


@dataclass(frozen=True)
class GpuVariant:
    """One precision on one backend, which passed verification.

    Attributes:
        speed_up_over_eager: Eager PyTorch's latency divided by this one's, at batch 1.
        compute_over_plain_engine: Its GPU compute time divided by that of the bare image encoder's engine, at batch 1.
    """

    backend: str
    precision: str
    verification: Verification
    benchmark: Benchmark
    speed_up_over_eager: float | None
    compute_over_plain_engine: float | None


@dataclass(frozen=True)
class GpuCheck:
    """The result of the check.

    Attributes:
        passed: Whether there were no errors and no failures of parity. A missed speed goal fails nothing.
        baselines: Each baseline's latency at batch 1.
        unavailable: The reason for each backend that cannot run here.
        errors: The message of each export, baseline or variant that failed.
    """

    passed: bool
    architecture: str
    machine: Machine
    baselines: dict[str, Latency]
    variants: tuple[GpuVariant, ...]
    unavailable: dict[str, str]
    errors: dict[str, str]


def run_gpu_check(out: Path, architecture: str, seconds: float) -> GpuCheck:
    """Verify and time every precision on every GPU backend that works here, and save the result as JSON in `out`.

    The open_clip `architecture` gets random weights, so nothing is downloaded. The file is named after it and the GPU.
    One backend's failure is recorded, and does not stop the others.
    """
    require_training()
    unavailable: dict[str, str] = {}
    for backend in GPU_BACKENDS:
        _try_isolated(unavailable, backend, probe, backend)
    backends = [backend for backend in GPU_BACKENDS if backend not in unavailable]
    if not backends:
        raise CzslError("No GPU backend can run here. czsl-export doctor gives the cause and the fix for each.")

    with tempfile.TemporaryDirectory() as folder:
        data, run = _train_on_synthetic_data(Path(folder), architecture)
        measurer = _Measurer(Path(folder), data, run, backends, seconds)
        baselines = measurer.time_baselines()
        variants = []
        for precision in get_args(Precision):
            variants += measurer.measure_precision(precision, baselines)

    errors = measurer.errors
    result = GpuCheck(not errors, architecture, Machine.here(), baselines, tuple(variants), unavailable, errors)
    _save(result, out)
    return result


class _Measurer:
    """Measures one run's baselines and bundles on the GPU, and collects whatever fails in `errors`."""

    def __init__(self, folder: Path, data: Path, run: Path, backends: list[str], seconds: float) -> None:
        self._folder = folder
        self._data = data
        self._run = run
        self._backends = backends
        self._seconds = seconds
        self.errors: dict[str, str] = {}

    def time_baselines(self) -> dict[str, Latency]:
        """Time eager PyTorch, and the bare image encoder on each backend."""
        from . import gpu_baselines

        latencies = {}

        def time_baseline(label: str, function: Callable[..., Latency], *args: Any) -> None:
            latency = _try_isolated(self.errors, label, function, self._run, *args, seconds=self._seconds)
            if latency is not None:
                latencies[label] = latency

        time_baseline(_EAGER, gpu_baselines.time_gpu_eager)
        for backend in self._backends:
            if backend == "onnx-cuda":
                time_baseline(_PLAIN_ONNX, gpu_baselines.time_gpu_plain_onnx)
            else:
                time_baseline(_PLAIN_ENGINE.format(backend), gpu_baselines.time_gpu_plain_engine, backend)
        return latencies

    def measure_precision(self, precision: Precision, baselines: dict[str, Latency]) -> list[GpuVariant]:
        """Export one bundle, and measure it on each backend that supports its precision."""
        backends = self._backends
        int8_calibration_data = None
        if precision == "int8":
            backends = [backend for backend in backends if backend_spec(backend).int8_form == "tensorrt"]
            int8_calibration_data = self._data
        if not backends:
            return []
        bundle = self._folder / precision
        try:
            export(self._run, bundle, precision=precision, backend=backends[0], data=int8_calibration_data)
        except CzslError as error:
            self.errors[f"export {precision}"] = str(error)
            return []
        variants = [self._measure_variant(bundle, precision, backend, baselines) for backend in backends]
        return [variant for variant in variants if variant is not None]

    def _measure_variant(
        self, bundle: Path, precision: Precision, backend: str, baselines: dict[str, Latency]
    ) -> GpuVariant | None:
        label = f"{backend} {precision}"
        engine = EngineOptions(cache=self._folder / "engines")
        verification = _try_isolated(
            self.errors, label, verify, bundle, run=self._run, data=self._data, backend=backend, engine=engine
        )
        if verification is None:
            return None
        if not verification.passed:
            failures = [f"{check.name}: {check.detail}" for check in verification.checks if not check.passed]
            self.errors[label] = "; ".join(failures)
            return None
        benchmark = _try_isolated(
            self.errors, label, bench, bundle, seconds=self._seconds, backend=backend, engine=engine
        )
        if benchmark is None:
            return None
        return _compare_with_baselines(verification, benchmark, baselines)


def _try_isolated(errors: dict[str, str], label: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` in a process of its own. If it fails, record why in `errors[label]` and return None."""
    log.info("%s: %s", label, function.__name__)
    try:
        return isolation.isolated(function, *args, **kwargs)
    except CzslError as error:
        errors[label] = str(error)
        return None


def _train_on_synthetic_data(folder: Path, architecture: str) -> tuple[Path, Path]:
    """Return the data and the run. Speed does not depend on the weights, so the backbone's are random."""
    import open_clip

    from .random_clip import save_untrained_clip

    if architecture not in open_clip.list_models():
        raise CzslError(f"open_clip has no architecture '{architecture}'. Try ViT-B-16-quickgelu.")
    backbone = save_untrained_clip(folder / "clip", open_clip.get_model_config(architecture))
    data = draw_dataset(folder)
    run = folder / "run"
    train(data, run, TrainConfig(backbone=str(backbone), word_vectors="text-tower", epochs=5, cache_gb=0))
    return data, run


def _compare_with_baselines(
    verification: Verification, benchmark: Benchmark, baselines: dict[str, Latency]
) -> GpuVariant:
    batch_1 = benchmark.batches[0]
    eager = baselines.get(_EAGER)
    plain_engine = baselines.get(_PLAIN_ENGINE.format(benchmark.backend))
    speed_up = eager.median / batch_1.latency.median if eager else None
    overhead = batch_1.gpu["compute"].median / plain_engine.median if plain_engine and batch_1.gpu else None
    return GpuVariant(benchmark.backend, benchmark.precision, verification, benchmark, speed_up, overhead)


def _save(result: GpuCheck, folder: Path) -> None:
    gpu_name = result.machine.gpu.name if result.machine.gpu else "gpu"
    stem = re.sub(r"\W+", "-", f"{gpu_name} {result.architecture}".lower())
    path = folder / f"{stem}.json"
    write_atomically(path, to_json(result, indent=1).encode())
    log.info("Wrote %s", path)


def _print_result(result: GpuCheck) -> None:
    """Print the GPU baselines, each backend and precision against the speed goals, and what failed."""
    print_machine(result.machine)
    header = (
        f"{result.architecture}, batch 1",
        "Median ms",
        "Top-1 agreement (%)",
        f"Speed-up over eager (goal {_SPEED_UP_GOAL:g})",
        f"Compute over plain engine (goal {_OVERHEAD_GOAL:g})",
    )
    baseline_rows = [[name, f"{latency.median:.2f}", "", "", ""] for name, latency in result.baselines.items()]
    variant_rows = [_gpu_variant_row(variant) for variant in result.variants]
    print_table(header, baseline_rows + variant_rows)
    for heading, reasons in (("Not available", result.unavailable), ("FAILED", result.errors)):
        for name, reason in reasons.items():
            print(f"{heading}: {name}. {reason}")


def _gpu_variant_row(variant: GpuVariant) -> list[str]:
    parity = variant.verification.parity
    speed_up = variant.speed_up_over_eager
    overhead = variant.compute_over_plain_engine
    return [
        f"{variant.backend} {variant.precision}",
        f"{variant.benchmark.batches[0].latency.median:.2f}",
        percent(parity.top1_agreement if parity else None),
        _format_goal(speed_up, met=speed_up >= _SPEED_UP_GOAL) if speed_up else "",
        _format_goal(overhead, met=overhead <= _OVERHEAD_GOAL) if overhead else "",
    ]


def _format_goal(ratio: float, met: bool) -> str:
    return f"{ratio:.2f}, {'met' if met else 'missed'}"


def main(arguments: list[str] | None = None) -> int:
    """Run the check, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="the folder for the results")
    parser.add_argument("--architecture", default="ViT-B-16-quickgelu", help="the open_clip ViT to time")
    parser.add_argument("--seconds", type=float, default=3.0, help="the minimum duration of each measurement")
    options = parser.parse_args(arguments)
    try:
        result = run_gpu_check(options.out, options.architecture, options.seconds)
    except CzslError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    _print_result(result)
    return 0 if result.passed else 1


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    sys.exit(main())
