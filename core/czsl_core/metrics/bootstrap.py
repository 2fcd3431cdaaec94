"""Compares two models by a paired bootstrap.

Both models are measured on the same resampled images, which removes most of the sampling noise from the difference.
The unseen pairs are resampled too, since a model may lose more on some than on others.
"""

from dataclasses import dataclass

import numpy as np

from czsl_core.metrics.curve import Curve
from czsl_core.metrics.intervals import widening
from czsl_core.metrics.protocol import BiasSweep
from czsl_core.types import Array


@dataclass(frozen=True)
class AucDrop:
    """The exact AUC that a model loses against a reference, as a fraction. A gain is negative.

    Where the images are all of seen or all of unseen pairs, it is the pair accuracy that is lost.

    Attributes:
        value: The drop on all the images.
        low: The low end of its 95% confidence interval.
        high: The high end of that interval.
    """

    value: float
    low: float
    high: float

    @classmethod
    def between(cls, reference: BiasSweep, other: BiasSweep) -> "AucDrop":
        """Measure the drop from one model to another, whose sweeps have the same images in the same order."""
        drops = bootstrap_auc_drops(reference, other)
        low, high = np.percentile(drops, [2.5, 97.5]).tolist()
        value = _merit(*reference.thresholds()) - _merit(*other.thresholds())
        return cls(value, low, high)


def bootstrap_auc_drops(reference: BiasSweep, other: BiasSweep) -> Array:
    """Measure the drop that `AucDrop` defines on each bootstrap sample. The sweeps have the same images in order.

    The samples are spread out around their mean, as Student's t requires for few unseen pairs.
    """
    is_seen, reference_thresholds = reference.thresholds()
    _, other_thresholds = other.thresholds()
    drops = []
    for rows in reference.pair_draws():
        reference_merit = _merit(is_seen[rows], reference_thresholds[rows])
        other_merit = _merit(is_seen[rows], other_thresholds[rows])
        drops.append(reference_merit - other_merit)
    mean = np.mean(drops)
    return np.clip(mean + widening(reference.unseen_pair_count()) * (np.array(drops) - mean), -1, 1)


def _merit(is_seen: Array, thresholds: Array) -> float:
    """Compute the exact AUC or, where that is undefined, the pair accuracy with no bias."""
    curve = Curve.of(is_seen, thresholds)
    if not curve.undefined_because():
        return curve.area()
    is_correct = np.where(is_seen, thresholds > 0, thresholds < 0)
    return float(is_correct.mean())
