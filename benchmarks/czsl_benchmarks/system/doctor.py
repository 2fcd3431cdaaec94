"""Reports what is installed, which backends work, and how to fix those that do not."""

from dataclasses import dataclass

from czsl_benchmarks.system.machine import Machine
from czsl_core import isolation
from czsl_core.errors import CheckFailed, CzslError, require_training
from czsl_core.types import StrPath
from czsl_export.verify import verify
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import BACKENDS, probe
from czsl_runtime.bundle import Bundle


@dataclass(frozen=True)
class Finding:
    """Whether one backend, or training, works here.

    Attributes:
        name: The backend's name, or "train, export".
        works: Whether it does.
        detail: What was checked if it works, and otherwise the cause and the fix.
    """

    name: str
    works: bool
    detail: str


@dataclass(frozen=True)
class DoctorReport:
    """The machine, and what works on it."""

    machine: Machine
    backends: tuple[Finding, ...]
    training: Finding


def doctor(bundle: StrPath | None = None, *, engine: EngineOptions | None = None) -> DoctorReport:
    """Check every backend, each in a process of its own, and the libraries for training.

    Args:
        bundle: A bundle whose expected outputs each backend must also reproduce.
        engine: Options for the GPU backends.

    Returns:
        One finding for each backend, and one for training.

    Raises:
        CzslError: If the bundle cannot be opened.
    """
    if bundle is not None:
        Bundle.open(bundle)  # so that a bad bundle is not blamed on every backend
    backends = tuple(_check_backend(name, bundle, engine) for name in BACKENDS)
    training = _check_training()
    return DoctorReport(Machine.here(), backends, training)


def _check_backend(name: str, bundle: StrPath | None, engine: EngineOptions | None) -> Finding:
    try:
        detail = isolation.isolated(_run_backend, name, bundle, engine)
    except CzslError as error:
        return Finding(name, False, str(error))
    return Finding(name, True, detail)


def _run_backend(name: str, bundle: StrPath | None, engine: EngineOptions | None) -> str:
    """Say what the backend was found to do, or raise CzslError if it does not work."""
    probe(name)
    if bundle is None:
        return "Its library loads and finds its device. Give doctor a bundle to run it."
    if not verify(bundle, backend=name, engine=engine).passed:
        raise CheckFailed(f"It gives wrong outputs. Run: czsl-export verify {bundle} --backend {name}")
    return "It gives the bundle's expected outputs."


def _check_training() -> Finding:
    name = "train, export"
    try:
        require_training()
    except CzslError as error:
        return Finding(name, False, str(error))
    return Finding(name, True, "Their libraries are installed.")
