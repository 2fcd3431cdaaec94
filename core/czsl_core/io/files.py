"""Checksums, atomic file writes, and the location of the cache."""

import hashlib
import os
import uuid
import zlib
from pathlib import Path

_BLOCK_BYTES = 1 << 20
_CRC_BYTES = 4


def cache_folder() -> Path:
    """Locate the project's cache, without creating it.

    Returns:
        `$CZSL_CACHE` if that is set, and otherwise `czsl-export` in the user's cache folder.
    """
    chosen = os.environ.get("CZSL_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "czsl-export"


def sha256(*paths: Path) -> str:
    """Compute one checksum of the contents of some files.

    Args:
        *paths: The files, which are hashed as if concatenated in this order.

    Returns:
        The SHA-256, in hexadecimal.
    """
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def write_atomically(path: Path, *parts: bytes, durable: bool = True) -> None:
    """Write a file so that readers see either the old contents or all of the new.

    Args:
        path: The file to create or replace. Missing parent folders are created.
        *parts: The contents, written one after another.
        durable: Whether to flush to disk first, so that the guarantee also survives a power cut.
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
    """Write a cache file, followed by its CRC.

    The CRC reveals damage from a power cut, which saves the slow flush to disk.

    Args:
        path: The file to create or replace.
        data: The contents.
    """
    write_atomically(path, data, _crc(data), durable=False)


def read_checked(path: Path) -> memoryview | None:
    """Read a cache file that `write_checked` wrote, and verify its CRC.

    Args:
        path: The file to read.

    Returns:
        The contents, or None if the file is missing or damaged.
    """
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
    """Choose a temporary name for a file or folder that is being written.

    Args:
        path: Where it will be when it is complete.

    Returns:
        A hidden, random name in the same folder, so that the final rename stays on one file system.
    """
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def fsync_file(path: Path) -> None:
    """Flush a file's contents to disk.

    Args:
        path: A file that this process may write to.
    """
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _crc(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC_BYTES, "little")
