"""How well confidences match the share of answers that are right."""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array

_BINS = 10


@dataclass(frozen=True)
class Bin:
    """The photos whose confidence lies in one tenth of the range, with their mean confidence and their accuracy."""

    photos: int
    confidence: float
    accuracy: float


def reliability(confidences: Array, right: Array) -> list[Bin]:
    """The bins that hold any of the photos [N]."""
    places = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    members = (places == place for place in np.unique(places))
    return [Bin(int(rows.sum()), float(confidences[rows].mean()), float(right[rows].mean())) for rows in members]


def calibration_error(confidences: Array, right: Array) -> float:
    """The expected calibration error: the gap between confidence and accuracy, averaged over the photos' bins."""
    return sum(b.photos * abs(b.confidence - b.accuracy) for b in reliability(confidences, right)) / len(right)
