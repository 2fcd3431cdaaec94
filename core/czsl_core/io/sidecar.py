"""Locates and writes the files that are kept with a dataset: beside it, or in the cache if it is read-only."""

import hashlib
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.files import cache_folder, write_atomically
from czsl_core.log import log


def path_beside(source: Path, name: str) -> Path:
    """Make the absolute path of a dataset's file: `name` inside a folder, or `STEM.name` beside a CSV."""
    source = source.absolute()
    if source.is_dir():
        return source / name
    return source.with_name(f"{source.stem}.{name}")


def find_sidecar(source: Path, name: str) -> Path | None:
    """Find a file that was saved for a dataset, or return None if there is none."""
    return next((path for path in _locations(source, name) if path.is_file()), None)


def write_sidecar(source: Path, name: str, content: bytes) -> Path:
    """Save a file for a dataset in the first of its locations that can be written, and return that location."""
    problems = []
    for path in _locations(source, name):
        try:
            write_atomically(path, content)
        except OSError as error:
            problems.append(f"{path} cannot be written ({error.strerror})")
            continue
        if problems:
            log.warning("%s. If you move the data, copy %s to that place in it.", problems[0], path)
        return path
    raise CzslError(f"The split cannot be saved: {'; '.join(problems)}. Set CZSL_CACHE to a writable folder.")


def _locations(source: Path, name: str) -> list[Path]:
    """List where the file may be, best first."""
    beside_data = path_beside(source, name)
    key = hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]
    cached = cache_folder() / "splits" / key / beside_data.name
    if cached.is_file():  # it was written because the other could not be, so it is the newer of the two
        return [cached, beside_data]
    return [beside_data, cached]
