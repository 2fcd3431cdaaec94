"""Compares two models on the same photos, which takes most of the photos' luck out of the difference."""

from dataclasses import dataclass

import numpy as np

from czsl_core.metrics import BiasSweep, Curve, bootstrap_draws
from czsl_core.types import Array


@dataclass(frozen=True)
class AucDrop:
    """Exact AUC lost, as a fraction, with its 95% paired bootstrap interval. A gain is negative.

    Where the photos are all of seen or all of unseen pairs, it is the pair accuracy lost.
    """

    value: float
    low: float
    high: float

    @classmethod
    def between(cls, reference: BiasSweep, other: BiasSweep) -> "AucDrop":
        low, high = np.percentile(bootstrap_auc_drops(reference, other), [2.5, 97.5]).tolist()
        return cls(_merit(*reference.thresholds()) - _merit(*other.thresholds()), low, high)


def bootstrap_auc_drops(reference: BiasSweep, other: BiasSweep) -> Array:
    """The drop on each of many draws of the photos."""
    (is_seen, before), after = reference.thresholds(), other.thresholds()[1]
    draws = bootstrap_draws(is_seen)
    return np.array([_merit(is_seen[i], before[i]) - _merit(is_seen[i], after[i]) for i in draws])


def _merit(is_seen: Array, thresholds: Array) -> float:
    curve = Curve.of(is_seen, thresholds)
    return (
        float(np.where(is_seen, thresholds > 0, thresholds < 0).mean()) if curve.undefined_because() else curve.area()
    )
