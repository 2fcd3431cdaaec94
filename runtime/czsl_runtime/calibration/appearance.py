"""Summarises how a model's held-out photos look, pair by pair. F is the number of `appearance.FEATURES`."""

from dataclasses import dataclass

import numpy as np

from czsl_core.images.appearance import FEATURES
from czsl_core.metrics.intervals import widening
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.calibration.rejection import MIN_PHOTOS

_DIGITS = 4


@dataclass(frozen=True)
class PairAppearance:
    """The median features [F] of one pair's photos."""

    state: str
    object: str
    photos: int
    median: tuple[float, ...]


@dataclass(frozen=True)
class Appearance:
    """What drift is measured from. It holds only medians and standard deviations, so no photo can be restored.

    Attributes:
        within: [F], how much the photos of one pair differ.
        between: [F], how much the pairs' medians differ.
    """

    within: tuple[float, ...]
    between: tuple[float, ...]
    pairs: tuple[PairAppearance, ...]

    @classmethod
    def of(cls, features: Array, labels: Array, vocabulary: Vocabulary) -> "Appearance | None":
        """Summarise the photos' `features` [N, F] by their `labels` [N, 2]. Too few measured photos give None."""
        if features.ndim != 2:
            return None
        is_measured = np.isfinite(features).all(axis=1)
        features, labels = features[is_measured].astype(np.float64), labels[is_measured]
        if len(labels) < MIN_PHOTOS:
            return None
        pairs, pair_of_row, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
        pair_of_row = pair_of_row.ravel()
        medians = np.array([np.median(features[pair_of_row == index], axis=0) for index in range(len(pairs))])
        # With hardly more photos than pairs, only the spread of all of them can be told.
        degrees = len(labels) - len(pairs)
        within = features.std(axis=0)
        if degrees >= MIN_PHOTOS:
            within = np.sqrt(np.square(features - medians[pair_of_row]).sum(axis=0) / degrees)
        rows = zip(map(vocabulary.name, pairs), counts.tolist(), map(_rounded, medians), strict=True)
        looks = tuple(PairAppearance(*names, count, median) for names, count, median in rows)
        return cls(_rounded(within), _rounded(medians.std(axis=0) * widening(len(pairs))), looks)

    @property
    def photos(self) -> int:
        """How many photos it summarises."""
        return sum(pair.photos for pair in self.pairs)

    @property
    def is_whole(self) -> bool:
        """Whether it has pairs, and a value of each feature for all of them."""
        rows = (self.within, self.between, *(pair.median for pair in self.pairs))
        return min((pair.photos for pair in self.pairs), default=0) > 0 and {*map(len, rows)} == {len(FEATURES)}

    def expected(self) -> tuple[Array, Array]:
        """Estimate each pair's true median [P + 1, F], and the variance of that. The last row is for any other pair.

        A pair with few photos is drawn towards the others, as in a random-effects model.
        """
        medians = np.array([pair.median for pair in self.pairs])
        centre = np.median(medians, axis=0)
        counts = np.array([*(pair.photos for pair in self.pairs), 0])[:, None]
        within, between = np.square(self.within), np.square(self.between)
        trust = counts * between / (counts * between + within + 1e-12)
        return centre + trust * (np.vstack([medians, centre]) - centre), (1 - trust) * between


def _rounded(values: Array) -> tuple[float, ...]:
    return tuple(values.round(_DIGITS).tolist())
