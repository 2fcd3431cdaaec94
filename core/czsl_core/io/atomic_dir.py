"""Replaces a folder atomically: whenever the process dies, either the old folder or the new one is complete.

The new folder is written under a hidden name beside the target, and then swapped with it.
"""

import contextlib
import ctypes
import glob
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from czsl_core.io.files import fsync_file, partial_name

# Arguments of Linux's renameat2 system call.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# What safetensors leaves behind if it is killed while writing.
_SAFETENSORS_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}")


@contextlib.contextmanager
def staged_folder(target: Path, owned: Collection[str]) -> Iterator[Path]:
    """Provide an empty folder that replaces `target` if the block succeeds, and is deleted if it fails.

    `owned` has the relative paths that this program writes. Anything else in the old folder is the user's, and moves to
    the new one.
    """
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    recover_interrupted_replace(target)
    _remove_abandoned_folders(target, owned)
    staging = partial_name(target)
    staging.mkdir()
    with _try_lock(staging):
        try:
            yield staging
            for path in staging.rglob("*"):
                if path.is_file():
                    fsync_file(path)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        if not target.exists():
            staging.rename(target)
            return
        _swap(staging, target)
        _remove_keeping_user_files(staging, target, owned)  # `staging` is now the old folder


@contextlib.contextmanager
def scratch_folder(output: Path) -> Iterator[Path]:
    """Provide an empty, hidden folder beside `output` for intermediate files, and delete it when the block ends.

    One that a killed command left is cleared, so the caller must have claimed `output` with `exclusive`.
    """
    folder = output.with_name(f".{output.name}.scratch")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def recover_interrupted_replace(target: Path) -> None:
    """Repair a swap of `target` whose process died between two renames. It does nothing if there was none."""
    target = Path(os.path.realpath(target))
    if not target.name:  # the root of the file system
        return
    backup = _backup_name(target)
    if not backup.is_dir():
        return
    with contextlib.suppress(OSError):
        if target.exists():
            backup.rename(partial_name(target))  # the new folder is in place, and the next write removes this one
        else:
            backup.rename(target)


def _remove_abandoned_folders(target: Path, owned: Collection[str]) -> None:
    """Remove the staging folders of killed processes. A running process holds the lock on its own."""
    random_part = "[0-9a-f]" * 8
    for staging in target.parent.glob(f".{glob.escape(target.name)}.{random_part}.partial"):
        with contextlib.suppress(OSError), _try_lock(staging) as is_locked:
            if is_locked:
                _remove_keeping_user_files(staging, target, owned)


def _remove_keeping_user_files(old: Path, target: Path, owned: Collection[str]) -> None:
    """Move the user's files from a replaced or unfinished folder to `target`, and delete it if none remain."""
    user_files = [
        path for path in old.iterdir() if path.name not in owned and not _SAFETENSORS_TEMPORARY.fullmatch(path.name)
    ]
    for path in user_files:
        destination = target / path.name
        prefix = f"{path.name}/"
        owned_inside = [name.removeprefix(prefix) for name in owned if name.startswith(prefix)]
        if owned_inside and path.is_dir() and not path.is_symlink():
            _remove_keeping_user_files(path, destination, owned_inside)
        elif target.is_dir() and not os.path.lexists(destination):
            path.rename(destination)
    if not any(os.path.lexists(path) for path in user_files):
        shutil.rmtree(old)


@contextlib.contextmanager
def _try_lock(folder: Path) -> Iterator[bool]:
    """Lock a folder without waiting, and yield whether that worked. It never does on a system without locks."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    is_locked = False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


def _backup_name(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _swap(staging: Path, target: Path) -> None:
    """Swap two folders: in one step on Linux, and otherwise by three renames that delete nothing."""
    if sys.platform == "linux":
        renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
        if renameat2 is not None:
            status = renameat2(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)
            if status == 0:
                return
    backup = _backup_name(target)
    target.rename(backup)
    staging.rename(target)
    backup.rename(staging)
