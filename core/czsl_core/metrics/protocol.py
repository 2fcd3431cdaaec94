"""The generalized compositional zero-shot evaluation protocol, in constant memory per image.

A model favours the pairs that it was trained on. So the protocol adds a bias to the scores of unseen pairs, sweeps
it, and reports on the curve of seen against unseen accuracy. Each image is correct on one side of a single
threshold of that bias, so the sweep keeps that threshold and drops the scores.

In shapes, N is the number of images, C of candidate pairs, and K the largest k of top-k.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from czsl_core.errors import CzslError
from czsl_core.metrics.curve import BIAS_MARGIN, Curve, harmonic_mean
from czsl_core.metrics.intervals import Interval, interval_over_pairs
from czsl_core.types import Array

# The published protocol samples the curve at roughly this many biases, and then at a very large one.
_GRID_POINTS = 20
_LAST_BIAS = 1000.0

_CHUNK_SCORES = 1 << 20  # bounds the size of temporary arrays
_RESAMPLES = 1000


@dataclass(frozen=True)
class Metrics:
    """The protocol's metrics, as fractions. One that needs seen or unseen images is None if there are none.

    Attributes:
        auc: The area under the curve of seen against unseen accuracy, on the published grid of biases.
        best_hm: The best harmonic mean of seen and unseen accuracy on that grid.
        best_seen: The best accuracy on images of seen pairs on that grid.
        best_unseen: The best accuracy on images of unseen pairs on that grid.
        state_accuracy: How often the top pair has the true state, with no bias.
        object_accuracy: How often the top pair has the true object, with no bias.
        pair_accuracy: How often the top pair is the true one, with no bias.
        exact_auc: The area under the curve over every bias, with no grid.
        reason: Why some metrics are None, if any are.
    """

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
        """The metric for model selection: the exact AUC, or the pair accuracy where that is undefined."""
        return self.pair_accuracy if self.exact_auc is None else self.exact_auc


def evaluate_scores(scores: ArrayLike, truth: ArrayLike, pairs: ArrayLike, seen: ArrayLike, top_k: int = 1) -> Metrics:
    """Compute the protocol's metrics from any model's scores.

    Args:
        scores: [N, C], each image's score for each pair. Ties go to the earlier column, and minus infinity
            rules a pair out.
        truth: [N], the column of each image's true pair.
        pairs: [C, 2], each column's state index and object index.
        seen: [C], whether each column's pair was in training.
        top_k: An image is correct in the sweep if its true pair is among this many best. The state, object and
            pair accuracies are always top-1.

    Returns:
        The metrics.

    Raises:
        CzslError: The shapes disagree, an argument is out of range, or the scores cannot be ranked.
    """
    sweep = BiasSweep(pairs, seen, top_k)
    sweep.add(scores, truth)
    return sweep.metrics(top_k)


class _Summary(NamedTuple):
    """All that the metrics need to know about each image.

    Attributes:
        labels: [N, 2], the true pair.
        is_seen: [N], whether the true pair is seen.
        thresholds: [N, K], the bias at which the true pair enters or leaves the top k.
        seen_gaps: [N, K], the k-th best seen score minus the true pair's. The published grid is made of these.
        hits: [N, 2], whether the top pair at bias 0 has the true state, and the true object.
    """

    labels: Array
    is_seen: Array
    thresholds: Array
    seen_gaps: Array
    hits: Array


class BiasSweep:
    """Accumulates scores one batch at a time, and computes the metrics for any k up to `max_k`."""

    def __init__(self, pairs: ArrayLike, seen: ArrayLike, max_k: int = 1) -> None:
        """Start a sweep over columns with the state and object indices `pairs` [C, 2] and the mask `seen` [C]."""
        self._pairs = np.asarray(pairs)
        self._seen = np.asarray(seen, dtype=bool)
        self._max_k = max_k
        if self._seen.ndim != 1 or self._pairs.shape != (len(self._seen), 2) or not len(self._seen):
            raise CzslError(
                f"pairs must be [C, 2] and seen [C], not {list(self._pairs.shape)} and {list(self._seen.shape)}."
            )
        if max_k < 1:
            raise CzslError(f"top_k must be at least 1, not {max_k}.")
        self._seen_columns = np.flatnonzero(self._seen)
        self._chunks: list[_Summary] = []

    @classmethod
    def joined(cls, sweeps: Sequence["BiasSweep"]) -> "BiasSweep":
        """Pool the images of one or more sweeps, in order.

        They share a vocabulary and `max_k`, but may differ in which pairs are seen.
        """
        first = sweeps[0]
        pooled = cls(first._pairs, first._seen, first._max_k)
        pooled._chunks = [chunk for sweep in sweeps for chunk in sweep._chunks]
        return pooled

    def add(self, scores: ArrayLike, truth: ArrayLike) -> None:
        """Add a batch of `scores` [N, C] with no bias applied, and the column `truth` [N] of each true pair."""
        scores = np.asarray(scores)
        truth = np.asarray(truth)
        columns = len(self._seen)
        if truth.ndim != 1 or scores.shape != (len(truth), columns):
            raise CzslError(
                f"scores must be [N, {columns}] and truth [N], not {list(scores.shape)} and {list(truth.shape)}."
            )
        if len(truth) and (truth.dtype.kind not in "iu" or truth.min() < 0 or truth.max() >= columns):
            raise CzslError(f"truth must contain column indices from 0 to {columns - 1}.")
        chunk_rows = max(_CHUNK_SCORES // columns, 1)
        for start in range(0, len(truth), chunk_rows):
            rows = slice(start, start + chunk_rows)
            self._chunks.append(self._summarize(scores[rows], truth[rows]))

    def metrics(self, top_k: int = 1) -> Metrics:
        """Compute the metrics of all the images so far, for a `top_k` of at most `max_k`."""
        return _compute_metrics(self._summary(), top_k)

    def intervals(self) -> dict[str, Interval]:
        """Estimate the 95% intervals of the top-1 metrics, on other photos and other unseen pairs.

        The keys are `auc`, `exact_auc` and `best_hm`. There are none if those metrics are undefined.
        """
        summary = self._summary()
        if summary.is_seen.all() or not summary.is_seen.any():
            return {}
        samples = []
        for rows in self.pair_draws():
            resampled = _Summary(*(array[rows] for array in summary))
            samples.append(_compute_metrics(resampled, top_k=1))
        metrics = self.metrics()
        unseen_labels = summary.labels[~summary.is_seen]
        pair_count = len(np.unique(unseen_labels, axis=0))
        intervals = {}
        for name in ("auc", "exact_auc", "best_hm"):
            values = np.array([getattr(sample, name) for sample in samples])
            intervals[name] = interval_over_pairs(getattr(metrics, name), values, len(unseen_labels), pair_count)
        return intervals

    def curve(self) -> Curve:
        """Build the exact top-1 curve of seen against unseen accuracy."""
        is_seen, thresholds = self.thresholds()
        return Curve.of(is_seen, thresholds)

    def thresholds(self) -> tuple[Array, Array]:
        """List whether each image's true pair is seen [N], and its top-1 threshold [N], in the order added."""
        summary = self._summary()
        return summary.is_seen, summary.thresholds[:, 0]

    def outcomes(self, bias: float) -> tuple[Array, Array, Array]:
        """List each image's true pair [N, 2], whether it is seen [N], and whether it is the top pair at `bias` [N]."""
        is_seen, thresholds = self.thresholds()
        is_correct = np.where(is_seen, thresholds > bias, thresholds < bias)
        return self._summary().labels, is_seen, is_correct

    def unseen_pair_count(self) -> int:
        """Count the unseen pairs that the images so far show."""
        summary = self._summary()
        return len(np.unique(summary.labels[~summary.is_seen], axis=0))

    def pair_draws(self) -> Iterator[Array]:
        """Yield the image indices of each bootstrap sample of the images so far, as `pair_draws` does."""
        summary = self._summary()
        return pair_draws(summary.labels, summary.is_seen)

    def _summary(self) -> _Summary:
        """Concatenate the summaries of all the chunks."""
        if not self._chunks:
            raise CzslError("There are no scores to evaluate.")
        by_field = zip(*self._chunks, strict=True)
        return _Summary(*(np.concatenate(arrays) for arrays in by_field))

    def _summarize(self, scores: Array, truth: Array) -> _Summary:
        """Reduce a chunk of scores [N, C] to a few numbers for each image."""
        k = self._max_k
        rows = np.arange(len(truth))
        scores = scores.astype(np.result_type(scores.dtype, np.float32))  # a copy, which is overwritten below
        top = scores.argmax(axis=1)  # argmax finds a NaN first
        if not np.isfinite(scores[rows, top]).all():
            raise CzslError("The scores contain NaN or infinity, so they cannot be ranked.")
        true_score = scores[rows, truth].astype(np.float64)[:, None]

        # The bias never reorders the seen pairs or the unseen pairs, so only the k best of each group matter.
        seen_scores, seen_columns = _pop_top_k(scores[:, self._seen_columns], k, self._seen_columns)
        scores[:, self._seen_columns] = -np.inf
        unseen_scores, unseen_columns = _pop_top_k(scores, k)
        is_seen = self._seen[truth][:, None]
        own_columns = np.where(is_seen, seen_columns, unseen_columns)
        other_scores = np.where(is_seen, unseen_scores, seen_scores)

        # The true pair's rank in its own group, from 0. It is k if it is outside the k best, or ruled out.
        is_true = (own_columns == truth[:, None]) & (true_score > -np.inf)
        own_rank = np.where(is_true.any(axis=1), is_true.argmax(axis=1), k)

        # To stay in each top k, it can let this many of the other group pass, and must beat the next one.
        spare_places = np.arange(k) - own_rank[:, None]
        rival_score = np.take_along_axis(other_scores, spare_places.clip(0), axis=1)
        with np.errstate(invalid="ignore"):  # both scores may be minus infinity
            lead = np.where(spare_places >= 0, true_score - rival_score, -np.inf)
            seen_gaps = seen_scores - true_score
        return _Summary(
            labels=self._pairs[truth],
            is_seen=is_seen[:, 0],
            thresholds=np.where(is_seen, lead, -lead),
            seen_gaps=seen_gaps,
            hits=self._pairs[top] == self._pairs[truth],
        )


def pair_draws(labels: Array, is_seen: Array) -> Iterator[Array]:
    """Yield the image indices of each bootstrap sample of `labels` [N, 2] and `is_seen` [N], with a fixed seed.

    A deployed model meets the same seen pairs, but other unseen ones. So the unseen pairs are resampled, and then the
    images of each. Of the seen, only images are resampled.
    """
    random = np.random.default_rng(0)
    seen_rows = np.flatnonzero(is_seen)
    unseen_pairs = np.unique(labels[~is_seen], axis=0)
    unseen_rows = [np.flatnonzero(~is_seen & (labels == pair).all(axis=1)) for pair in unseen_pairs]
    for _ in range(_RESAMPLES):
        drawn_pairs = random.choice(len(unseen_rows), len(unseen_rows))
        groups = [seen_rows, *(unseen_rows[index] for index in drawn_pairs)]
        yield np.concatenate([random.choice(rows, len(rows)) for rows in groups])


def _compute_metrics(summary: _Summary, top_k: int) -> Metrics:
    curve = Curve.of(summary.is_seen, summary.thresholds[:, top_k - 1])
    reason = curve.undefined_because()
    if reason:
        auc = best_hm = exact_auc = None
        best_seen = curve.at(-_LAST_BIAS).seen
        best_unseen = curve.at(_LAST_BIAS).unseen
    else:
        seen, unseen = curve.accuracies(_published_grid(summary, top_k))
        auc = float(np.sum(np.diff(unseen) * (seen[1:] + seen[:-1]) / 2))  # the trapezoid rule
        best_hm = float(harmonic_mean(seen, unseen).max())
        exact_auc = curve.area()
        best_seen = float(seen.max())
        best_unseen = float(unseen.max())
    return Metrics(
        auc=auc,
        best_hm=best_hm,
        best_seen=best_seen,
        best_unseen=best_unseen,
        state_accuracy=float(summary.hits[:, 0].mean()),
        object_accuracy=float(summary.hits[:, 1].mean()),
        pair_accuracy=float(summary.hits.all(axis=1).mean()),
        exact_auc=exact_auc,
        reason=reason,
    )


def _published_grid(summary: _Summary, top_k: int) -> Array:
    """Choose the biases at which the published protocol samples the curve, in ascending order."""
    can_be_correct = summary.thresholds[:, top_k - 1] < _LAST_BIAS
    gaps = summary.seen_gaps[~summary.is_seen & can_be_correct, top_k - 1]
    biases = np.sort(gaps) - BIAS_MARGIN
    step = max(len(biases) // _GRID_POINTS, 1)
    grid = np.append(biases[::step], _LAST_BIAS)
    return np.maximum(grid, np.finfo(np.float64).min)  # a gap is minus infinity with fewer than k seen pairs


def _pop_top_k(scores: Array, k: int, columns: Array | None = None) -> tuple[Array, Array]:
    """Take the k best of each row of `scores` [N, M], and overwrite them in place with minus infinity.

    The results are the scores [N, k], best first, and their columns [N, k], padded with -inf and -1 if M < k. If
    `scores` is a selection from a wider array, `columns` [M] gives the column to report for each of its own.
    """
    rows = np.arange(len(scores))
    top_scores = np.full((len(scores), k), -np.inf)
    top_columns = np.full((len(scores), k), -1)
    for rank in range(min(k, scores.shape[1])):  # for a small k, argmax is many times faster than partition
        best = scores.argmax(axis=1)
        top_scores[:, rank] = scores[rows, best]
        top_columns[:, rank] = best if columns is None else columns[best]
        scores[rows, best] = -np.inf
    return top_scores, top_columns
