"""A data set's counts, coverage and faults."""

import dataclasses
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from czsl_core.data import read_listing
from czsl_core.data.dataset import Dataset, Listing, Photo
from czsl_core.data.public_benchmarks import COUNTS, identify
from czsl_core.data.split_file import resplit, saved_split, with_saved_split
from czsl_core.data.splitting import Holdout, make_split
from czsl_core.errors import CzslError, ImageError
from czsl_core.images.discovery import originals
from czsl_core.images.prefetch import prefetch_map
from czsl_core.images.preprocess import decode
from czsl_core.log import track
from czsl_core.types import StrPath
from czsl_core.vocabulary import label_key, pair_key, union

T = TypeVar("T")
_AHEAD = 16


@dataclass(frozen=True)
class Coverage:
    """For each split, its number of photos [states][objects]."""

    states: tuple[str, ...]
    objects: tuple[str, ...]
    photos: dict[str, list[list[int]]]


@dataclass(frozen=True)
class Fault:
    kind: str
    message: str


@dataclass(frozen=True)
class DataReport:
    """`published` holds the counts that the papers give, if the data is the public `benchmark`.

    `split` is `given`, the file that it was saved to, `proposed` if training would make this one, or `none`.
    """

    counts: dict[str, int]
    benchmark: str | None
    published: dict[str, int] | None
    split: str
    coverage: Coverage
    faults: tuple[Fault, ...]


def check(data: StrPath, *, holdout: Holdout = "pairs") -> DataReport:
    """Reads every photo, and writes nothing. `holdout` shapes the split that is proposed where there is none."""
    listing, faults = read_listing(data), []
    origin = str(saved_split(listing) or "proposed") if listing.needs_split else "given"
    if origin == "proposed":
        try:
            listing = dataclasses.replace(listing, photos=make_split(listing.photos, holdout, 0))
        except CzslError as error:
            origin, faults = "none", [Fault("no split", str(error))]
            photos = (dataclasses.replace(photo, split=photo.split or "train") for photo in listing.photos)
            listing = dataclasses.replace(listing, photos=tuple(photos))
    else:
        listing = with_saved_split(listing)
    dataset = Dataset.of(listing)
    faults += [*_unreadable(listing.photos), *_conflicts(listing.photos), *_gaps(listing, dataset)]
    return _inventory(dataset, origin, faults)


def split(data: StrPath, *, holdout: Holdout = "pairs", seed: int = 0, force: bool = False) -> DataReport:
    """Make the split that training would, and save it. `force` replaces a saved one."""
    listing = read_listing(data)
    if (path := saved_split(listing)) and not force:
        raise CzslError(f"{path} already holds a split, which earlier runs were trained on. --force replaces it.")
    dataset = Dataset.of(resplit(listing, holdout, seed))
    return _inventory(dataset, str(saved_split(listing)), [])


def count(dataset: Dataset) -> dict[str, int]:
    vocabulary, train = dataset.vocabulary, dataset.splits["train"]
    counts = {"states": len(vocabulary.states), "objects": len(vocabulary.objects)}
    counts |= {"train pairs": len(train.pairs), "train photos": len(train.paths)}
    for name in ("val", "test"):
        part = dataset.splits[name]
        seen = int((vocabulary.locate(part.pairs, train.pairs) >= 0).sum())
        counts |= {f"{name} seen pairs": seen, f"{name} unseen pairs": len(part.pairs) - seen}
        counts[f"{name} photos"] = len(part.paths)
    return counts


def _inventory(dataset: Dataset, origin: str, faults: list[Fault]) -> DataReport:
    counts, benchmark, vocabulary = count(dataset), identify(dataset), dataset.vocabulary
    published, grids = COUNTS.get(benchmark or ""), {}
    for name, expected in (published or {}).items():
        if counts[name] != expected:
            message = f"It has {counts[name]} {name}, and {benchmark} as published has {expected}."
            faults.append(Fault("not as published", message))
    for name, part in dataset.splits.items():
        grid = np.zeros((len(vocabulary.states), len(vocabulary.objects)), dtype=int)
        np.add.at(grid, tuple(part.labels.T), 1)
        grids[name] = grid.tolist()
    coverage = Coverage(vocabulary.states, vocabulary.objects, grids)
    return DataReport(counts, benchmark, published, origin, coverage, tuple(faults))


def _unreadable(photos: Sequence[Photo]) -> Iterator[Fault]:
    def fault(path: Path) -> Fault | None:
        if not path.is_file():
            return Fault("missing photo", f"{path} does not exist.")
        try:
            decode(path, least_side=1)
        except ImageError as error:
            return Fault("unreadable photo", str(error))
        return None

    paths = sorted({photo.path for photo in photos})
    return filter(None, track(prefetch_map(fault, paths, _AHEAD), "Reading photos", len(paths)))


def _conflicts(photos: Sequence[Photo]) -> Iterator[Fault]:
    first = originals(photo.path for photo in photos)
    for copies in _grouped(photos, lambda photo: first[photo.path]):
        files = " and ".join(dict.fromkeys(str(photo.path) for photo in copies))
        if len(splits := sorted({str(photo.split) for photo in copies})) > 1:
            yield Fault("photo in two splits", f"One photo is in {' and '.join(splits)}: {files}.")
        labels = {pair_key(photo.pair): " ".join(photo.pair) for photo in copies}
        if len(labels) > 1:
            yield Fault("photo with two labels", f"One photo is {' and '.join(map(repr, labels.values()))}: {files}.")
    for members in _grouped([photo for photo in photos if photo.group], lambda photo: label_key(str(photo.group))):
        if len(splits := sorted({str(photo.split) for photo in members})) > 1:
            yield Fault("group in two splits", f"The group '{members[0].group}' is in {' and '.join(splits)}.")


def _gaps(listing: Listing, dataset: Dataset) -> Iterator[Fault]:
    vocabulary, parts = dataset.vocabulary, dataset.splits.values()
    for folder in listing.empty_folders:
        yield Fault("pair with no photos", f"{folder} holds no photos.")
    listed, photographed = union(*(part.pairs for part in parts)), union(*(part.labels for part in parts))
    for pair in listed[vocabulary.locate(listed, photographed) < 0].tolist():
        yield Fault("pair with no photos", f"'{' '.join(vocabulary.name(pair))}' is listed, and has no photos.")
    for names in (vocabulary.states, vocabulary.objects):
        for alike in _grouped(names, _loosely):
            yield Fault("labels alike", f"{' and '.join(map(repr, alike))} count as different labels.")
    for kind, name in dataset.untrained_names():
        yield Fault("never in training", f"No training photo has the {kind} '{name}'.")


def _loosely(name: str) -> str:
    return label_key(unicodedata.normalize("NFKC", name).replace("_", " ").strip(".,;"))


def _grouped(items: Sequence[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The groups of more than one."""
    groups = defaultdict[Hashable, list[T]](list)
    for item in items:
        groups[key(item)].append(item)
    return [members for members in groups.values() if len(members) > 1]
