"""The hardware and versions that a measurement was taken on."""

import contextlib
import os
import platform
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

_PACKAGES = ("czsl-export", "numpy", "pillow", "onnxruntime", "onnxruntime-gpu", "cuda-bindings")
_MODULES = ("tensorrt", "tensorrt_rtx", "torch")


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    system: str
    versions: dict[str, str]

    @classmethod
    def here(cls) -> "Machine":
        versions = {"python": platform.python_version()}
        for name in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        versions.update((name, str(sys.modules[name].__version__)) for name in _MODULES if sys.modules.get(name))
        cpu = _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(cpu, cores, f"{platform.system()} {platform.machine()}", versions)


def peak_memory_mb() -> float | None:
    """This process's peak resident memory, on Linux. getrusage would count its parent's too."""
    peak = _proc_field("self/status", "VmHWM")
    return None if peak is None else int(peak.split()[0]) * 1024 / 1e6


def _proc_field(file: str, field: str) -> str | None:
    path = Path("/proc") / file
    found = re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found.group(1) if found else None
