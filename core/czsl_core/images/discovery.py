"""Finds the image files in a folder, and duplicates among them."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from czsl_core.images.checksum import photo_checksum
from czsl_core.log import log

# A file that was downloaded from a URL may keep its query, as in "x.jpg?w=300".
_PHOTO_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|jp2|j2k|png|webp|tiff?|bmp|gif|avif|hei[cf]|p[bgnp]m|tga)(\?[^?/]*=.*)?\Z", re.IGNORECASE
)
# What operating systems and a Synology NAS leave among a user's files.
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db")
# `predict` puts a file of this name in the folder where it writes annotated copies.
ANNOTATED_MARK = ".czsl-annotated"


def find_photos(folder: Path) -> list[Path]:
    """List the image files under a folder as sorted, absolute paths, following symbolic links.

    Hidden files, hidden subfolders and subfolders of annotated copies are skipped.
    """
    return sorted(path for path in _visible_files(folder) if is_photo(path.name))


def subfolders(folder: Path) -> list[Path]:
    """List the folders directly in a folder that `find_photos` would enter, in sorted order."""
    return sorted(
        path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir() and not is_annotated(path)
    )


def warn_of_skipped_files(folder: Path) -> None:
    """Warn of the files that `find_photos` passes over, other than hidden ones and those that this project saves."""
    skipped = [path for path in _visible_files(folder) if not is_photo(path.name) and "czsl-" not in path.name]
    if skipped:
        log.warning("Skipped %d files that are not named as images, such as %s.", len(skipped), min(skipped))


def is_photo(name: str) -> bool:
    """Tell whether a file's name has an image's extension and is not hidden."""
    return not is_hidden(name) and _PHOTO_NAME.search(name) is not None


def is_annotated(folder: Path) -> bool:
    """Tell whether `predict` wrote annotated copies to a folder. Those must not be read back as input."""
    return os.path.lexists(folder / ANNOTATED_MARK)


def is_hidden(name: str) -> bool:
    """Tell whether the bare name of a file or folder starts with a dot, or belongs to the operating system."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def find_originals(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each path to the first in sorted order that has the same bytes, which may be itself.

    Only files that share a size are read. An empty or unreadable one counts as unique.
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


def _visible_files(folder: Path) -> Iterator[Path]:
    visited = set()  # real paths, so that a loop of links ends
    for parent, subfolders, files in os.walk(folder.absolute(), followlinks=True):
        visited.add(os.path.realpath(parent))
        wanted = []
        for name in sorted(subfolders):
            path = Path(parent, name)
            if not is_hidden(name) and not is_annotated(path) and os.path.realpath(path) not in visited:
                wanted.append(name)
        subfolders[:] = wanted  # os.walk enters only these
        yield from (Path(parent, name) for name in files if not is_hidden(name))
