"""From an image's best scores to the chance that each of those pairs is right.

Only the scores that a graph returns are read, so this costs the GPU nothing and suits a shortlist too.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from czsl_core.metrics.calibration import calibration_error
from czsl_core.types import Array

# A graph ranks this many pairs. Longer lists are ranked with numpy.
GRAPH_TOP_K = 16
_MARGINS, _OTHERS_SHARE = (0.001, 0.01, 0.1), 0.1
_NEWTON_STEPS, _HALVINGS = 100, 30


@dataclass(frozen=True)
class CalibrationErrors:
    """Of the top pair, the likeliest state and the likeliest object, as fractions."""

    pair: float
    state: float
    object: float

    @classmethod
    def of(cls, confidences: Array, pairs: Array, labels: Array) -> "CalibrationErrors":
        """For the listed `pairs` [N, K, 2] of photos with `labels` [N, 2]."""
        errors = [calibration_error(confidences[:, 0], (pairs[:, 0] == labels).all(axis=1))]
        for kind in (0, 1):
            names, totals = likeliest(confidences, pairs[..., kind])
            errors.append(calibration_error(totals, names == labels[:, kind]))
        return cls(*errors)


@dataclass(frozen=True)
class Confidence:
    """A softmax over `scale` times the listed scores, and over `rest`, which stands for none of them.

    `rest` is the same for every image, so one whose scores are all low is given little confidence in any.
    Scores that are sums of probabilities have a `floor`, and count as log(max(score - floor, 0) + `margin`).
    """

    scale: float
    rest: float
    floor: float | None = None
    margin: float = 0.0

    @classmethod
    def fit(
        cls, scores: Array, hits: Array, floors: Collection[float] = (), others: Array | None = None
    ) -> "Confidence":
        """By maximum likelihood. `hits` [N, K] marks the true pair among `scores` [N, K], if it is there.

        `others` [M, K] are the scores of photos of no candidate. They count as a small share of all, however many.
        """
        targets = np.column_stack([hits, ~hits.any(axis=1)])
        doubt = 1 / (len(hits) + 2)  # as in Platt scaling, so that a few easy photos do not give certainty
        targets = (1 - doubt) * targets + doubt / targets.shape[1]
        if others is not None and len(others):
            weight = min(_OTHERS_SHARE / (1 - _OTHERS_SHARE) * len(hits) / len(others), 1)
            none = np.pad(np.full((len(others), 1), weight), ((0, 0), (hits.shape[1], 0)))
            scores, targets = np.concatenate([scores, others]), np.concatenate([targets, none])
        forms = [cls(1.0, 0.0, floor, margin) for floor in floors for margin in _MARGINS] or [cls(1.0, 0.0)]
        return max((form._fitted(scores, targets) for form in forms), key=lambda fit: fit._likelihood(scores, targets))

    def of(self, scores: Array) -> Array:
        """Scores [B, K], best first, to confidences [B, K]."""
        logits = self.scale * self._evidence(scores)
        peak = np.maximum(logits[:, :1], self.rest)
        weights, rest = np.exp(logits - peak), np.exp(self.rest - peak)
        if scores.shape[1] > GRAPH_TOP_K:  # these are part of the rest, and cannot outweigh it
            tail = weights[:, GRAPH_TOP_K:]
            tail *= np.minimum(rest / tail.sum(axis=1, keepdims=True).clip(1e-300), 1)
        return weights / (weights[:, :GRAPH_TOP_K].sum(axis=1, keepdims=True) + rest)

    def _evidence(self, scores: Array) -> Array:
        scores = scores.astype(np.float64)
        return scores if self.floor is None else np.log(np.maximum(scores - self.floor, 0) + self.margin)

    def _fitted(self, scores: Array, targets: Array) -> "Confidence":
        evidence, features = self._evidence(scores), np.zeros((*targets.shape, 2))
        centre, spread = float(evidence.mean()), max(float(evidence.std()), 1e-6)
        features[:, :-1, 0], features[:, -1, 1] = (evidence - centre) / spread, 1
        slope, rest = _softmax_regression(features, targets).tolist()
        if slope <= 0:  # the scores say nothing, and the ranking must stand
            share = float(targets[:, -1].sum() / targets.sum())
            slope, rest = 0.0, float(np.log(scores.shape[1] * share / (1 - share)))
        return dataclasses.replace(self, scale=slope / spread, rest=rest + slope * centre / spread)

    def _likelihood(self, scores: Array, targets: Array) -> float:
        logits = np.pad(self.scale * self._evidence(scores), ((0, 0), (0, 1)), constant_values=self.rest)
        return float((targets * _log_softmax(logits)).sum())


def likeliest(confidences: Array, names: Array) -> tuple[Array, Array]:
    """Of the listed pairs' states or objects [B, K], the one whose pairs have most confidence [B], and how much [B]."""
    names, confidences, rows = names[:, :GRAPH_TOP_K], confidences[:, :GRAPH_TOP_K], np.arange(len(names))
    totals = ((names[:, :, None] == names[:, None]) * confidences[:, None]).sum(axis=2)
    best = totals.argmax(axis=1)
    return names[rows, best], totals[rows, best]


def _softmax_regression(features: Array, targets: Array) -> Array:
    """The weights [F] of `features` [N, K, F] with the least cross-entropy to `targets` [N, K], by Newton's method."""
    weights = np.zeros(features.shape[2])
    for _ in range(_NEWTON_STEPS):
        logs = _log_softmax(features @ weights)
        centred = features - np.einsum("nk,nkf->nf", np.exp(logs), features)[:, None]
        hessian = np.einsum("nk,nkf,nkg->fg", np.exp(logs) * targets.sum(axis=1, keepdims=True), centred, centred)
        step = np.linalg.pinv(hessian) @ np.einsum("nk,nkf->f", targets, centred)
        trials = (weights + step / 2**halvings for halvings in range(_HALVINGS))
        better = next((w for w in trials if (targets * (_log_softmax(features @ w) - logs)).sum() > 1e-9), None)
        if better is None:
            break
        weights = better
    return weights


def _log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
