"""Labelled photos in three splits, however they were described on disk."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import Array, NamedPair
from czsl_core.vocabulary import Descriptions, Vocabulary, label_key, union

SPLITS = ("train", "val", "test")
_OTHER_SPELLINGS = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}


def split_name(text: str) -> str | None:
    name = label_key(text)
    return name if name in SPLITS else _OTHER_SPELLINGS.get(name)


@dataclass(frozen=True)
class Photo:
    """Photos of one `group`, such as one item or one day, belong in one split."""

    path: Path
    pair: NamedPair
    split: str | None
    group: str | None = None


@dataclass(frozen=True)
class Listing:
    """What a reader found. `listed` are each split's pairs, where the source names them apart from the photos."""

    source: Path
    photos: tuple[Photo, ...]
    listed: Mapping[str, Sequence[NamedPair]] = field(default_factory=dict)
    empty_folders: tuple[Path, ...] = ()
    descriptions: Descriptions = field(default_factory=Descriptions)

    @property
    def needs_split(self) -> bool:
        splits = {photo.split for photo in self.photos}
        return "val" not in splits and bool(splits - {"test"}) and not self.listed


@dataclass(frozen=True, eq=False)
class Split:
    """`labels` [N, 2] go with `paths`. `pairs` [C, 2] also has those listed without a photo."""

    paths: tuple[Path, ...]
    labels: Array
    pairs: Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """Photos that nothing has split are all in test, and `is_split` is false."""

    source: Path
    vocabulary: Vocabulary
    splits: Mapping[str, Split]
    is_split: bool
    descriptions: Descriptions = field(default_factory=Descriptions)

    @classmethod
    def of(cls, listing: Listing) -> "Dataset":
        source, photos = listing.source, listing.photos
        extra = {name: list(listing.listed.get(name, ())) for name in SPLITS}
        vocabulary = Vocabulary.of([photo.pair for photo in photos] + [p for v in extra.values() for p in v])
        if not vocabulary.states:
            raise CzslError(f"{source} lists no photos.")
        splits = {}
        for name in SPLITS:
            # Sorted, so that the order of rows never changes a result.
            members = sorted((p for p in photos if (p.split or "test") == name), key=lambda p: (p.path, p.pair))
            labels = vocabulary.index(photo.pair for photo in members)
            pairs = union(labels, vocabulary.index(extra[name]))
            splits[name] = Split(tuple(photo.path for photo in members), labels, pairs)
        return cls(source, vocabulary, splits, all(photo.split for photo in photos), listing.descriptions)

    def untrained_names(self) -> list[tuple[str, str]]:
        """The states and objects that no training pair has, each with its kind."""
        kinds, trained = (
            {"state": self.vocabulary.states, "object": self.vocabulary.objects},
            self.splits["train"].pairs,
        )
        return [
            (kind, names[index])
            for column, (kind, names) in enumerate(kinds.items())
            for index in sorted(set(range(len(names))) - set(trained[:, column].tolist()))
        ]

    def split(self, name: str, vocabulary: Vocabulary | None = None) -> Split:
        """A split whose photos all exist, with its labels in a model's `vocabulary` if one is given."""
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
        if missing := [path for path in split.paths if not path.is_file()]:
            raise CzslError(
                f"{self.source}: {len(missing)} of the {len(split.paths)} {name} photos do not exist, "
                f"starting with {missing[0]}. Restore them, or correct their paths."
            )
        if vocabulary is None:
            return split
        labels, pairs = (vocabulary.index(map(self.vocabulary.name, p)) for p in (split.labels, split.pairs))
        return Split(split.paths, labels, pairs)

    def split_within(self, name: str, vocabulary: Vocabulary, candidates: Array) -> Split:
        """The photos of a split that show one of `candidates` [C, 2], with their labels in `vocabulary`."""
        split = self.split(name)
        labels = vocabulary.translated(split.labels, self.vocabulary)
        if not (kept := vocabulary.locate(labels, candidates) >= 0).any():
            raise CzslError(f"None of the {name} photos of {self.source} shows one of the bundle's pairs.")
        if not kept.all():
            log.warning("%d of the %d %s photos show other pairs, and are left out.", (~kept).sum(), len(kept), name)
        return Split(tuple(itertools.compress(split.paths, kept)), labels[kept], union(labels[kept]))

    def fingerprint(self) -> str:
        """Identifies the photos' names, labels and splits, wherever the set lies."""
        root = os.path.commonpath([path.parent for split in self.splits.values() for path in split.paths] or [Path()])
        content = [
            [[path.relative_to(root).as_posix() for path in s.paths], s.labels.tolist(), s.pairs.tolist()]
            for s in self.splits.values()
        ]
        names = [self.vocabulary.states, self.vocabulary.objects]
        return hashlib.sha256(json.dumps([names, content]).encode()).hexdigest()
