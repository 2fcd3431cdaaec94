"""Turns an image's best scores into the probability that each of those pairs is right.

It reads only the top scores that the scorer graph returns, so it costs the GPU nothing and also suits a shortlist.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array

# The scorer graph ranks this many pairs. Longer lists are ranked with numpy.
GRAPH_TOP_K = 16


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

    def of(self, scores: Array) -> Array:
        """Turn `scores` [B, K], best first, into confidences [B, K]. Each row sums to at most 1."""
        logits = self.scale * self.unscaled_logits(scores)
        peak = np.maximum(logits[:, :1], self.rest)
        weights = np.exp(logits - peak)
        reject_weight = np.exp(self.rest - peak)
        if scores.shape[1] > GRAPH_TOP_K:  # the further pairs are part of the reject class, and cannot outweigh it
            tail = weights[:, GRAPH_TOP_K:]
            tail_weight = tail.sum(axis=1, keepdims=True).clip(1e-300)
            tail *= np.minimum(reject_weight / tail_weight, 1)
        total = weights[:, :GRAPH_TOP_K].sum(axis=1, keepdims=True) + reject_weight
        return weights / total

    def unscaled_logits(self, scores: Array) -> Array:
        """Convert `scores` [B, K] to what `scale` multiplies."""
        scores = scores.astype(np.float64)
        if self.floor is None:
            return scores
        return np.log(np.maximum(scores - self.floor, 0) + self.margin)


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
