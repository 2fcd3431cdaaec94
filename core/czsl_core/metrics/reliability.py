"""Measures confidence calibration: how well a model's confidences match its accuracy."""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array

_BINS = 10


@dataclass(frozen=True)
class ConfidenceBin:
    """The predictions whose confidence lies in one tenth of the range from 0 to 1.

    Attributes:
        photos: How many there are.
        confidence: Their mean confidence.
        accuracy: The fraction of them that are correct.
    """

    photos: int
    confidence: float
    accuracy: float


def reliability(confidences: Array, right: Array) -> list[ConfidenceBin]:
    """Bin predictions for a reliability diagram, from the lowest confidence up and without the empty bins.

    `confidences` [N] are from 0 to 1, and `right` [N] says whether each prediction is correct.
    """
    bin_indices = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    bins = []
    for index in np.unique(bin_indices):
        in_bin = bin_indices == index
        bins.append(
            ConfidenceBin(
                photos=int(in_bin.sum()),
                confidence=float(confidences[in_bin].mean()),
                accuracy=float(right[in_bin].mean()),
            )
        )
    return bins


def calibration_error(confidences: Array, right: Array) -> float:
    """Compute the expected calibration error (ECE) of `confidences` [N], given which predictions are `right` [N]."""
    bins = reliability(confidences, right)
    total_gap = sum(group.photos * abs(group.confidence - group.accuracy) for group in bins)
    return total_gap / len(right)
