"""The folder in which frozen towers' outputs are kept between runs."""

import hashlib
from pathlib import Path

from czsl_core.io.files import cache_folder


def cache_root() -> Path:
    return cache_folder() / "tokens"


def cache_subfolder(key: str) -> Path:
    """For the outputs that `key` describes."""
    return cache_root() / hashlib.sha256(key.encode()).hexdigest()[:24]


def cache_room(limit_gb: float) -> int:
    """How many more bytes may be written."""
    # Names with a dot are another process's unfinished writes, which may vanish.
    used = sum(path.stat().st_size for path in cache_root().glob("*/[!.]*"))
    return max(int(limit_gb * 1e9) - used, 0)
