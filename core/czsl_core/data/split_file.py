"""A split that was made for a data set, kept so that no later command tests on photos that were trained on."""

import contextlib
import csv
import dataclasses
import hashlib
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from czsl_core.data.csv_reader import read_columns
from czsl_core.data.dataset import SPLITS, Listing, Photo
from czsl_core.data.splitting import Holdout, extend_split, held_out_pairs, make_split
from czsl_core.errors import CzslError
from czsl_core.formatting import escape_formula, unescape_formula
from czsl_core.io.files import cache_folder, sha256, write_atomically
from czsl_core.log import log

SAVED_NAME = "czsl-split.csv"


class _Row(NamedTuple):
    """`image` is relative to the data. `content` is its size and checksum, by which a renamed photo is known."""

    image: str
    state: str
    object: str
    split: str
    group: str
    content: str


def saved_split(listing: Listing) -> Path | None:
    return next(filter(Path.is_file, _places(listing)), None) if listing.needs_split else None


def with_saved_split(listing: Listing) -> Listing:
    """Photos that came after it was saved join it as training would have them."""
    path = saved_split(listing)
    return listing if path is None else _applied(listing, path)[0]


def with_lasting_split(listing: Listing, holdout: Holdout | None, seed: int) -> Listing:
    """Its own split, the saved one with any new photos added, or a new one."""
    path = saved_split(listing)
    if not listing.needs_split and holdout is None:
        return listing
    if path is None:
        return resplit(listing, holdout or "pairs", seed)
    split, new = _applied(listing, path)
    if holdout and (holdout == "pairs") != bool(held_out_pairs(split.photos, "val")):
        raise CzslError(
            f"The split in {path} does not hold out {holdout}. To replace it, and so void the test figures of "
            f"earlier runs, run: czsl-export split {listing.source} --holdout {holdout} --force"
        )
    log.info("Using the split in %s", path)
    if new:  # the rows of absent photos stay, in case they come back
        _save(listing, [*_read(path), *_rows(listing, new)])
    return split


def resplit(listing: Listing, holdout: Holdout, seed: int) -> Listing:
    if not listing.needs_split:
        raise CzslError(f"{listing.source} gives its own splits, so nothing is held out. Remove them, or --holdout.")
    split = dataclasses.replace(listing, photos=make_split(listing.photos, holdout, seed))
    _save(listing, _rows(listing, split.photos))
    return split


def _beside(listing: Listing) -> Path:
    source = listing.source.absolute()
    return source / SAVED_NAME if source.is_dir() else source.with_name(f"{source.stem}.{SAVED_NAME}")


def _places(listing: Listing) -> list[Path]:
    """Beside the data, or in the cache for data that is read-only. One in the cache is the later of the two."""
    key = hashlib.sha256(bytes(listing.source.resolve())).hexdigest()[:16]
    cached = cache_folder() / "splits" / key / _beside(listing).name
    return [cached, _beside(listing)] if cached.is_file() else [_beside(listing), cached]


def _applied(listing: Listing, path: Path) -> tuple[Listing, list[Photo]]:
    """Also the photos that the file lacks."""
    rows, root = _read(path), _beside(listing).parent
    by_image, by_content = {row.image: row for row in rows}, {row.content: row for row in rows if row.content}
    names_test = any(photo.split == "test" for photo in listing.photos)

    def split_of(photo: Photo) -> str | None:
        if photo.split == "test":
            return "test"
        row = by_image.get(_image(photo, root))
        if row is None or not row.content.startswith(_size(photo.path)):
            row = by_content.get(_content(photo.path), row)
        # Data that names its test photos has no others.
        return row and ("train" if names_test and row.split == "test" else row.split)

    photos = [dataclasses.replace(photo, split=split_of(photo)) for photo in listing.photos]
    if not any(photo.split == "val" for photo in photos):
        raise CzslError(
            f"None of the validation photos in {path} is in the data. Restore them, or make a new split with: "
            f"czsl-export split {listing.source} --force"
        )
    if new := {photo.path for photo in photos if not photo.split}:
        log.info("%d photos are newer than %s, and join it without moving any other", len(new), path)
        photos = list(extend_split(photos))
    return dataclasses.replace(listing, photos=tuple(photos)), [photo for photo in photos if photo.path in new]


def _read(path: Path) -> list[_Row]:
    rows = []
    for line, cells in read_columns(path, _Row._fields[:4], _Row._fields[4:]):
        rows.append(_Row(*map(unescape_formula, cells)))
        if rows[-1].split not in SPLITS:
            raise CzslError(f"{path}, line {line}: the split is '{rows[-1].split}'. Use one of {', '.join(SPLITS)}.")
    return rows


def _rows(listing: Listing, photos: Sequence[Photo]) -> list[_Row]:
    root = _beside(listing).parent
    return sorted(_Row(_image(p, root), *p.pair, str(p.split), p.group or "", _content(p.path)) for p in photos)


def _image(photo: Photo, root: Path) -> str:
    return (photo.path.relative_to(root) if photo.path.is_relative_to(root) else photo.path).as_posix()


def _size(path: Path) -> str:
    """How a photo's content starts. A missing one matches any."""
    with contextlib.suppress(OSError):
        return f"{path.stat().st_size}:"
    return ""


def _content(path: Path) -> str:
    with contextlib.suppress(OSError):
        return _size(path) + sha256(path)[:16]
    return ""


def _save(listing: Listing, rows: list[_Row]) -> None:
    file, problems = io.StringIO(), []
    csv.writer(file, lineterminator="\n").writerows(map(escape_formula, row) for row in [_Row._fields, *rows])
    for path in _places(listing):
        try:
            write_atomically(path, file.getvalue().encode(errors="replace"))
        except OSError as error:
            problems.append(f"{path} cannot be written ({error.strerror})")
            continue
        if problems:
            log.warning("%s. If you move the data, copy %s to that place in it.", problems[0], path)
        counts = Counter(row.split for row in rows)
        log.info("Saved the split to %s: %s photos", path, ", ".join(f"{counts[name]} {name}" for name in SPLITS))
        return
    raise CzslError(f"The split cannot be saved: {'; '.join(problems)}. Set CZSL_CACHE to a writable folder.")
