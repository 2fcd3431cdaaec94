"""The hardware and versions that a measurement was taken on."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from czsl_benchmarks.jetson import Jetson
from czsl_core.errors import CzslError
from czsl_runtime.cuda import Cuda, Gpu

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
        cpu = _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(cpu, cores, f"{platform.system()} {platform.machine()}", gpu, Jetson.here(), versions)


def peak_memory_mb() -> float | None:
    """This process's peak resident memory, on Linux. getrusage would count its parent's too."""
    peak = _proc_field("self/status", "VmHWM")
    return None if peak is None else int(peak.split()[0]) * 1024 / 1e6


def resident_mb() -> dict[str, float]:
    """This process's `own` resident memory and that `mapped` from files, on Linux."""
    fields = {"own": _proc_field("self/status", "RssAnon"), "mapped": _proc_field("self/status", "RssFile")}
    return {kind: int(value.split()[0]) * 1024 / 1e6 for kind, value in fields.items() if value}


def free_gpu_memory_mb() -> float | None:
    """Of the whole device, which on a Jetson is the system's memory."""
    try:
        return Cuda("tensorrt").call("cudaMemGetInfo")[0] / 1e6
    except CzslError:
        return None


def _proc_field(file: str, field: str) -> str | None:
    path = Path("/proc") / file
    found = re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found.group(1) if found else None
