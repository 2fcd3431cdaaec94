"""Remembers, in this user's cache, where some of a run's photos are. The run itself holds no photo and no path."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from czsl_core.images.checksum import photo_checksum
from czsl_core.io.files import cache_folder, read_checked, write_checked
from czsl_core.types import Array


def remember_photos(key: Array, paths: Sequence[Path]) -> None:
    """Note some photos under the checksums `key` that a run stores, unless the cache cannot be written."""
    photos = [(str(path.absolute()), photo_checksum(path)) for path in paths]
    with contextlib.suppress(OSError):
        write_checked(_file(key), json.dumps(photos).encode())


def recall_photos(key: Array) -> list[Path]:
    """List those of the photos that were noted under `key` which are still there, and unchanged."""
    noted = read_checked(_file(key))
    paths = []
    for name, checksum in json.loads(bytes(noted)) if noted else ():
        with contextlib.suppress(OSError):
            if photo_checksum(Path(name)) == checksum:
                paths.append(Path(name))
    return paths


def _file(key: Array) -> Path:
    return cache_folder() / "photo-paths" / hashlib.sha256(key.tobytes()).hexdigest()[:24]
