"""The folder in which the outputs of frozen image and text encoders are cached between runs."""

import hashlib
import time
from pathlib import Path

from czsl_core.io.eviction import evict
from czsl_core.io.files import cache_folder

_STARTED_AT = time.time()


def cache_root() -> Path:
    """Locate the feature cache.

    Returns:
        Its folder, which may not exist yet.
    """
    return cache_folder() / "tokens"


def cache_subfolder(key: str) -> Path:
    """Locate the cached outputs of one encoder.

    Args:
        key: A description of everything that the outputs depend on, apart from the input.

    Returns:
        Their folder, which may not exist yet.
    """
    digest = hashlib.sha256(key.encode()).hexdigest()
    return cache_root() / digest[:24]


def make_room(limit_gb: float, wanted_bytes: int) -> int:
    """Evict the least recently used files to make space in the cache, but none that was used since this process began.

    Args:
        limit_gb: The limit for all encoders' outputs together.
        wanted_bytes: How much is about to be written.

    Returns:
        How many more bytes may be written, which may be less than was wanted.
    """
    limit = int(limit_gb * 1e9)
    # Names that start with a dot are another process's unfinished writes.
    used = evict(cache_root().glob("*/[!.]*"), limit - wanted_bytes, _STARTED_AT)
    return max(limit - used, 0)
