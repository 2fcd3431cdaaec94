"""The folder in which the outputs of frozen image and text encoders are cached between runs."""

import hashlib
import time
from pathlib import Path

from czsl_core.io.eviction import evict
from czsl_core.io.files import cache_folder

_STARTED_AT = time.time()


def cache_root() -> Path:
    """Locate the feature cache's folder, which may not exist yet."""
    return cache_folder() / "tokens"


def cache_subfolder(key: str) -> Path:
    """Locate one encoder's cached outputs. `key` describes everything that they depend on, apart from the input."""
    digest = hashlib.sha256(key.encode()).hexdigest()
    return cache_root() / digest[:24]


def make_room(limit_gb: float, wanted_bytes: int) -> int:
    """Evict the least recently used files, and return how many more bytes may be written, which may be too few.

    `limit_gb` is for all encoders' outputs together. No file that was used since this process began is evicted.
    """
    limit = int(limit_gb * 1e9)
    # Names that start with a dot are another process's unfinished writes.
    used = evict(cache_root().glob("*/[!.]*"), limit - wanted_bytes, _STARTED_AT)
    return max(limit - used, 0)
