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
    """Group predictions by confidence, for a reliability diagram.

    Args:
        confidences: [N], from 0 to 1.
        right: [N], whether each prediction is correct.

    Returns:
        The bins that are not empty, from the lowest confidence up.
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
    """Compute the expected calibration error (ECE).

    Args:
        confidences: [N], from 0 to 1.
        right: [N], whether each prediction is correct.

    Returns:
        The gap between confidence and accuracy, averaged over the bins and weighted by their sizes.
    """
    bins = reliability(confidences, right)
    total_gap = sum(group.photos * abs(group.confidence - group.accuracy) for group in bins)
    return total_gap / len(right)
