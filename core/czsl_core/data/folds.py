"""Cross-validation: rotates both pairs and photos through folds.

A fold holds out all photos of some pairs, which are unseen there, and some photos of each other pair. So a photo is
held out twice, as a rule: once with its whole pair, and once while others of its pair are trained on.
"""

import contextlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from czsl_core.data.dataset import Dataset, Photo
from czsl_core.data.splitting import cluster_photos, shuffle_key
from czsl_core.errors import CzslError
from czsl_core.limits import MAX_FOLDS
from czsl_core.types import Array

_Pair = tuple[int, int]

# Holding out pairs must leave a fold at least this fraction of the photos.
_MIN_TRAIN_FRACTION = 0.3
_RESERVE_ONE_IN = 3
DEFAULT_FOLDS = 5
# Photos times pairs. Each is scored twice in every epoch and trial, and this many keep those scores within a few GB.
_MAX_SCORES = 1 << 23


class TooFewPhotos(CzslError):
    """Some fold would hold out nothing."""


@dataclass(frozen=True, eq=False)
class FoldPlan:
    """How the N training photos are used.

    Attributes:
        is_held_out: [K, N], whether each fold holds each photo out.
        is_reserved: [N], marks the third of the photos that no student of the run learns from, to be judged on.
    """

    is_held_out: Array
    is_reserved: Array


def plan_folds(dataset: Dataset, count: int, seed: int) -> FoldPlan:
    """Divide a dataset's training photos into `count` folds. Groups and copies stay whole, and no fold loses a word.

    A single fold is the first of five, or of as many as it takes for its scores to fit in memory.
    """
    parts = count if count > 1 else max(DEFAULT_FOLDS, math.ceil(2 * _count_scores(dataset) / _MAX_SCORES))
    if not (_fits_all_folds(dataset) if count > 1 else fits_one_fold(dataset)):
        raise CzslError(
            f"The photos times the combinations are {_count_scores(dataset):,}, which is too many for --folds {count}. "
            f"Give {'--folds 1' if count > 1 else '--holdout pairs'}."
        )
    planner = _Planner(dataset, parts, seed)
    planner.hold_out_pairs()
    planner.hold_out_photos()
    planner.is_held_out = planner.is_held_out[:count]
    if not planner.is_held_out.any(axis=1).all():
        raise TooFewPhotos(
            f"There are too few photos, or too few groups of them, for {count} folds. Lower --folds, or add photos."
        )
    return FoldPlan(planner.is_held_out, planner.reserved())


def plan_default_folds(dataset: Dataset, seed: int, is_costly: bool) -> FoldPlan:
    """Plan five folds, or fewer for a tiny dataset. A large one gets one, as any does if a fold `is_costly`."""
    for count in range(1 if is_costly or not _fits_all_folds(dataset) else DEFAULT_FOLDS, 0, -1):
        with contextlib.suppress(TooFewPhotos):
            return plan_folds(dataset, count, seed)
    raise CzslError("There are too few photos, or too few groups of them, to hold any out. Add photos of each pair.")


def fits_one_fold(dataset: Dataset) -> bool:
    """Tell whether the scores of the smallest fold would fit in memory."""
    return 2 * _count_scores(dataset) <= MAX_FOLDS * _MAX_SCORES


def _fits_all_folds(dataset: Dataset) -> bool:
    return _count_scores(dataset) <= _MAX_SCORES


def _count_scores(dataset: Dataset) -> int:
    return len(dataset.splits["train"].paths) * len(dataset.vocabulary.states) * len(dataset.vocabulary.objects)


class _Planner:
    """Every photo starts in every fold's training, and clusters of them are moved out."""

    def __init__(self, dataset: Dataset, count: int, seed: int) -> None:
        train = dataset.splits["train"]
        self._labels = train.labels
        self._salt = f"folds {seed}"
        self._count = count
        self.is_held_out = np.zeros((count, len(train.paths)), dtype=bool)

        # Shuffled, and then ordered by pair, so that taking turns spreads each pair's photos evenly.
        clusters = _cluster_rows(dataset)
        shuffled = sorted(range(len(clusters)), key=lambda index: shuffle_key(self._salt, str(index)))
        self._clusters = sorted((clusters[index] for index in shuffled), key=lambda rows: self._pairs_of(rows)[0])

    def hold_out_pairs(self) -> None:
        """Give each pair to the fold that has the fewest, among those that can spare it."""
        rows_of_pair: defaultdict[_Pair, list[int]] = defaultdict(list)
        for rows in self._clusters:
            for pair in set(self._pairs_of(rows)):
                rows_of_pair[pair] += rows

        pairs_given = [0] * self._count
        for pair in sorted(rows_of_pair, key=lambda pair: shuffle_key(self._salt, str(pair))):
            rows = rows_of_pair[pair]
            for fold in sorted(range(self._count), key=lambda fold: pairs_given[fold]):
                if self._can_spare(fold, rows):
                    self.is_held_out[fold, rows] = True
                    pairs_given[fold] += 1
                    break

    def hold_out_photos(self) -> None:
        """Hold each cluster out of one more fold, in which its pairs stay seen."""
        in_training = [Counter(self._pairs_of(np.flatnonzero(~held).tolist())) for held in self.is_held_out]
        turn = 0
        for rows in self._clusters:
            counts = Counter(self._pairs_of(rows))
            # With two folds, a pair is trained in only one, which can give up just every other cluster.
            sits_out = self._count == 2 and self.is_held_out[:, rows].any()
            for _ in range(1 if sits_out else self._count):
                fold = turn % self._count
                turn += 1
                keeps_pairs_seen = all(in_training[fold][pair] > count for pair, count in counts.items())
                if keeps_pairs_seen and not self.is_held_out[fold, rows].any():
                    self.is_held_out[fold, rows] = True
                    in_training[fold].subtract(counts)
                    break

    def reserved(self) -> Array:
        """Mark every third of the clusters that some fold holds out."""
        is_reserved = np.zeros(len(self._labels), dtype=bool)
        held_out = [rows for rows in self._clusters if self.is_held_out[:, rows].any()]
        for rows in held_out[::_RESERVE_ONE_IN]:
            is_reserved[rows] = True
        return is_reserved

    def _can_spare(self, fold: int, rows: list[int]) -> bool:
        """Tell whether a fold would still train on every state, every object and enough photos without these."""
        is_kept = ~self.is_held_out[fold]
        is_kept[rows] = False
        keeps_every_word = all(set(words[is_kept].tolist()) == set(words.tolist()) for words in self._labels.T)
        return keeps_every_word and bool(is_kept.mean() >= _MIN_TRAIN_FRACTION)

    def _pairs_of(self, rows: list[int]) -> list[_Pair]:
        return [(state, obj) for state, obj in self._labels[rows].tolist()]


def _cluster_rows(dataset: Dataset) -> list[list[int]]:
    """List the indices of the training photos that must stay together."""
    train = dataset.splits["train"]
    rows_of_photo: defaultdict[Photo, list[int]] = defaultdict(list)
    for row, (path, label) in enumerate(zip(train.paths, train.labels, strict=True)):
        photo = Photo(path, dataset.vocabulary.name(label), None, dataset.groups.get(path))
        rows_of_photo[photo].append(row)
    return [[row for photo in cluster for row in rows_of_photo[photo]] for cluster in cluster_photos([*rows_of_photo])]
