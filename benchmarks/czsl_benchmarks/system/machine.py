"""Describes the hardware and the library versions that a measurement was taken on."""

import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata

from czsl_benchmarks.system.jetson import Jetson
from czsl_core.errors import CzslError
from czsl_core.memory import proc_field
from czsl_core.threads import usable_cores
from czsl_runtime.backends.cuda import Cuda, Gpu

_PACKAGES = (
    "czsl-export",
    "numpy",
    "pillow",
    "onnxruntime",
    "onnxruntime-gpu",
    "cuda-bindings",
    "tensorrt",
    "tensorrt-cu12",
    "tensorrt-rtx",
    "tensorrt-rtx-cu12",
    "torch",
    "openvino",
)


@dataclass(frozen=True)
class Machine:
    """A computer and its libraries.

    Attributes:
        cpu: The processor's model name.
        cores: The cores that this process may use.
        system: The operating system and the architecture.
        gpu: The GPU, or None if cuda-bindings is missing or finds none.
        jetson: The board, or None if this is not a Jetson.
        versions: The versions of Python and of each relevant package that is installed.
    """

    cpu: str
    cores: int
    system: str
    gpu: Gpu | None
    jetson: Jetson | None
    versions: dict[str, str]

    @classmethod
    def here(cls, device: int = 0) -> "Machine":
        """Describe the machine that this process runs on, with the GPU whose index is `device`."""
        return cls(
            cpu=proc_field("cpuinfo", "model name") or platform.processor() or platform.machine(),
            cores=usable_cores(),
            system=f"{platform.system()} {platform.machine()}",
            gpu=_find_gpu(device),
            jetson=Jetson.here(),
            versions=_installed_versions(),
        )


def free_gpu_memory_mb(device: int) -> float | None:
    """Read the free memory of the whole GPU, which on a Jetson is the system's memory. None means there is no GPU."""
    try:
        cuda = Cuda("tensorrt", device)
        with cuda.current():
            free_bytes = cuda.call("cudaMemGetInfo")[0]
    except CzslError:
        return None
    return free_bytes / 1e6


def _find_gpu(device: int) -> Gpu | None:
    try:
        return Cuda("tensorrt", device).gpu()
    except CzslError:
        return None


def _installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
