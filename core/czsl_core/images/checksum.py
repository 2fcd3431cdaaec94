"""Checksums of photos, memoized so that one training run reads each file for hashing only once."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from czsl_core.io.files import sha256
from czsl_core.types import Array

# Checksums by path, size and modification time. It is None outside `memoize_photo_checksums`.
_memo: ContextVar[dict[tuple[Path, int, int], str] | None] = ContextVar("photo_checksums", default=None)


@contextlib.contextmanager
def memoize_photo_checksums() -> Iterator[None]:
    """Make `photo_checksum` remember its results until the block ends.

    The memo is not kept for longer, because a file can change while its size and modification time stay the same.
    """
    token = _memo.set({})
    try:
        yield
    finally:
        _memo.reset(token)


def photo_checksum(path: Path) -> str:
    """Compute the hexadecimal SHA-256 of a photo's file, or recall it inside `memoize_photo_checksums`."""
    if path.is_fifo():  # opening it would wait for a writer
        raise OSError(errno.EINVAL, "It is a pipe, and not a file", str(path))
    memo = _memo.get()
    if memo is None:
        return sha256(path)
    status = path.stat()
    key = (path, status.st_size, status.st_mtime_ns)
    if key not in memo:
        memo[key] = sha256(path)
    return memo[key]


def short_checksums(photos: Sequence[Path]) -> Array:
    """Identify N photos by the first 60 bits of their SHA-256, as int64 [N], which can be stored as a tensor."""
    return np.array([int(photo_checksum(photo)[:15], 16) for photo in photos], dtype=np.int64)
