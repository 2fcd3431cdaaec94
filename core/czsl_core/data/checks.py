"""The `check` and `split` commands, which report a dataset's counts, its coverage of pairs, and its faults."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from czsl_core.data import read_listing
from czsl_core.data.dataset import Dataset, Fault, Listing, Photo
from czsl_core.data.label_checks import describe_similar_labels, stray_labels
from czsl_core.data.missing import describe_missing
from czsl_core.data.public_benchmarks import COUNTS, identify
from czsl_core.data.split_file import create_split, find_split_file, with_saved_split
from czsl_core.data.splitting import Holdout, make_split, near_copies
from czsl_core.errors import CzslError, ImageError
from czsl_core.formatting import shortened_list
from czsl_core.images.decoding import decode
from czsl_core.images.discovery import find_originals
from czsl_core.images.prefetch import prefetch_map
from czsl_core.images.preprocess import check_bit_depth
from czsl_core.log import track
from czsl_core.options import ReadOptions
from czsl_core.types import StrPath
from czsl_core.vocabulary import Vocabulary, label_key, pair_key, union

T = TypeVar("T")

_PREFETCHED_PHOTOS = 16


@dataclass(frozen=True)
class Coverage:
    """How many photos each pair has.

    Attributes:
        states: The names of the rows.
        objects: The names of the columns.
        photos: For each split, a grid of counts [state][object].
    """

    states: tuple[str, ...]
    objects: tuple[str, ...]
    photos: dict[str, list[list[int]]]


@dataclass(frozen=True)
class DataReport:
    """The result of `check` or `split`.

    Attributes:
        counts: The numbers of states and objects, and of each split's pairs and photos.
        benchmark: Which public benchmark the data is, if any.
        published: That benchmark's counts, as the papers give them.
        split: Where the split comes from: `given` by the data, the path of the file that it was saved to,
            `proposed` if training would make this one, or `none` if the data cannot be split.
        coverage: How many photos each pair has.
        faults: The problems that were found.
    """

    counts: dict[str, int]
    benchmark: str | None
    published: dict[str, int] | None
    split: str
    coverage: Coverage
    faults: tuple[Fault, ...]


def check(
    data: StrPath,
    *,
    holdout: Holdout = "pairs",
    bit_depth: int | None = None,
    **reading: Any,
) -> DataReport:
    """Check a dataset for faults. It decodes every photo, and writes nothing.

    Args:
        data: A CSV file or a folder.
        holdout: What the proposed split holds out, if the data has no split yet.
        bit_depth: How many bits of a 16-bit photo are in use.
        reading: The fields of `ReadOptions`: `object_first` and `image_root`.

    Returns:
        The dataset's counts, coverage and faults.

    Raises:
        CzslError: The data is missing, or too malformed to be listed.
    """
    check_bit_depth(bit_depth)
    listing = read_listing(data, ReadOptions.given(data, reading))
    split_file = find_split_file(listing)
    faults = list(listing.faults)
    if not listing.needs_split:
        split_origin = "given"
    elif split_file:
        split_origin = str(split_file)
        listing = with_saved_split(listing)
    else:
        try:
            photos = make_split(listing.photos, holdout, seed=0)
            split_origin = "proposed"
        except CzslError as error:
            photos = tuple(dataclasses.replace(photo, split=photo.split or "train") for photo in listing.photos)
            split_origin = "none"
            faults.append(Fault("no split", str(error)))
        listing = dataclasses.replace(listing, photos=photos)

    dataset = Dataset.of(listing)
    faults.extend(unreadable_photos([photo.path for photo in listing.photos], bit_depth).values())
    faults.extend(_conflicting_duplicates(listing.photos))
    if split_origin not in ("proposed", "none"):  # a new split keeps them together
        faults.extend(_near_copies_in_two_splits(listing.photos))
    faults.extend(_groups_in_two_splits(listing.photos))
    faults.extend(_pairs_without_photos(listing, dataset))
    faults.extend(_suspect_labels(dataset))
    return _build_report(dataset, split_origin, faults)


def split(
    data: StrPath,
    *,
    holdout: Holdout = "pairs",
    seed: int = 0,
    force: bool = False,
    **reading: Any,
) -> DataReport:
    """Make the split that training would make, and save it.

    Args:
        data: A CSV file or a folder.
        holdout: `photos` holds out some photos of each pair. `pairs` also holds out whole pairs, as unseen ones.
        seed: Decides what is held out.
        force: Whether to replace a saved split.
        reading: The fields of `ReadOptions`: `object_first` and `image_root`.

    Returns:
        The new split's counts and coverage. The photos are not checked for faults.

    Raises:
        CzslError: The data is missing, malformed or too small, or it already has a split.
    """
    options = ReadOptions.given(data, reading)
    listing = read_listing(data, options).without_faults()
    existing = find_split_file(listing)
    if existing and not force:
        raise CzslError(f"{existing} already has a split, which earlier runs were trained on. --force replaces it.")
    dataset = Dataset.of(create_split(listing, holdout, seed))
    options.save(listing.source)
    return _build_report(dataset, split_origin=str(find_split_file(listing)), faults=[])


def count(dataset: Dataset) -> dict[str, int]:
    """Count a dataset as the papers do, under keys such as "states", "train photos" and "val unseen pairs"."""
    vocabulary = dataset.vocabulary
    train = dataset.splits["train"]
    counts = {
        "states": len(vocabulary.states),
        "objects": len(vocabulary.objects),
        "train pairs": len(train.pairs),
        "train photos": len(train.paths),
    }
    for name in ("val", "test"):
        held_out = dataset.splits[name]
        is_seen = vocabulary.locate(held_out.pairs, train.pairs) >= 0
        counts[f"{name} seen pairs"] = int(is_seen.sum())
        counts[f"{name} unseen pairs"] = int((~is_seen).sum())
        counts[f"{name} photos"] = len(held_out.paths)
    return counts


def describe_axes(words: Vocabulary | Coverage) -> str:
    """Say which names were read as states, since folder names cannot tell."""
    return f"The states are {shortened_list(words.states)}. The objects are {shortened_list(words.objects)}."


def unreadable_photos(paths: Sequence[Path], bit_depth: int | None) -> dict[Path, Fault]:
    """Decode some photos, and return the fault of each that is missing or damaged, in sorted order."""
    distinct = sorted(set(paths))
    results = prefetch_map(lambda path: _try_decoding(path, bit_depth), distinct, ahead=_PREFETCHED_PHOTOS)
    faults = track(results, "Reading photos", len(distinct))
    return {path: fault for fault, path in zip(faults, distinct, strict=True) if fault}


def _build_report(dataset: Dataset, split_origin: str, faults: Sequence[Fault]) -> DataReport:
    """Assemble a report, with one more fault for each count that differs from a benchmark's published one."""
    counts = count(dataset)
    benchmark = identify(dataset)
    published = COUNTS.get(benchmark) if benchmark else None
    mismatches = []
    for name, expected in (published or {}).items():
        if counts[name] != expected:
            message = f"It has {counts[name]} {name}, and {benchmark} as published has {expected}."
            mismatches.append(Fault("not as published", message))
    return DataReport(counts, benchmark, published, split_origin, _coverage(dataset), (*faults, *mismatches))


def _coverage(dataset: Dataset) -> Coverage:
    states = dataset.vocabulary.states
    objects = dataset.vocabulary.objects
    grids = {}
    for name, part in dataset.splits.items():
        grid = np.zeros((len(states), len(objects)), dtype=int)
        np.add.at(grid, (part.labels[:, 0], part.labels[:, 1]), 1)
        grids[name] = grid.tolist()
    return Coverage(states, objects, grids)


def _try_decoding(path: Path, bit_depth: int | None) -> Fault | None:
    if not os.path.lexists(path):
        return Fault("missing photo", describe_missing(path))
    try:
        decode(path, least_side=1, bit_depth=bit_depth)  # the smallest size is the fastest, and reads the whole file
    except ImageError as error:
        return Fault("unreadable photo", str(error))
    return None


def _near_copies_in_two_splits(photos: Sequence[Photo]) -> Iterator[Fault]:
    across = [(first, second) for first, second in near_copies(photos) if first.split != second.split]
    originals = find_originals({photo.path for link in across for photo in link})
    for first, second in across:
        if originals[first.path] != originals[second.path]:  # exact copies have a fault of their own
            message = f"{first.path} in {first.split} and {second.path} in {second.split} are near-copies."
            yield Fault("near-copies in two splits", message)


def _conflicting_duplicates(photos: Sequence[Photo]) -> Iterator[Fault]:
    """Find photos with equal bytes that are in different splits or have different labels."""
    originals = find_originals(photo.path for photo in photos)
    for copies in _collisions(photos, key=lambda photo: originals[photo.path]):
        distinct_paths = dict.fromkeys(str(photo.path) for photo in copies)
        files = " and ".join(distinct_paths)
        splits = sorted({str(photo.split) for photo in copies})
        if len(splits) > 1:
            yield Fault("photo in two splits", f"One photo is in {' and '.join(splits)}: {files}.")
        labels = {pair_key(photo.pair): " ".join(photo.pair) for photo in copies}
        if len(labels) > 1:
            quoted = " and ".join(map(repr, labels.values()))
            yield Fault("photo with two labels", f"One photo is {quoted}: {files}.")


def _groups_in_two_splits(photos: Sequence[Photo]) -> Iterator[Fault]:
    grouped = [photo for photo in photos if photo.group]
    for members in _collisions(grouped, key=lambda photo: label_key(str(photo.group))):
        splits = sorted({str(photo.split) for photo in members})
        if len(splits) > 1:
            yield Fault("group in two splits", f"The group '{members[0].group}' is in {' and '.join(splits)}.")


def _pairs_without_photos(listing: Listing, dataset: Dataset) -> Iterator[Fault]:
    for folder in listing.empty_folders:
        yield Fault("pair with no photos", f"{folder} holds no photos.")
    listed = union(*(part.pairs for part in dataset.splits.values()))
    photographed = union(*(part.labels for part in dataset.splits.values()))
    has_no_photos = dataset.vocabulary.locate(listed, photographed) < 0
    for pair in listed[has_no_photos].tolist():
        state, obj = dataset.vocabulary.name(pair)
        yield Fault("pair with no photos", f"'{state} {obj}' is listed, and has no photos.")


def _suspect_labels(dataset: Dataset) -> Iterator[Fault]:
    """Find labels that are probably mistakes, and labels that training never sees."""
    vocabulary = dataset.vocabulary
    if not identify(dataset):  # whose labels are not the user's to mend
        yield from (Fault("labels alike", message) for message in describe_similar_labels(vocabulary))
        yield from stray_labels([vocabulary.name(pair) for part in dataset.splits.values() for pair in part.labels])
    if len(vocabulary.states) == 1 < len(vocabulary.objects):
        message = f"Every photo has the state '{vocabulary.states[0]}'. If that is a folder around the data, give it."
        yield Fault("only one state", message)
    for kind, name in dataset.untrained_names():
        yield Fault("never in training", f"No training photo has the {kind} '{name}'.")


def _collisions(items: Sequence[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group items by a key, and keep the groups that have more than one."""
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [members for members in groups.values() if len(members) > 1]
