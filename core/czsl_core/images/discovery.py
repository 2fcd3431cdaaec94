"""Finds the image files in a folder, and duplicates among them."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from czsl_core.images.checksum import photo_checksum

# HEIC is listed though Pillow cannot read it, so that a phone's photos get an error and are not silently skipped.
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".heic")
# `predict` puts a file of this name in the folder where it writes annotated copies.
ANNOTATED_MARK = ".czsl-annotated"


def find_photos(folder: Path) -> list[Path]:
    """List the image files in a folder and its subfolders, following symbolic links.

    Args:
        folder: Where to search. Hidden files, hidden subfolders and subfolders of annotated copies are skipped.

    Returns:
        Absolute paths, sorted.
    """
    photos: list[Path] = []
    visited = set()  # real paths, so that a loop of links ends
    for parent, subfolders, files in os.walk(folder.absolute(), followlinks=True):
        visited.add(os.path.realpath(parent))
        wanted = []
        for name in sorted(subfolders):
            path = Path(parent, name)
            if not is_hidden(name) and not is_annotated(path) and os.path.realpath(path) not in visited:
                wanted.append(name)
        subfolders[:] = wanted  # os.walk enters only these
        photos.extend(Path(parent, name) for name in files if is_photo(name))
    return sorted(photos)


def is_photo(name: str) -> bool:
    """Tell whether a file is an image, by its name alone.

    Args:
        name: The file's name.

    Returns:
        Whether it has an image's extension and is not hidden.
    """
    return not is_hidden(name) and name.lower().endswith(_SUFFIXES)


def is_annotated(folder: Path) -> bool:
    """Tell whether `predict` wrote annotated copies to a folder. Those must not be read back as input.

    Args:
        folder: Any path, which need not exist.

    Returns:
        Whether it contains `ANNOTATED_MARK`.
    """
    return os.path.lexists(folder / ANNOTATED_MARK)


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder should be skipped as hidden.

    Args:
        name: Its name, without parent folders.

    Returns:
        Whether it starts with a dot, or is a metadata folder that macOS or a Synology NAS leaves.
    """
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_originals(paths: Iterable[Path]) -> dict[Path, Path]:
    """Find the files that are byte-for-byte duplicates. Only files that share a size are read.

    Args:
        paths: The files to compare. An empty or unreadable one counts as unique.

    Returns:
        For each path, the first path in sorted order that has the same contents, which may be itself.
    """
    originals = {path: path for path in sorted(paths)}
    by_size: defaultdict[int, list[Path]] = defaultdict(list)
    for path in originals:
        with contextlib.suppress(OSError):
            by_size[path.stat().st_size].append(path)

    first_by_checksum: dict[str, Path] = {}
    for size, same_size in by_size.items():
        if size == 0 or len(same_size) == 1:
            continue
        for path in same_size:
            with contextlib.suppress(OSError):
                originals[path] = first_by_checksum.setdefault(photo_checksum(path), path)
    return originals
