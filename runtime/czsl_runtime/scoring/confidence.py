"""Confidence calibration: turns an image's best scores into the probability that each of those pairs is right.

It reads only the top scores that the scorer graph returns, so it costs the GPU nothing and also suits a shortlist.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from czsl_core.metrics.calibration import calibration_error
from czsl_core.types import Array

# The scorer graph ranks this many pairs. Longer lists are ranked with numpy.
GRAPH_TOP_K = 16
_MARGINS = (0.001, 0.01, 0.1)
# Photos that show no candidate make up at most this fraction of a fit's weight.
_OTHERS_FRACTION = 0.1
_NEWTON_STEPS = 100
_LINE_SEARCH_STEPS = 30


@dataclass(frozen=True)
class CalibrationErrors:
    """The expected calibration errors of the top pair, the likeliest state and the likeliest object, as fractions."""

    pair: float
    state: float
    object: float

    @classmethod
    def of(cls, confidences: Array, pairs: Array, labels: Array) -> "CalibrationErrors":
        """Measure the errors of `confidences` [N, K], best first, in `pairs` [N, K, 2], against `labels` [N, 2]."""
        is_top_pair_right = (pairs[:, 0] == labels).all(axis=1)
        return cls(
            pair=calibration_error(confidences[:, 0], is_top_pair_right),
            state=_marginal_error(confidences, pairs[..., 0], labels[:, 0]),
            object=_marginal_error(confidences, pairs[..., 1], labels[:, 1]),
        )


@dataclass(frozen=True)
class Confidence:
    """Temperature scaling with a reject class: a softmax over the top scores and one more logit, for "none of these".

    Attributes:
        scale: The inverse temperature, which multiplies the scores.
        rest: The reject class's logit. It is the same for every image, so one whose scores are all low gets little
            confidence in any pair.
        floor: Set if the scores are sums of probabilities. Each then counts as log(max(score - floor, 0) + margin).
        margin: Keeps that logarithm finite.
    """

    scale: float
    rest: float
    floor: float | None = None
    margin: float = 0.0

    @classmethod
    def fit(
        cls, scores: Array, hits: Array, floors: Collection[float] = (), others: Array | None = None
    ) -> "Confidence":
        """Fit by maximum likelihood to top `scores` [N, K], where `hits` [N, K] marks any true pair among them.

        Each of `floors` is tried with each margin. Leave it empty if the scores are already logits. `others` [M, K] are
        the top scores of photos that show no candidate, which get only a small fraction of the weight, however many
        there are.
        """
        targets = np.column_stack([hits, ~hits.any(axis=1)])  # the last column is the reject class
        smoothing = 1 / (len(hits) + 2)  # as in Platt scaling, so that a few easy photos do not give certainty
        targets = (1 - smoothing) * targets + smoothing / targets.shape[1]

        if others is not None and len(others):
            weight = min(_OTHERS_FRACTION / (1 - _OTHERS_FRACTION) * len(hits) / len(others), 1)
            reject_targets = np.zeros((len(others), targets.shape[1]))
            reject_targets[:, -1] = weight
            scores = np.concatenate([scores, others])
            targets = np.concatenate([targets, reject_targets])

        if floors:
            starts = [cls(1.0, 0.0, floor, margin) for floor in floors for margin in _MARGINS]
        else:
            starts = [cls(1.0, 0.0)]
        fits = [start._fit_scale_and_rest(scores, targets) for start in starts]
        return max(fits, key=lambda fit: fit._log_likelihood(scores, targets))

    def of(self, scores: Array) -> Array:
        """Turn `scores` [B, K], best first, into confidences [B, K]. Each row sums to at most 1."""
        logits = self.scale * self._unscaled_logits(scores)
        peak = np.maximum(logits[:, :1], self.rest)
        weights = np.exp(logits - peak)
        reject_weight = np.exp(self.rest - peak)
        if scores.shape[1] > GRAPH_TOP_K:  # the further pairs are part of the reject class, and cannot outweigh it
            tail = weights[:, GRAPH_TOP_K:]
            tail_weight = tail.sum(axis=1, keepdims=True).clip(1e-300)
            tail *= np.minimum(reject_weight / tail_weight, 1)
        total = weights[:, :GRAPH_TOP_K].sum(axis=1, keepdims=True) + reject_weight
        return weights / total

    def _unscaled_logits(self, scores: Array) -> Array:
        scores = scores.astype(np.float64)
        if self.floor is None:
            return scores
        return np.log(np.maximum(scores - self.floor, 0) + self.margin)

    def _fit_scale_and_rest(self, scores: Array, targets: Array) -> "Confidence":
        logits = self._unscaled_logits(scores)
        mean = float(logits.mean())
        std = max(float(logits.std()), 1e-6)
        # Two features: a pair's standardised logit, and an indicator of the reject class.
        features = np.zeros((*targets.shape, 2))
        features[:, :-1, 0] = (logits - mean) / std
        features[:, -1, 1] = 1

        slope, rest = _softmax_regression(features, targets).tolist()
        if slope <= 0:  # the scores are uninformative, and a negative scale would reverse the ranking
            rejected = float(targets[:, -1].sum() / targets.sum())
            slope = 0.0
            rest = float(np.log(scores.shape[1] * rejected / (1 - rejected)))
        return dataclasses.replace(self, scale=slope / std, rest=rest + slope * mean / std)

    def _log_likelihood(self, scores: Array, targets: Array) -> float:
        pair_logits = self.scale * self._unscaled_logits(scores)
        logits = np.pad(pair_logits, ((0, 0), (0, 1)), constant_values=self.rest)
        return float((targets * _log_softmax(logits)).sum())


def word_totals(confidences: Sequence[float], names: Sequence[int]) -> dict[int, float]:
    """Sum the `confidences` [K] of an image's top pairs by the index of their state, or object, in `names` [K].

    For so few pairs, lists are faster than arrays.
    """
    totals: dict[int, float] = {}
    for name, confidence in zip(names[:GRAPH_TOP_K], confidences, strict=False):
        totals[name] = totals.get(name, 0.0) + confidence
    return totals


def likeliest(confidences: Sequence[float], names: Sequence[int]) -> tuple[int, float]:
    """Return the index with the highest of `word_totals`, and that total."""
    totals = word_totals(confidences, names)
    best = max(totals, key=totals.__getitem__)
    return best, totals[best]


def _marginal_error(confidences: Array, names: Array, labels: Array) -> float:
    """Measure the calibration error of the likeliest state, or object."""
    best, totals = zip(*map(likeliest, confidences.tolist(), names.tolist()), strict=True)
    return calibration_error(np.array(totals), np.array(best) == labels)


def _softmax_regression(features: Array, targets: Array) -> Array:
    """Find the weights [F] of `features` [N, K, F] with the least cross-entropy to `targets`, by Newton's method."""
    weights = np.zeros(features.shape[2])
    row_weights = targets.sum(axis=1, keepdims=True)
    for _ in range(_NEWTON_STEPS):
        log_probabilities = _log_softmax(features @ weights)
        probabilities = np.exp(log_probabilities)
        mean_features = np.einsum("nk,nkf->nf", probabilities, features)
        centred = features - mean_features[:, None]
        gradient = np.einsum("nk,nkf->f", targets, centred)
        hessian = np.einsum("nk,nkf,nkg->fg", probabilities * row_weights, centred, centred)
        step = np.linalg.pinv(hessian) @ gradient

        for halvings in range(_LINE_SEARCH_STEPS):
            trial = weights + step / 2**halvings
            gain = (targets * (_log_softmax(features @ trial) - log_probabilities)).sum()
            if gain > 1e-9:
                weights = trial
                break
        else:  # no step improves the fit, so it has converged
            break
    return weights


def _log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
