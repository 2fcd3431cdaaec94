"""Loads a dataset from a CSV file, from labelled folders, or from the public benchmarks' layout.

Each format has a reader, which returns a `Listing`. `read_listing` chooses the reader. `Dataset.of` then sorts the
listing's photos into splits and converts their labels to indices.

To add a data format:

1. Write a module like `csv_reader.py`, with a function that takes a path and returns a `Listing` (see `dataset.py`).
   Give each `Photo` an absolute path and its (state, object) names. A photo has one pair and no box. Leave its split
   None if the format has no splits, and training will cross-validate it. Read text with
   `czsl_core.io.text.read_text`. For bad input, raise a `CzslError` that names the file, the line and the fix.
2. Add a branch that recognizes the format to `read_listing`, below. Put it first, because any other file is read as
   a CSV, and any other folder as labelled folders.
3. If the format is a single file, also exclude it where training looks for a CSV of pairs: in `load_for_training`
   and in `csv_reader.lists_only_pairs`.
4. Test it in `tests/core/data/`, and describe it in `docs/data.md` and in the help of DATA in `czsl_cli/options.py`.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from czsl_core.data.benchmark_reader import PAIR_LISTS, read_benchmark
from czsl_core.data.csv_reader import has_image_column, read_csv, read_pairs
from czsl_core.data.dataset import Dataset, Listing
from czsl_core.data.folder_reader import read_folders
from czsl_core.data.joining import join_listings
from czsl_core.data.metadata_reader import find_metadata, has_labels, read_metadata
from czsl_core.data.other_layouts import read_mvtec, refuse_other_layouts
from czsl_core.data.split_file import SPLIT_FILE_NAME, ensure_split, with_saved_split
from czsl_core.data.splitting import Holdout
from czsl_core.errors import CzslError
from czsl_core.images.discovery import subfolders
from czsl_core.options import ReadOptions
from czsl_core.types import StrPath


def load_dataset(source: StrPath, options: ReadOptions | None = None) -> Dataset:
    """Load a dataset with its own splits, or with those that training saved for it. Nothing is written.

    If it was never split, all of its photos are in the test split.
    """
    listing = read_listing(source, options).without_faults()
    return Dataset.of(with_saved_split(listing))


def load_for_training(
    source: StrPath | Sequence[StrPath],
    holdout: Holdout | None,
    seed: int,
    pairs_suffice: bool = False,
    options: ReadOptions | None = None,
) -> Dataset:
    """Load what `read_for_training` reads, and create and save a split if it needs one.

    A `holdout` of None accepts a saved split of either kind, and holds out pairs in a new one. `pairs_suffice` says
    that the method learns nothing from photos. A CSV may then list only pairs, and data with its own splits needs no
    validation photos.
    """
    path, *others = as_paths(source)
    if pairs_suffice and not others and path.is_file() and not has_image_column(path):
        return Dataset.of(read_pairs(path))
    listing = read_for_training([path, *others], options)
    if pairs_suffice and all(photo.split for photo in listing.photos):
        return Dataset.of(with_saved_split(listing))
    return Dataset.of(ensure_split(listing, holdout, seed))


def as_paths(source: StrPath | Sequence[StrPath]) -> list[Path]:
    """List one dataset or several, each once."""
    paths = [Path(source)] if isinstance(source, (str, os.PathLike)) else [Path(each) for each in source]
    if not paths:
        raise CzslError("The list of data is empty. Give a CSV file or a folder of photos.")
    return list({os.path.realpath(path): path for path in paths}.values())


def read_for_training(sources: Sequence[Path], options: ReadOptions | None = None) -> Listing:
    """Read one dataset, or several as one, and save with each the `options` that concern it."""
    options = options or ReadOptions()
    listings = []
    for source in sources:
        own = ReadOptions.given(source, vars(_options_of_one(source, options) if sources[1:] else options))
        listings.append(read_listing(source, own).without_faults())
        own.save(source)
    return join_listings(listings)


def _options_of_one(source: Path, options: ReadOptions) -> ReadOptions:
    """Keep, of the options that were given for several datasets, those that this one leaves open."""
    if source.is_dir():
        is_open = ReadOptions().with_saved(source).object_first is None and not _read_stated_labels(source)
        return ReadOptions(object_first=options.object_first if is_open else None)
    if options.image_root and source.is_file():
        with contextlib.suppress(CzslError):  # reading it again will say what is wrong
            if any(photo.path.is_file() for photo in read_listing(source).photos):
                return ReadOptions()
    return ReadOptions(image_root=options.image_root)


def load_for_folds(source: StrPath, options: ReadOptions | None = None) -> Dataset:
    """Load a dataset with every photo in its training split, but for the test photos that the data itself names.

    A split that was saved for it is ignored, and nothing is written.
    """
    return for_folds(read_listing(source, options).without_faults())


def for_folds(listing: Listing) -> Dataset:
    """Do what `load_for_folds` does, for data that has been read."""
    photos = tuple(photo if photo.split == "test" else replace(photo, split="train") for photo in listing.photos)
    # A pair that is listed without a photo stays known, and does not count as seen.
    listed = [pair for pairs in listing.listed.values() for pair in pairs]
    return Dataset.of(replace(listing, photos=photos, listed={"test": listed}))


def read_listing(source: StrPath, options: ReadOptions | None = None) -> Listing:
    """Read a dataset with the reader for its format, with only the splits that the data itself gives."""
    path = Path(source)
    if not path.exists():
        raise CzslError(f"{path} does not exist. Give a CSV file or a folder of photos.")
    given = options or ReadOptions()
    options = given.with_saved(path)
    if path.is_file():
        return read_csv(path, options.image_root)
    if listing := _read_stated_labels(path):
        if given.object_first:
            raise CzslError(f"{path} says itself which names are states. Leave out --object-first.")
        return listing
    try:
        return read_folders(path, options.object_first)
    except CzslError as error:
        refuse_other_layouts(path)
        tables = sorted(file for file in path.glob("*.csv") if not file.name.endswith(SPLIT_FILE_NAME))
        raise CzslError(f"{error} Did you mean {tables[0]}?" if tables else str(error)) from None


def _read_stated_labels(folder: Path) -> Listing | None:
    """Read a folder whose files or layout state its labels. Only if none do are the names of its folders labels."""
    if (folder / PAIR_LISTS).is_dir():
        return read_benchmark(folder)
    # Unzipping often adds a level.
    inner = subfolders(folder)
    for root in (folder, *inner) if len(inner) == 1 else (folder,):
        if any(map(has_labels, find_metadata(root))):
            return replace(read_metadata(root), source=folder)
    return read_mvtec(folder)
