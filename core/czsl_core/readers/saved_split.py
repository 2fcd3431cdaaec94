"""A split that was made for a data set, kept so that no later command tests on photos that were trained on."""

import csv
import dataclasses
import hashlib
import io
from collections import Counter
from pathlib import Path

from czsl_core.dataset import SPLITS, Listing, Photo
from czsl_core.errors import CzslError
from czsl_core.files import cache_folder, write_atomically
from czsl_core.progress import log
from czsl_core.readers.table import read_csv
from czsl_core.splitting import Holdout, extend_split, held_out_pairs, make_split

SAVED_NAME = "czsl-split.csv"


def saved_split(listing: Listing) -> Path | None:
    return next(filter(Path.is_file, _places(listing)), None) if listing.needs_split else None


def with_saved_split(listing: Listing) -> Listing:
    """Photos that came after it was saved join it as training would have them."""
    path = saved_split(listing)
    return listing if path is None else _applied(listing, path)[0]


def with_lasting_split(listing: Listing, holdout: Holdout | None, seed: int) -> Listing:
    """Its own split, the saved one brought up to date, or a new one."""
    path = saved_split(listing)
    if not listing.needs_split and holdout is None:
        return listing
    if path is None:
        return split_anew(listing, holdout or "pairs", seed)
    split, is_changed = _applied(listing, path)
    if holdout and (holdout == "pairs") != bool(held_out_pairs(split.photos, "val")):
        raise CzslError(
            f"The split in {path} does not hold out {holdout}. To replace it, and so void the test figures of "
            f"earlier runs, run: czsl-export split {listing.source} --holdout {holdout} --force"
        )
    log.info("Using the split in %s", path)
    if is_changed:
        _save(split, [path, *_places(listing)])
    return split


def split_anew(listing: Listing, holdout: Holdout, seed: int) -> Listing:
    if not listing.needs_split:
        raise CzslError(f"{listing.source} gives its own splits, so nothing is held out. Remove them, or --holdout.")
    split = dataclasses.replace(listing, photos=make_split(listing.photos, holdout, seed))
    _save(split, _places(listing))
    return split


def _places(listing: Listing) -> list[Path]:
    """Beside the data, or in the cache for data that is read-only. A place in the cache is looked at first."""
    source = listing.source.absolute()
    beside = source / SAVED_NAME if source.is_dir() else source.with_name(f"{source.stem}.{SAVED_NAME}")
    cached = cache_folder() / "splits" / f"{hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]}.{SAVED_NAME}"
    return [cached, beside] if cached.is_file() else [beside, cached]


def _applied(listing: Listing, path: Path) -> tuple[Listing, bool]:
    """Also whether the data has photos that the file lacks."""
    saved = {photo.path.resolve(): photo.split for photo in read_csv(path).photos}
    # Only what the data leaves open is filled in: its own test photos stay its test photos.
    splits = ["test" if photo.split == "test" else saved.get(photo.path.resolve()) for photo in listing.photos]
    photos = [dataclasses.replace(photo, split=split) for photo, split in zip(listing.photos, splits, strict=True)]
    if new := splits.count(None):
        log.info("%d photos are newer than %s, and join it without moving any other", new, path)
    return dataclasses.replace(listing, photos=extend_split(photos) if new else tuple(photos)), bool(new)


def _save(listing: Listing, places: list[Path]) -> None:
    problems = []
    for path in places:
        try:
            write_atomically(path, _table(listing.photos, path.parent).encode(errors="surrogateescape"))
        except OSError as error:
            problems.append(f"{path} cannot be written ({error.strerror})")
            continue
        if problems:
            log.warning("%s. If you move the data, take %s with it.", problems[0], path)
        counts = Counter(photo.split for photo in listing.photos)
        log.info("Saved the split to %s: %s photos", path, ", ".join(f"{counts[name]} {name}" for name in SPLITS))
        return
    raise CzslError(f"The split cannot be saved: {'; '.join(problems)}. Set CZSL_CACHE to a writable folder.")


def _table(photos: tuple[Photo, ...], folder: Path) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("image", "state", "object", "split", "group"))
    for photo in sorted(photos, key=lambda photo: photo.path):
        path = photo.path.relative_to(folder) if photo.path.is_relative_to(folder) else photo.path
        writer.writerow((path.as_posix(), *photo.pair, photo.split, photo.group or ""))
    return file.getvalue()
