"""Saves the split that was made for a dataset and reapplies it, so that no later command tests on training photos."""

import csv
import dataclasses
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from czsl_core.data.csv_table import read_columns
from czsl_core.data.dataset import SPLITS, Listing, Photo
from czsl_core.data.splitting import Holdout, extend_split, held_out_pairs, make_split
from czsl_core.errors import CzslError
from czsl_core.formatting import escape_formula, printable, unescape_formula
from czsl_core.images.checksum import photo_checksum
from czsl_core.io.sidecar import find_sidecar, path_beside, write_sidecar
from czsl_core.log import log

SPLIT_FILE_NAME = "czsl-split.csv"


class _Row(NamedTuple):
    """One row of a split file. The fields are its columns.

    Attributes:
        image: The photo's path, relative to the data if it is inside it.
        content: Its size and checksum, as `size:checksum`, by which a renamed photo is recognized.
    """

    image: str
    state: str
    object: str
    split: str
    group: str
    content: str


def find_split_file(listing: Listing) -> Path | None:
    """Find a dataset's saved split, or return None if there is none or the data gives its own splits."""
    if not listing.needs_split:
        return None
    return find_sidecar(listing.source, SPLIT_FILE_NAME)


def with_saved_split(listing: Listing) -> Listing:
    """Apply a dataset's saved split, if any. Newer photos go where training would put them, but nothing is written."""
    path = find_split_file(listing)
    if path is None:
        return listing
    split_listing, _ = _apply_split_file(listing, path)
    return split_listing


def ensure_split(listing: Listing, holdout: Holdout | None, seed: int) -> Listing:
    """Give a dataset a split for training: its own, the saved one with any new photos added, or a new one.

    A new or changed split is saved. A `holdout` of None accepts any existing split, and holds out pairs in a new one.
    """
    if not listing.needs_split and holdout is None:
        return listing
    path = find_split_file(listing)
    if path is None:
        return create_split(listing, holdout or "pairs", seed)

    split_listing, new_photos = _apply_split_file(listing, path)
    saved_holdout = "pairs" if held_out_pairs(split_listing.photos, "val") else "photos"
    if holdout and holdout != saved_holdout:
        raise CzslError(
            f"The split in {path} does not hold out {holdout}. To replace it, which invalidates the test results of "
            f"earlier runs, run: czsl-export split {listing.source} --holdout {holdout} --force"
        )
    log.info("Using the split in %s", path)
    if new_photos:  # the rows of absent photos stay, in case they come back
        _write_rows(listing, _read_rows(path) + _to_rows(listing, new_photos))
    return split_listing


def create_split(listing: Listing, holdout: Holdout, seed: int) -> Listing:
    """Make a new split and save it, replacing any saved one."""
    if not listing.needs_split:
        raise CzslError(f"{listing.source} gives its own splits, so nothing is held out. Remove them, or --holdout.")
    photos = make_split(listing.photos, holdout, seed)
    _write_rows(listing, _to_rows(listing, photos))
    return dataclasses.replace(listing, photos=photos)


def _apply_split_file(listing: Listing, path: Path) -> tuple[Listing, list[Photo]]:
    """Assign every photo to a split. Return the listing, and the photos that are not in the file yet."""
    photos = _match_saved_rows(listing, _read_rows(path))
    if not any(photo.split == "val" for photo in photos):
        raise CzslError(
            f"None of the validation photos in {path} is in the data. Restore them, or make a new split with: "
            f"czsl-export split {listing.source} --force"
        )
    new_paths = {photo.path for photo in photos if not photo.split}
    if new_paths:
        log.info("%d photos are newer than %s, and are added to it without moving any other", len(new_paths), path)
        has_own_test_split = any(photo.split == "test" for photo in listing.photos)
        photos = extend_split(photos, targets=("val",) if has_own_test_split else ("val", "test"))
    new_photos = [photo for photo in photos if photo.path in new_paths]
    return dataclasses.replace(listing, photos=photos), new_photos


def _match_saved_rows(listing: Listing, rows: list[_Row]) -> tuple[Photo, ...]:
    """Give each photo the split of its row, found by path or else by content. A photo with no row gets None."""
    root = path_beside(listing.source, SPLIT_FILE_NAME).parent
    by_image = {row.image: row for row in rows}
    by_content = {row.content: row for row in rows if row.content}
    data_has_test_split = any(photo.split == "test" for photo in listing.photos)

    def saved_split(photo: Photo) -> str | None:
        if photo.split == "test":
            return "test"
        row = by_image.get(_image_cell(photo, root))
        # A photo is hashed only if its path is new or its size has changed.
        if row is None or not row.content.startswith(_size_prefix(photo.path)):
            row = by_content.get(_content_cell(photo.path), row)
        if row is None:
            return None
        if data_has_test_split and row.split == "test":  # the data's own test photos are the only ones
            return "train"
        return row.split

    return tuple(dataclasses.replace(photo, split=saved_split(photo)) for photo in listing.photos)


def _to_rows(listing: Listing, photos: Sequence[Photo]) -> list[_Row]:
    root = path_beside(listing.source, SPLIT_FILE_NAME).parent
    rows = []
    for photo in photos:
        state, obj = photo.pair
        row = _Row(
            image=_image_cell(photo, root),
            state=printable(state),
            object=printable(obj),
            split=str(photo.split),
            group=printable(photo.group or ""),
            content=_content_cell(photo.path),
        )
        rows.append(row)
    return sorted(rows)


def _image_cell(photo: Photo, root: Path) -> str:
    path = photo.path.relative_to(root) if photo.path.is_relative_to(root) else photo.path
    return printable(path.as_posix())  # a line break in a cell would read as a stray quote


def _size_prefix(path: Path) -> str:
    """Return how a photo's `content` starts. For a missing photo it is empty, and so matches any row."""
    try:
        return f"{path.stat().st_size}:"
    except OSError:
        return ""


def _content_cell(path: Path) -> str:
    try:
        return _size_prefix(path) + photo_checksum(path)[:16]
    except OSError:
        return ""


def _read_rows(path: Path) -> list[_Row]:
    rows = []
    for line, cells in read_columns(path, ("image", "state", "object", "split"), optional=("group", "content")):
        row = _Row(*map(unescape_formula, cells))
        if row.split not in SPLITS:
            raise CzslError(f"{path}, line {line}: the split is '{row.split}'. Use one of {', '.join(SPLITS)}.")
        rows.append(row)
    return rows


def _write_rows(listing: Listing, rows: list[_Row]) -> None:
    path = write_sidecar(listing.source, SPLIT_FILE_NAME, _encode_rows(rows))
    counts = Counter(row.split for row in rows)
    summary = ", ".join(f"{counts[name]} {name}" for name in SPLITS)
    log.info("Saved the split to %s: %s photos", path, summary)


def _encode_rows(rows: list[_Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_Row._fields)
    for row in rows:
        writer.writerow(escape_formula(cell) for cell in row)
    return text.getvalue().encode()
