"""What is installed, which backends work, and what fixes those that do not."""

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
    name: str
    works: bool
    detail: str


@dataclass(frozen=True)
class DoctorReport:
    machine: Machine
    backends: tuple[Finding, ...]
    training: Finding


def doctor(bundle: StrPath | None = None, *, engine: EngineOptions | None = None) -> DoctorReport:
    """With a `bundle`, each backend also has to give its expected outputs."""
    if bundle is not None:
        Bundle.open(bundle)
    backends = []
    for name in BACKENDS:
        try:
            backends.append(Finding(name, True, isolation.isolated(_try_backend, name, bundle, engine)))
        except CzslError as error:
            backends.append(Finding(name, False, str(error)))
    try:
        require_training()
        training = Finding("train, export", True, "Their libraries are installed.")
    except CzslError as error:
        training = Finding("train, export", False, str(error))
    return DoctorReport(Machine.here(), tuple(backends), training)


def _try_backend(name: str, bundle: StrPath | None, engine: EngineOptions | None) -> str:
    probe(name)
    if bundle is None:
        return "Its library loads and finds its device. Give doctor a bundle to run it."
    if not verify(bundle, backend=name, engine=engine).passed:
        raise CheckFailed(f"It gives wrong outputs. Run: czsl-export verify {bundle} --backend {name}")
    return "It gives the bundle's expected outputs."
