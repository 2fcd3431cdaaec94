"""Finds the image files under a folder."""

import os
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm"}
)


def find_photos(folder: Path) -> list[Path]:
    """Sorted, from every depth, and without the hidden files that operating systems leave."""
    photos, visited = [], set()
    for parent, folders, files in os.walk(folder.absolute(), followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(f for f in folders if not is_hidden(f) and os.path.realpath(Path(parent, f)) not in visited)
        photos += [Path(parent, f) for f in files if not is_hidden(f) and Path(f).suffix.lower() in IMAGE_SUFFIXES]
    return sorted(photos)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
