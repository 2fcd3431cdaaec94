"""The generalised compositional zero-shot protocol, in constant memory per image.

A bias is added to the scores of unseen pairs and swept. An image is right on one side of a single
threshold of that bias, so the sweep keeps that threshold and drops the scores.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from czsl_core.errors import CzslError
from czsl_core.types import Array

__all__ = ["Metrics", "evaluate_scores"]

# The published grid: its last bias, its margin and its rough number of points.
_LAST_BIAS, _MARGIN, _GRID_POINTS = 1000.0, 1e-4, 20
_CHUNK_SCORES = 1 << 20
_RESAMPLES = 1000


@dataclass(frozen=True)
class Metrics:
    """Fractions. Those that need both seen and unseen photos are None without them, and `reason` says so."""

    auc: float | None
    best_hm: float | None
    best_seen: float | None
    best_unseen: float | None
    state_accuracy: float
    object_accuracy: float
    pair_accuracy: float
    exact_auc: float | None
    reason: str | None = None

    @property
    def merit(self) -> float:
        """What choices on validation go by."""
        return self.pair_accuracy if self.exact_auc is None else self.exact_auc


@dataclass(frozen=True)
class OperatingPoint:
    """Top-1 accuracy at one bias."""

    bias: float
    seen: float | None
    unseen: float | None
    hm: float | None


def evaluate_scores(scores: ArrayLike, truth: ArrayLike, pairs: ArrayLike, seen: ArrayLike, top_k: int = 1) -> Metrics:
    """Evaluate `scores` [N, C] against `truth` [N], a column for each image.

    `pairs` [C, 2] gives each column's state and object, and `seen` [C] marks the training pairs.
    Ties go to the earlier column. A score of minus infinity rules a pair out.
    """
    sweep = BiasSweep(pairs, seen, top_k)
    sweep.add(scores, truth)
    return sweep.metrics(top_k)


class BiasSweep:
    """Takes scores a batch at a time, and answers for any k up to `max_k`."""

    def __init__(self, pairs: ArrayLike, seen: ArrayLike, max_k: int = 1) -> None:
        self._pairs, self._seen, self._max_k = np.asarray(pairs), np.asarray(seen, dtype=bool), max_k
        if self._seen.ndim != 1 or self._pairs.shape != (len(self._seen), 2) or not len(self._seen):
            raise CzslError(
                f"pairs must be [C, 2] and seen [C], not {list(self._pairs.shape)} and {list(self._seen.shape)}."
            )
        if max_k < 1:
            raise CzslError(f"top_k must be at least 1, not {max_k}.")
        self._seen_columns = np.flatnonzero(self._seen)
        self._chunks: list[tuple[Array, ...]] = []

    def add(self, scores: ArrayLike, truth: ArrayLike) -> None:
        scores, truth, columns = np.asarray(scores), np.asarray(truth), len(self._seen)
        if truth.ndim != 1 or scores.shape != (len(truth), columns):
            raise CzslError(
                f"scores must be [N, {columns}] and truth [N], not {list(scores.shape)} and {list(truth.shape)}."
            )
        if len(truth) and (truth.dtype.kind not in "iu" or truth.min() < 0 or truth.max() >= columns):
            raise CzslError(f"truth must hold column indices from 0 to {columns - 1}.")
        rows = max(_CHUNK_SCORES // columns, 1)
        for start in range(0, len(truth), rows):
            self._chunks.append(self._reduce(scores[start : start + rows], truth[start : start + rows]))

    def metrics(self, top_k: int = 1) -> Metrics:
        return _metrics(*self._gather(top_k))

    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% bootstrap intervals of the top-1 AUCs and HM, drawing seen and unseen photos apart."""
        parts = self._gather(1)
        if parts[0].all() or not parts[0].any():
            return {}
        samples = [_metrics(*(part[rows] for part in parts)) for rows in bootstrap_draws(parts[0])]
        names = ("auc", "exact_auc", "best_hm")
        lows, highs = np.percentile([[getattr(m, name) for name in names] for m in samples], [2.5, 97.5], axis=0)
        return {name: (float(low), float(high)) for name, low, high in zip(names, lows, highs, strict=True)}

    def curve(self) -> "Curve":
        """The exact top-1 curve."""
        return Curve.of(*self.thresholds())

    def thresholds(self) -> tuple[Array, Array]:
        """For each photo in turn, whether its pair is seen, and the bias at which its top-1 turns right or wrong."""
        is_seen, thresholds, *_ = self._gather(1)
        return is_seen, thresholds

    def _gather(self, k: int) -> tuple[Array, ...]:
        if not self._chunks:
            raise CzslError("There are no scores to evaluate.")
        is_seen, thresholds, gaps, hits = (np.concatenate(parts) for parts in zip(*self._chunks, strict=True))
        return is_seen, thresholds[:, k - 1], gaps[:, k - 1], hits

    def _reduce(self, scores: Array, truth: Array) -> tuple[Array, ...]:
        """Per image: seen or not, thresholds [K], gaps to the best seen scores [K], and hits at bias 0 [2]."""
        k, rows = self._max_k, np.arange(len(truth))
        work = scores.astype(np.result_type(scores.dtype, np.float32))
        top = work.argmax(axis=1)  # argmax finds a NaN first
        if not np.isfinite(work[rows, top]).all():
            raise CzslError("The scores hold NaN or infinity, so they cannot be ranked.")
        true_score = work[rows, truth].astype(np.float64)[:, None]
        seen_scores, seen_columns = _take_best(work[:, self._seen_columns], self._seen_columns, k)
        work[:, self._seen_columns] = -np.inf
        unseen_scores, unseen_columns = _take_best(work, None, k)

        is_seen = self._seen[truth][:, None]
        found = (np.where(is_seen, seen_columns, unseen_columns) == truth[:, None]) & (true_score > -np.inf)
        ahead = np.where(found.any(axis=1), found.argmax(axis=1), k)
        # With `ahead` pairs of its own side before it, the true pair can afford this many of the other.
        spare = np.arange(k) - ahead[:, None]
        rival = np.take_along_axis(np.where(is_seen, unseen_scores, seen_scores), spare.clip(0), axis=1)
        with np.errstate(invalid="ignore"):
            lead = np.where(spare >= 0, true_score - rival, -np.inf)
            gaps = seen_scores - true_score
        return is_seen[:, 0], np.where(is_seen, lead, -lead), gaps, self._pairs[top] == self._pairs[truth]


@dataclass(frozen=True, eq=False)
class Curve:
    """Sorted thresholds. A seen photo is right at biases below its own, and an unseen one above."""

    seen: Array
    unseen: Array

    @classmethod
    def of(cls, is_seen: Array, thresholds: Array) -> "Curve":
        return cls(np.sort(thresholds[is_seen]), np.sort(thresholds[~is_seen]))

    def undefined_because(self) -> str | None:
        if len(self.seen) and len(self.unseen):
            return None
        return f"there are no photos of {'unseen' if len(self.seen) else 'seen'} pairs"

    def accuracies(self, biases: Array) -> tuple[Array, Array]:
        seen = len(self.seen) - np.searchsorted(self.seen, biases, side="right")
        unseen = np.searchsorted(self.unseen, biases, side="left")
        return seen / max(len(self.seen), 1), unseen / max(len(self.unseen), 1)

    def area(self) -> float:
        return float(self.accuracies(self.unseen)[0].mean())

    def at(self, bias: float) -> OperatingPoint:
        seen, unseen = self.accuracies(np.array([bias]))
        return OperatingPoint(
            bias,
            float(seen[0]) if len(self.seen) else None,
            float(unseen[0]) if len(self.unseen) else None,
            None if self.undefined_because() else float(_harmonic_mean(seen, unseen)[0]),
        )

    def best_bias(self) -> float:
        """The bias with the best harmonic mean, midway between thresholds so that rounding flips little."""
        edges = np.unique(np.concatenate([self.seen, self.unseen]))
        edges = edges[np.isfinite(edges)]
        if self.undefined_because() or not len(edges):
            return 0.0
        biases = np.concatenate([[0.0, edges[0] - _MARGIN, edges[-1] + _MARGIN], (edges[1:] + edges[:-1]) / 2])
        biases = biases[np.argsort(np.abs(biases))]  # among equals, the smallest
        return float(biases[_harmonic_mean(*self.accuracies(biases)).argmax()])


def bootstrap_draws(is_seen: Array) -> Iterator[Array]:
    """The rows of each draw of the photos. Seen and unseen ones are drawn apart."""
    random, sides = np.random.default_rng(0), [np.flatnonzero(is_seen), np.flatnonzero(~is_seen)]
    for _ in range(_RESAMPLES):
        yield np.concatenate([random.choice(side, len(side)) for side in sides if len(side)])


def _metrics(is_seen: Array, thresholds: Array, kth_seen_gaps: Array, hits: Array) -> Metrics:
    curve = Curve.of(is_seen, thresholds)
    state, obj, pair = float(hits[:, 0].mean()), float(hits[:, 1].mean()), float(hits.all(axis=1).mean())
    if reason := curve.undefined_because():
        seen_end, unseen_end = curve.at(-_LAST_BIAS).seen, curve.at(_LAST_BIAS).unseen
        return Metrics(None, None, seen_end, unseen_end, state, obj, pair, None, reason)
    gaps = np.sort(kth_seen_gaps[~is_seen & (thresholds < _LAST_BIAS)]) - _MARGIN
    grid = np.append(gaps[:: max(len(gaps) // _GRID_POINTS, 1)], _LAST_BIAS)
    seen, unseen = curve.accuracies(np.maximum(grid, np.finfo(np.float64).min))
    auc = float(np.sum(np.diff(unseen) * (seen[1:] + seen[:-1]) / 2))
    best_hm = float(_harmonic_mean(seen, unseen).max())
    return Metrics(auc, best_hm, float(seen.max()), float(unseen.max()), state, obj, pair, curve.area())


def _take_best(scores: Array, columns: Array | None, k: int) -> tuple[Array, Array]:
    """Remove each row's k best scores and return them with their columns, padded with -inf and -1."""
    rows = np.arange(len(scores))
    values, found = np.full((len(scores), k), -np.inf), np.full((len(scores), k), -1)
    for i in range(min(k, scores.shape[1])):  # for a small k, argmax is many times faster than partition
        best = scores.argmax(axis=1)
        values[:, i], found[:, i] = scores[rows, best], best if columns is None else columns[best]
        scores[rows, best] = -np.inf
    return values, found


def _harmonic_mean(seen: Array, unseen: Array) -> Array:
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)
