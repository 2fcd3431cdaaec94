"""Checksums, and writes that either finish or leave nothing behind."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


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
    partial = _beside(path)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        if durable:
            _sync(partial)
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


@contextlib.contextmanager
def staged_folder(target: Path, owned: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder that takes `target`'s place if the block succeeds.

    Whatever the old folder holds besides the `owned` names is the user's, and moves to the new one.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = _beside(target)
    staging.mkdir()
    try:
        yield staging
        for path in filter(Path.is_file, staging.rglob("*")):
            _sync(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if not target.exists():
        staging.rename(target)
        return
    _exchange(staging, target)
    for path in staging.iterdir():
        if path.name not in owned:
            path.rename(target / path.name)
    shutil.rmtree(staging)


def _crc(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step on Linux, and otherwise by renames that delete nothing."""
    if sys.platform == "linux":
        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        if swap and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
            return
    aside = _beside(second)
    second.rename(aside)
    first.rename(second)
    aside.rename(first)
