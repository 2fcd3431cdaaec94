"""Labelled photos in three splits, however they were described on disk."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.vocabulary import Array, NamedPair, Vocabulary, union

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Photo:
    path: Path
    pair: NamedPair
    split: str


@dataclass(frozen=True, eq=False)
class Split:
    """`labels` [N, 2] go with `paths`. `pairs` [C, 2] also has those listed without a photo."""

    paths: tuple[Path, ...]
    labels: Array
    pairs: Array


@dataclass(frozen=True, eq=False)
class Dataset:
    source: Path
    vocabulary: Vocabulary
    splits: Mapping[str, Split]

    @classmethod
    def of(
        cls, source: Path, photos: list[Photo], listed: Mapping[str, Iterable[NamedPair]] | None = None
    ) -> "Dataset":
        if not photos and not any((listed or {}).values()):
            raise CzslError(f"{source} lists no photos.")
        extra = {name: list((listed or {}).get(name, ())) for name in SPLITS}
        vocabulary = Vocabulary.of([photo.pair for photo in photos] + [p for v in extra.values() for p in v])
        splits = {}
        for name in SPLITS:
            # Sorted, so that the order of rows never changes a result.
            members = sorted((photo for photo in photos if photo.split == name), key=lambda photo: photo.path)
            labels = vocabulary.index(photo.pair for photo in members)
            pairs = union(labels, vocabulary.index(extra[name]))
            splits[name] = Split(tuple(photo.path for photo in members), labels, pairs)
        return cls(source, vocabulary, splits)

    def split(self, name: str, vocabulary: Vocabulary | None = None) -> Split:
        """A split whose photos all exist, with its labels in a model's `vocabulary` if one is given."""
        if name not in SPLITS:
            raise CzslError(f"There is no split '{name}'. Use one of {', '.join(SPLITS)}.")
        split = self.splits[name]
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

    def fingerprint(self) -> str:
        """Identifies the photos' names, labels and splits, wherever the set lies."""
        root = os.path.commonpath([path.parent for split in self.splits.values() for path in split.paths] or [Path()])
        content = [
            [[path.relative_to(root).as_posix() for path in s.paths], s.labels.tolist(), s.pairs.tolist()]
            for s in self.splits.values()
        ]
        names = [self.vocabulary.states, self.vocabulary.objects]
        return hashlib.sha256(json.dumps([names, content]).encode()).hexdigest()
