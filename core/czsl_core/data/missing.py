"""Explains a listed photo that does not exist, by the file that was probably meant."""

import functools
import os
import re
from pathlib import Path

from czsl_core.vocabulary import label_key

MISSING_PHOTO_ADVICE = "Restore them, or if a CSV has another machine's paths, give their folder as --image-root."
# Label Studio puts this before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def describe_missing(path: Path) -> str:
    """Say that a file does not exist, and name one that differs only in case, Unicode form or an upload's prefix."""
    near = _near_match(path)
    if near is None:
        return f"{path} does not exist."
    # Two Unicode forms look the same on a screen.
    return f"{path} does not exist, but {str(near)!a} does. Rename one to match the other."


def _near_match(path: Path) -> Path | None:
    if os.path.lexists(path):
        return path
    folder = _near_match(path.parent)
    if folder is None or not folder.is_dir():
        return None
    return _entries(folder, folder.stat().st_mtime_ns).get(_loose_name(path.name))


@functools.lru_cache(maxsize=64)
def _entries(folder: Path, _modified: int) -> dict[str, Path]:
    return {_loose_name(entry.name): entry for entry in folder.glob("*")}


def _loose_name(name: str) -> str:
    return _UPLOAD_PREFIX.sub("", label_key(name))
