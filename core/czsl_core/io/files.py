"""Checksums, and writes that either finish or leave nothing behind."""

import hashlib
import os
import uuid
import zlib
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("CZSL_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "czsl-export"


def sha256(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def write_atomically(path: Path, *parts: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one. `durable` also holds that through a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_checked(path: Path, data: bytes) -> None:
    """Write a cache file. Its CRC stands in for a slow sync, by showing what a power cut did."""
    write_atomically(path, data, _crc(data), durable=False)


def read_checked(path: Path) -> memoryview | None:
    """What `write_checked` wrote, or None if it is missing or damaged."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return None
    return data[:-4] if len(data) > 4 and _crc(data[:-4]) == data[-4:] else None


def _crc(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
