"""Reads this process's memory use from Linux's /proc."""

import re
from pathlib import Path

_RESIDENT_FIELDS = {"own": "RssAnon", "mapped": "RssFile"}


def peak_memory_mb() -> float | None:
    """Read this process's peak resident memory, or return None on a system other than Linux.

    `getrusage` is not used, because it would count the parent process's peak too.
    """
    peak = proc_field("self/status", "VmHWM")
    return None if peak is None else _megabytes(peak)


def resident_mb() -> dict[str, float]:
    """Read this process's resident memory: anonymous under `own`, and memory-mapped files under `mapped`.

    The result is empty on a system other than Linux.
    """
    sizes = {}
    for kind, field in _RESIDENT_FIELDS.items():
        value = proc_field("self/status", field)
        if value:
            sizes[kind] = _megabytes(value)
    return sizes


def proc_field(file: str, field: str) -> str | None:
    """Read the value of the first `field: value` line of a file under /proc, or return None if there is none."""
    path = Path("/proc") / file
    if not path.exists():
        return None
    found = re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.MULTILINE)
    return found.group(1) if found else None


def _megabytes(value: str) -> float:
    """Convert a value such as "2048 kB", whose unit is 1,024 bytes."""
    kibibytes = int(value.split()[0])
    return kibibytes * 1024 / 1e6
