"""Notices when recent images are unlike the photos that a model was measured on, and says in what.

Each image is compared with the photos of the pair that it is taken for, so a changed mix of pairs is no drift.
"""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from czsl_core.images.appearance import FEATURES, measure_samples, sample_pixels
from czsl_core.log import log
from czsl_core.metrics.intervals import widening, wilson_interval
from czsl_core.types import Array
from czsl_runtime.calibration.appearance import Appearance
from czsl_runtime.scoring.rejection import Rejection, directions, squared_distances
from czsl_runtime.scoring.scorer import Scorer

DRIFT_KINDS = ("colour", "exposure", "sharpness", "embeddings")
_WINDOW = 128
_CHECK_EVERY = 32
_STANDARD_ERRORS = 4
# A median's variance, in multiples of a mean's.
_MEDIAN_VARIANCE = math.pi / 2
# A reported change stays until it is this share of its limit, so that one near the limit does not come and go.
_RELEASE = 0.7
_MAX_DISTANT_SHARE = 0.5


class _Meaning(NamedTuple):
    """How a feature's shift is reported. One below `least` is not, however certain it is."""

    kind: str
    least: float
    lower: str
    higher: str


_MEANINGS = {
    "warmth": _Meaning("colour", 0.07, "bluer", "redder"),
    "tint": _Meaning("colour", 0.05, "more magenta", "greener"),
    "level": _Meaning("exposure", 0.2, "darker", "brighter"),
    "sharpness": _Meaning("sharpness", 0.2, "blurrier", "sharper or noisier"),
}
_FEATURE_MEANINGS = [_MEANINGS[name.split()[-1]] for name in FEATURES]
_LEAST_SHIFTS = np.array([meaning.least for meaning in _FEATURE_MEANINGS])


class DriftWatch:
    """Keeps a few numbers of each recent image, and logs a warning when they drift. It is thread-safe.

    Attributes:
        changes: A few words on each of `DRIFT_KINDS` that has drifted.
    """

    def __init__(self, appearance: Appearance, scorer: Scorer) -> None:
        self.changes: dict[str, str] = {}
        self._rejection = scorer.rejection or Rejection()
        self._within = np.array(appearance.within)
        self._photos = appearance.photos
        self._medians, self._variances = appearance.expected()
        self._scorer = scorer
        self._row_of_pair = {(pair.state, pair.object): row for row, pair in enumerate(appearance.pairs)}
        self._lock = threading.Lock()
        self._pending: list[tuple[Array, int, Array | None]] = []
        # For each recent image: its shifts [F], its top pair's column, and whether its embedding is distant.
        self._recent = np.empty((0, len(FEATURES) + 2))

    def add(self, pixels: Array, column: int, queries: Array | None) -> None:
        """Note a preprocessed image, with the column of its top pair and, if the rejection reads them, its queries."""
        with self._lock:
            self._pending.append((sample_pixels(pixels), column, queries))
            if len(self._pending) >= _CHECK_EVERY:  # measuring many at once is several times cheaper
                self._recent = np.vstack([self._recent, self._measure_pending()])[-_WINDOW:]
                self._report(self._find_changes())

    def _measure_pending(self) -> Array:
        samples, columns, queries = zip(*self._pending, strict=True)
        self._pending = []
        shifts = measure_samples(np.stack(samples)) - self._medians[self._rows(columns)]

        is_distant = np.zeros(len(columns), dtype=bool)
        if distance := self._rejection.distance:
            is_distant = squared_distances(directions(np.stack(queries)), distance.vectors) > -distance.gate.threshold
        measured = np.column_stack([shifts, columns, is_distant])
        background = self._rejection.background
        if background and background.photos:  # the user's own empty scene is expected
            return measured[np.stack(queries).mean(axis=1) @ background.vector > background.gate.threshold]
        return measured

    def _rows(self, columns: Sequence[int]) -> list[int]:
        """Find the pairs' rows in what `Appearance.expected` gives."""
        pairs = map(self._scorer.vocabulary.name, self._scorer.pairs[list(columns)].tolist())
        return [self._row_of_pair.get(pair, -1) for pair in pairs]

    def _find_changes(self) -> dict[str, str]:
        # One item that stays in view is one sample, so images that measure nearly the same count once.
        cells = (self._recent[:, :-2] / (self._within / 2).clip(1e-3)).round().astype(np.int32)
        distinct = self._recent[list({cell.tobytes(): row for row, cell in enumerate(cells)}.values())]
        if not len(distinct):
            return {}
        shifts = np.median(distinct[:, :-2], axis=0)
        columns, counts = np.unique(distinct[:, -2].astype(int), return_counts=True)
        spread = np.maximum(self._within, distinct[:, :-2].std(axis=0)) * widening(len(distinct))
        variances = _MEDIAN_VARIANCE * (np.square(spread) / len(distinct) + np.square(self._within) / self._photos)
        variances += np.square(counts / len(distinct)) @ self._variances[self._rows(columns.tolist())]
        excesses = np.abs(shifts) / np.maximum(_STANDARD_ERRORS * np.sqrt(variances), _LEAST_SHIFTS)

        changes = {}
        for feature in np.argsort(excesses).tolist():  # the clearest of each kind comes last
            kind, _, lower, higher = _FEATURE_MEANINGS[feature]
            if excesses[feature] > (_RELEASE if kind in self.changes else 1):
                shift = float(shifts[feature])
                changes[kind] = f"{abs(math.expm1(shift)):.0%} {higher if shift > 0 else lower}"
        share = float(distinct[:, -1].mean())
        least_share, _ = wilson_interval(share, len(distinct), _STANDARD_ERRORS)
        if least_share / _MAX_DISTANT_SHARE > (_RELEASE if "embeddings" in self.changes else 1):
            changes["embeddings"] = f"{share:.0%} are far from all of them"
        return {kind: changes[kind] for kind in DRIFT_KINDS if kind in changes}

    def _report(self, changes: dict[str, str]) -> None:
        if changes.keys() - self.changes.keys():
            log.warning(
                "Drift: recent images are unlike the photos that the model was measured on, in %s. "
                "Its accuracy and confidence may not hold. Check the light and the lens, or retrain on such images.",
                " and ".join(f"{kind} ({words})" for kind, words in changes.items()),
            )
        elif self.changes and not changes:
            log.info("Recent images are like the model's photos again")
        self.changes = changes
