"""Chooses how many CPU threads to use. Libraries count the machine's cores, which a container may not have."""

import math
import os
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def default_threads() -> int:
    """Choose the number of threads: `OMP_NUM_THREADS` if that is a positive number, and otherwise the usable cores."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else usable_cores()


def usable_cores() -> int:
    """Count the cores in this process's CPU affinity, or its CPU quota rounded up if that is smaller."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *(math.ceil(quota) for quota in _cpu_quotas())])


def _cpu_quotas() -> list[float]:
    """Read the limits, in cores, of this process's control group and those above it."""
    limits = []
    for line in _words(_OWN_CGROUPS):
        if line.startswith("0::/"):  # cgroup v2
            group = Path(line.removeprefix("0::/"))
            limits += [_words(_CGROUP_ROOT / folder / "cpu.max") for folder in (group, *group.parents)]
    version_1 = _CGROUP_ROOT / "cpu"
    limits.append(_words(version_1 / "cpu.cfs_quota_us") + _words(version_1 / "cpu.cfs_period_us"))
    # No limit is written "max" or "-1".
    return [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdecimal()]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
