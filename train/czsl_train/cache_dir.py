"""The folder in which the outputs of frozen image and text encoders are cached between runs."""

import hashlib
from pathlib import Path

from czsl_core.io.files import cache_folder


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


def cache_room(limit_gb: float) -> int:
    """Measure the space that is left in the cache.

    Args:
        limit_gb: The limit for all encoders' outputs together.

    Returns:
        How many more bytes may be written.
    """
    # Names that start with a dot are another process's unfinished writes, which may vanish.
    used = sum(path.stat().st_size for path in cache_root().glob("*/[!.]*"))
    return max(int(limit_gb * 1e9) - used, 0)
