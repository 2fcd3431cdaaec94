"""Replaces a folder so that, whenever the process dies, the old one or the new one is there whole."""

import contextlib
import ctypes
import glob
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from czsl_core.io.files import partial_name, sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def staged_folder(target: Path, owned: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder that takes `target`'s place if the block succeeds.

    Whatever the old folder holds besides the `owned` names is the user's, and moves to the new one.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    recover_interrupted_replace(target)
    _clear_leftovers(target, owned)
    staging = partial_name(target)
    staging.mkdir()
    with _claimed(staging):
        try:
            yield staging
            for path in filter(Path.is_file, staging.rglob("*")):
                sync(path)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        if not target.exists():
            staging.rename(target)
            return
        _exchange(staging, target)
        _dissolve(staging, target, owned)


def recover_interrupted_replace(target: Path) -> None:
    """Undo a swap that died between its renames."""
    target = target.resolve()
    if target.name and (aside := _aside(target)).is_dir():
        with contextlib.suppress(OSError):
            aside.rename(partial_name(target) if target.exists() else target)


def _clear_leftovers(target: Path, owned: Collection[str]) -> None:
    """Those of killed processes. A living one holds its folder's lock."""
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError), _claimed(leftover) as is_ours:
            if is_ours:
                _dissolve(leftover, target, owned)


def _dissolve(old: Path, target: Path, owned: Collection[str]) -> None:
    """Remove a folder that was replaced or never finished, but nothing of the user's."""
    theirs = [path for path in old.iterdir() if path.name not in owned and not path.name.startswith(".tmp")]
    for path in theirs:
        if target.is_dir() and not os.path.lexists(target / path.name):
            path.rename(target / path.name)
    if not any(map(os.path.lexists, theirs)):
        shutil.rmtree(old)


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[bool]:
    """Whether this process got the folder's lock. Where there are no locks, none ever does."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor, is_ours = os.open(folder, os.O_RDONLY), False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        yield is_ours
    finally:
        os.close(descriptor)


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step on Linux, and otherwise by renames that delete nothing."""
    if sys.platform == "linux":
        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        if swap and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
            return
    second.rename(_aside(second))
    first.rename(second)
    _aside(second).rename(first)
