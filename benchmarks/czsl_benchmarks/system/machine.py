"""The hardware and versions that a measurement was taken on."""

import contextlib
import os
import platform
from dataclasses import dataclass
from importlib import metadata

from czsl_benchmarks.system.jetson import Jetson
from czsl_core.errors import CzslError
from czsl_core.memory import proc_field
from czsl_runtime.backends.cuda import Cuda, Gpu

_PACKAGES = (
    *("czsl-export", "numpy", "pillow", "onnxruntime", "onnxruntime-gpu"),
    *("cuda-bindings", "tensorrt", "tensorrt-rtx", "torch", "openvino"),
)


@dataclass(frozen=True)
class Machine:
    """`gpu` is None where cuda-bindings is missing or finds none."""

    cpu: str
    cores: int
    system: str
    gpu: Gpu | None
    jetson: Jetson | None
    versions: dict[str, str]

    @classmethod
    def here(cls) -> "Machine":
        versions, gpu = {"python": platform.python_version()}, None
        for name in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        with contextlib.suppress(CzslError):
            gpu = Cuda("tensorrt").gpu()
        cpu = proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(cpu, cores, f"{platform.system()} {platform.machine()}", gpu, Jetson.here(), versions)


def free_gpu_memory_mb() -> float | None:
    """Of the whole device, which on a Jetson is the system's memory."""
    try:
        return Cuda("tensorrt").call("cudaMemGetInfo")[0] / 1e6
    except CzslError:
        return None
