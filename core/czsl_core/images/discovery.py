"""Finds image files, and those that are copies of one another."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from czsl_core.io.files import sha256

# HEIC is here though Pillow cannot read it, so that a phone's photos get an error and are not passed over.
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".heic")
ANNOTATED_MARK = ".czsl-annotated"


def find_photos(folder: Path) -> list[Path]:
    """Sorted, from every depth, and without the hidden files that operating systems leave."""
    photos, visited = [], set()
    for parent, folders, files in os.walk(folder.absolute(), followlinks=True):
        visited.add(os.path.realpath(parent))
        wanted = (f for f in folders if not is_hidden(f) and not is_annotated(Path(parent, f)))
        folders[:] = sorted(f for f in wanted if os.path.realpath(Path(parent, f)) not in visited)
        photos += [Path(parent, name) for name in files if is_photo(name)]
    return sorted(photos)


def is_photo(name: str) -> bool:
    return not is_hidden(name) and name.lower().endswith(_SUFFIXES)


def is_annotated(folder: Path) -> bool:
    """Whether predict made it for its captioned copies, which must not be taken for photos."""
    return os.path.lexists(folder / ANNOTATED_MARK)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def originals(paths: Iterable[Path]) -> dict[Path, Path]:
    """For each path, the first that holds the same bytes. Only files of equal size are read."""
    found, by_size = {path: path for path in sorted(paths)}, defaultdict[int, list[Path]](list)
    for path in found:
        with contextlib.suppress(OSError):
            by_size[path.stat().st_size].append(path)
    firsts: dict[str, Path] = {}
    for path in (path for size, alike in by_size.items() if size and len(alike) > 1 for path in alike):
        with contextlib.suppress(OSError):
            found[path] = firsts.setdefault(sha256(path), path)
    return found
