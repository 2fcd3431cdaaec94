"""Lets only one command at a time write an output. The system releases a lock when its process dies."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.log import is_main_process


@contextlib.contextmanager
def exclusive(output: Path) -> Iterator[None]:
    """Claim an output file or folder until the block ends, through a hidden lock file beside it.

    Nothing is claimed on Windows, on a file system without locks, or where the lock file cannot be created. In
    distributed training, the main process claims the output for all.
    """
    target = Path(os.path.realpath(output))
    lock = target.parent / f".{target.name}.lock"
    descriptor = None
    if sys.platform != "win32" and is_main_process():
        try:
            descriptor = _acquire(lock)
        except BlockingIOError:
            raise CzslError(f"Another command is writing {output}. Wait for it, or choose another --out.") from None
        except OSError:
            pass  # if the output cannot be written either, its own check explains that
    try:
        yield
    finally:
        if descriptor is not None:
            lock.unlink(missing_ok=True)
            os.close(descriptor)


def _acquire(lock: Path) -> int:
    """Lock a file without waiting, and return its descriptor."""
    import fcntl

    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # its last holder deleted it between the opening and the locking
