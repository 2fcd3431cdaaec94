"""Checksums, atomic file writes, and the location of the cache."""

import hashlib
import os
import uuid
import zlib
from pathlib import Path

_BLOCK_BYTES = 1 << 20
_CRC_BYTES = 4


def cache_folder() -> Path:
    """Locate the cache without creating it: `$CZSL_CACHE` if set, or else `czsl-export` in the user's cache folder."""
    chosen = os.environ.get("CZSL_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "czsl-export"


def sha256(*paths: Path) -> str:
    """Compute the hexadecimal SHA-256 of some files, as if they were concatenated in this order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def write_atomically(path: Path, *parts: bytes, durable: bool = True) -> None:
    """Write `parts` to a file so that readers see either the old contents or all of the new.

    Missing parent folders are created. `durable` flushes to disk first, so that the guarantee survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        if durable:
            fsync_file(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_checked(path: Path, data: bytes) -> None:
    """Write a cache file followed by its CRC, which reveals damage from a power cut without a slow flush to disk."""
    write_atomically(path, data, _crc(data), durable=False)


def read_checked(path: Path) -> memoryview | None:
    """Read a cache file that `write_checked` wrote, or return None if it is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    data = stored[:-_CRC_BYTES]
    crc = stored[-_CRC_BYTES:]
    if len(data) == 0 or _crc(data) != crc:
        return None
    return data


def partial_name(path: Path) -> Path:
    """Choose a hidden, random name beside `path` to write to, so that the final rename stays on one file system."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def fsync_file(path: Path) -> None:
    """Flush a file's contents to disk. This process must be allowed to write to it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _crc(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC_BYTES, "little")
