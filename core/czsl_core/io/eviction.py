"""Keeps a cache to its size, by deleting the files that were used least recently."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path


def mark_used(path: Path) -> None:
    """Record that a cache file is in use, unless it is missing or read-only. Many file systems do not record reads."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def evict(files: Iterable[Path], limit_bytes: int, in_use_since: float) -> int:
    """Delete the least recently used of a cache's files until the rest fit a limit, and return the bytes that remain.

    Files that were used after `in_use_since`, which is a `time.time()`, are kept even if they exceed the limit.
    """
    entries = []
    for path in files:
        with contextlib.suppress(OSError):  # another process has just deleted it
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))

    total = sum(size for _, size, _ in entries)
    for last_used, size, path in sorted(entries):
        if total <= limit_bytes or last_used >= in_use_since:
            break
        with contextlib.suppress(OSError):
            path.unlink()
            total -= size
    return total
