"""The in-memory form of a dataset, whatever its format on disk: labelled photos in train, val and test splits."""

import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from czsl_core.data.missing import MISSING_PHOTO_ADVICE, describe_missing
from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import Array, NamedPair
from czsl_core.vocabulary import Descriptions, Vocabulary, label_key, union

SPLITS = ("train", "val", "test")
_SPLIT_NAME = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:[ _-]?(?:set|data|split|images|photos))?")


def split_name(text: str) -> str | None:
    """Convert a cell or a folder's name, such as "Validation" or "test_set", to one of `SPLITS`, or else to None."""
    match = _SPLIT_NAME.fullmatch(label_key(text))
    return match[1] if match else None


@dataclass(frozen=True)
class Fault:
    """One problem in a dataset.

    Attributes:
        kind: Its category, such as "missing photo".
        message: A sentence that identifies the photo or the label.
    """

    kind: str
    message: str


@dataclass(frozen=True)
class Photo:
    """One labelled image file, with its absolute path and its pair as the data spells it.

    Attributes:
        split: One of `SPLITS`, or None if it has not been assigned.
        group: Photos of the same group, such as one item or one day, belong in the same split.
    """

    path: Path
    pair: NamedPair
    split: str | None
    group: str | None = None


@dataclass(frozen=True)
class Listing:
    """What a reader found, before labels are converted to indices.

    Attributes:
        listed: Each split's pairs, if the source lists them separately from the photos.
        empty_folders: Label folders that contain no photos, for `check` to report.
        faults: Why some labels cannot be trusted, or were left out. `check` reports them, and all else stops.
    """

    source: Path
    photos: tuple[Photo, ...]
    listed: Mapping[str, Sequence[NamedPair]] = field(default_factory=dict)
    empty_folders: tuple[Path, ...] = ()
    faults: tuple[Fault, ...] = ()
    descriptions: Descriptions = field(default_factory=Descriptions)

    @property
    def needs_split(self) -> bool:
        """Whether there are photos to train on, but neither validation photos nor lists of pairs."""
        splits = {photo.split for photo in self.photos}
        has_training_photos = bool(splits - {"test"})
        return has_training_photos and "val" not in splits and not self.listed

    def without_faults(self) -> "Listing":
        """Insist that the labels can be trusted, and return this listing."""
        if self.faults:
            others = f" czsl-export check lists all {len(self.faults)} such faults." if self.faults[1:] else ""
            raise CzslError(self.faults[0].message + others)
        return self


@dataclass(frozen=True, eq=False)
class Split:
    """The N photos of one split.

    Attributes:
        labels: [N, 2], each photo's state index and object index.
        pairs: [C, 2], the split's distinct pairs, including any that are listed without a photo.
    """

    paths: tuple[Path, ...]
    labels: Array
    pairs: Array

    def take(self, rows: Array) -> "Split":
        """Keep the photos at the indices `rows`, and only the pairs that they show."""
        labels = self.labels[rows]
        return Split(tuple(self.paths[row] for row in rows), labels, union(labels))


@dataclass(frozen=True, eq=False)
class Dataset:
    """A vocabulary and three splits of labelled photos, any of which may be empty.

    Attributes:
        is_split: False if the photos were never assigned to splits. They are then all in the test split.
        groups: The group of each photo that has one.
    """

    source: Path
    vocabulary: Vocabulary
    splits: Mapping[str, Split]
    is_split: bool
    descriptions: Descriptions = field(default_factory=Descriptions)
    groups: Mapping[Path, str] = field(default_factory=dict)

    @classmethod
    def of(cls, listing: Listing) -> "Dataset":
        """Build a dataset. Each split's photos are sorted, so that the order of rows never changes a result."""
        all_pairs = [photo.pair for photo in listing.photos]
        for name in SPLITS:
            all_pairs.extend(listing.listed.get(name, ()))
        vocabulary = Vocabulary.of(all_pairs)
        if not vocabulary.states:
            raise CzslError(f"{listing.source} lists no photos.")
        return cls(
            source=listing.source,
            vocabulary=vocabulary,
            splits={name: _build_split(listing, name, vocabulary) for name in SPLITS},
            is_split=all(photo.split for photo in listing.photos),
            descriptions=listing.descriptions,
            groups={photo.path: photo.group for photo in listing.photos if photo.group},
        )

    def untrained_names(self) -> list[tuple[str, str]]:
        """List the ("state", name) and then the ("object", name) of each word that is in no training pair."""
        pairs = self.splits["train"].pairs
        trained_states = set(pairs[:, 0].tolist())
        trained_objects = set(pairs[:, 1].tolist())
        states = [("state", name) for i, name in enumerate(self.vocabulary.states) if i not in trained_states]
        objects = [("object", name) for i, name in enumerate(self.vocabulary.objects) if i not in trained_objects]
        return states + objects

    def split(self, name: str, vocabulary: Vocabulary | None = None) -> Split:
        """Get a split, and check that it has photos and that all of them exist.

        If a model's `vocabulary` is given, the labels are indices into it, and it must have all of them.
        """
        if name not in SPLITS:
            raise CzslError(f"There is no split '{name}'. Use one of {', '.join(SPLITS)}.")
        split = self.splits[name]
        if not self.is_split:
            if name != "test":
                raise CzslError(
                    f"{self.source} has no split, and this needs its {name} photos. Copy the czsl-split.csv that "
                    "training saved along with the data, or make one with czsl-export split."
                )
            log.warning("%s has no split, so all of its %d photos count as test photos.", self.source, len(split.paths))
        if not split.paths:
            raise CzslError(f"{self.source} has no photos in the split '{name}'. Assign some to it.")
        missing = [path for path in split.paths if not path.is_file()]
        if missing:
            raise CzslError(
                f"{self.source}: {len(missing)} of the {len(split.paths)} {name} photos do not exist. "
                f"{describe_missing(missing[0])} {MISSING_PHOTO_ADVICE}"
            )
        if vocabulary is None:
            return split
        labels = vocabulary.index(self.vocabulary.name(pair) for pair in split.labels)
        pairs = vocabulary.index(self.vocabulary.name(pair) for pair in split.pairs)
        return Split(split.paths, labels, pairs)

    def split_within(self, name: str, vocabulary: Vocabulary, candidates: Array) -> Split:
        """Get the photos of a split whose pair is among a bundle's `candidates` [C, 2], and warn about the others.

        The candidates and the returned labels are indices into the bundle's `vocabulary`.
        """
        split = self.split(name)
        labels = vocabulary.translated(split.labels, self.vocabulary)
        kept = vocabulary.locate(labels, candidates) >= 0
        if not kept.any():
            raise CzslError(f"None of the {name} photos of {self.source} shows one of the bundle's pairs.")
        if not kept.all():
            log.warning("%d of the %d %s photos show other pairs, and are left out.", (~kept).sum(), len(kept), name)
        return replace(split, labels=labels).take(np.flatnonzero(kept))

    def without(self, paths: Collection[Path]) -> "Dataset":
        """Leave some photos out. A pair that loses all of a split's photos is no longer among that split's pairs."""
        splits = {}
        for name, split in self.splits.items():
            kept = np.array([path not in paths for path in split.paths], dtype=bool)
            labels = split.labels[kept]
            had_photos = self.vocabulary.locate(split.pairs, union(split.labels)) >= 0
            pairs = union(labels, split.pairs[~had_photos])
            splits[name] = Split(tuple(itertools.compress(split.paths, kept)), labels, pairs)
        return replace(self, splits=splits)

    def capped(self, photos_per_pair: int) -> "Dataset":
        """Keep at most some training photos of each pair. They are always the same, and a higher cap includes them."""
        train = self.splits["train"]
        counts = Counter[tuple[int, ...]]()
        kept = []
        for row in np.random.default_rng(0).permutation(len(train.paths)):
            pair = tuple(train.labels[row])
            counts[pair] += 1
            if counts[pair] <= photos_per_pair:
                kept.append(row)
        capped = replace(train.take(np.array(sorted(kept), dtype=int)), pairs=train.pairs)
        return replace(self, splits={**self.splits, "train": capped})

    def fingerprint(self) -> str:
        """Hash the photos' names, labels and splits, but not their contents.

        The result is a SHA-256 in hexadecimal, which stays the same when the dataset is moved.
        """
        folders = [path.parent for split in self.splits.values() for path in split.paths]
        root = os.path.commonpath(folders or [Path()])
        content = []
        for split in self.splits.values():
            relative_paths = [path.relative_to(root).as_posix() for path in split.paths]
            content.append([relative_paths, split.labels.tolist(), split.pairs.tolist()])
        names = [self.vocabulary.states, self.vocabulary.objects]
        return hashlib.sha256(json.dumps([names, content]).encode()).hexdigest()


def _build_split(listing: Listing, name: str, vocabulary: Vocabulary) -> Split:
    photos = [photo for photo in listing.photos if (photo.split or "test") == name]
    photos.sort(key=lambda photo: (photo.path, photo.pair))
    labels = vocabulary.index(photo.pair for photo in photos)
    listed_pairs = vocabulary.index(listing.listed.get(name, ()))
    return Split(paths=tuple(photo.path for photo in photos), labels=labels, pairs=union(labels, listed_pairs))
