"""Fits the confidence on held-out photos, and measures its calibration errors."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from czsl_core.metrics.reliability import calibration_error
from czsl_core.types import Array
from czsl_runtime.scoring.confidence import Confidence, likeliest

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


def fit_confidence(
    scores: Array, hits: Array, floors: Collection[float] = (), others: Array | None = None
) -> Confidence:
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
        starts = [Confidence(1.0, 0.0, floor, margin) for floor in floors for margin in _MARGINS]
    else:
        starts = [Confidence(1.0, 0.0)]
    fits = [_fit_scale_and_rest(start, scores, targets) for start in starts]
    return max(fits, key=lambda fit: _log_likelihood(fit, scores, targets))


def _fit_scale_and_rest(confidence: Confidence, scores: Array, targets: Array) -> Confidence:
    logits = confidence.unscaled_logits(scores)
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
    return dataclasses.replace(confidence, scale=slope / std, rest=rest + slope * mean / std)


def _log_likelihood(confidence: Confidence, scores: Array, targets: Array) -> float:
    pair_logits = confidence.scale * confidence.unscaled_logits(scores)
    logits = np.pad(pair_logits, ((0, 0), (0, 1)), constant_values=confidence.rest)
    return float((targets * _log_softmax(logits)).sum())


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
