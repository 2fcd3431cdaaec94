"""This process's memory, as Linux reports it."""

import re
from pathlib import Path


def peak_memory_mb() -> float | None:
    """This process's peak resident memory, on Linux. getrusage would count its parent's too."""
    peak = proc_field("self/status", "VmHWM")
    return None if peak is None else int(peak.split()[0]) * 1024 / 1e6


def resident_mb() -> dict[str, float]:
    """This process's `own` resident memory and that `mapped` from files, on Linux."""
    fields = {"own": proc_field("self/status", "RssAnon"), "mapped": proc_field("self/status", "RssFile")}
    return {kind: int(value.split()[0]) * 1024 / 1e6 for kind, value in fields.items() if value}


def proc_field(file: str, field: str) -> str | None:
    path = Path("/proc") / file
    found = re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found.group(1) if found else None
