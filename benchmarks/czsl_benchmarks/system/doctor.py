"""Reports what is installed, which backends work and how fast, and how to fix those that do not."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from czsl_benchmarks.speed.latency import Benchmark, bench
from czsl_benchmarks.system.bare_encoder import BareEncoder, measure_bare_encoder
from czsl_benchmarks.system.machine import Machine
from czsl_core import isolation
from czsl_core.errors import CzslError, require_training
from czsl_core.io.files import write_atomically
from czsl_core.io.schema import to_json
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_export.verify import verify
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import BACKENDS, GPU_BACKENDS, probe
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import Check
from czsl_runtime.timing import SECONDS

# What a report tells of the bundle. It is meant to be shared, so it leaves out the labels.
_BUNDLE_KEYS = ("method", "backbone", "precision", "framing", "frame_size", "compression", "gpu_encoder")


@dataclass(frozen=True)
class Finding:
    """Whether one backend, or training, works here.

    Attributes:
        name: The backend's name, or "train, export".
        works: Whether it does.
        detail: What was checked if it works, and otherwise the cause and the fix.
        checks: The comparisons with a bundle's expected outputs, if it ran one.
        benchmark: Its speed on that bundle, if it was timed.
        bare_encoder: The speed and the layers of that bundle's encoder alone, if it was timed on a GPU.
    """

    name: str
    works: bool
    detail: str
    checks: tuple[Check, ...] = ()
    benchmark: Benchmark | None = None
    bare_encoder: BareEncoder | None = None


@dataclass(frozen=True)
class DoctorReport:
    """The machine and what works on it. `bundle` holds the settings that decide a bundle's speed, if one was run."""

    machine: Machine
    backends: tuple[Finding, ...]
    training: Finding
    bundle: dict[str, Any] | None = None


def doctor(
    bundle: StrPath | None = None,
    *,
    engine: EngineOptions | None = None,
    out: StrPath | None = None,
    seconds: float = SECONDS,
    force: bool = False,
) -> DoctorReport:
    """Check every backend, each in a process of its own, and the libraries for training.

    Args:
        bundle: A bundle whose expected outputs each backend must also reproduce.
        engine: Options for the GPU backends.
        out: A file to save the report in, as JSON. Each backend that works is then also timed on the bundle.
        seconds: The minimum duration of each measurement.
        force: Whether to replace `out`.

    Returns:
        One finding for each backend, and one for training.

    Raises:
        CzslError: If the bundle cannot be opened, or `out` cannot be used.
    """
    if out is not None:
        _check_out(Path(out), bundle, seconds, force)
    engine = engine or EngineOptions()
    # Opened first, so that a bad bundle is not blamed on every backend.
    summary = None if bundle is None else _summarize(Bundle.open(bundle))
    backends = tuple(_check_backend(name, bundle, engine, None if out is None else seconds) for name in BACKENDS)
    report = DoctorReport(Machine.here(engine.device), backends, _check_training(), summary)
    if out is not None:
        write_atomically(Path(out), to_json(report, indent=1).encode())
        log.info("Wrote %s", out)
    return report


def _check_out(out: Path, bundle: StrPath | None, seconds: float, force: bool) -> None:
    if bundle is None:
        raise CzslError("--out saves a bundle's checks and timings. Give doctor a bundle.")
    if not 0 < seconds < math.inf:
        raise CzslError("The seconds must be above 0.")
    if out.suffix != ".json" or out.is_dir():
        raise CzslError(f"--out must be a file whose name ends in .json, and {out} is not.")
    if out.resolve().parent == Path(bundle).resolve():
        raise CzslError(f"{out} is inside the bundle. Choose another --out.")
    if out.exists() and not force:
        raise CzslError(f"{out} exists. Choose another --out, or add --force.")


def _summarize(bundle: Bundle) -> dict[str, Any]:
    manifest = asdict(bundle.manifest)
    return {"pairs": len(bundle.scorer.pairs)} | {key: manifest[key] for key in _BUNDLE_KEYS}


def _check_backend(name: str, bundle: StrPath | None, engine: EngineOptions, seconds: float | None) -> Finding:
    try:
        return isolation.isolated(_run_backend, name, bundle, engine, seconds)
    except CzslError as error:
        return Finding(name, False, str(error))


def _run_backend(name: str, bundle: StrPath | None, engine: EngineOptions, seconds: float | None) -> Finding:
    """Check a backend, and time it if `seconds` is given. Raise CzslError if it cannot run."""
    probe(name)
    if bundle is None:
        return Finding(name, True, "Its library loads and finds its device. Give doctor a bundle to run it.")
    verification = verify(bundle, backend=name, engine=engine)
    if not verification.passed:
        detail = f"It gives wrong outputs. Run: czsl-export verify {bundle} --backend {name}"
        return Finding(name, False, detail, verification.checks)
    benchmark = None
    bare_encoder = None
    if seconds is not None:
        benchmark = bench(bundle, backend=name, engine=engine, seconds=seconds)
        if name in GPU_BACKENDS:
            bare_encoder = measure_bare_encoder(Bundle.open(bundle), name, engine, seconds)
    return Finding(name, True, "It gives the bundle's expected outputs.", verification.checks, benchmark, bare_encoder)


def _check_training() -> Finding:
    name = "train, export"
    try:
        require_training()
    except CzslError as error:
        return Finding(name, False, str(error))
    return Finding(name, True, "Their libraries are installed.")
