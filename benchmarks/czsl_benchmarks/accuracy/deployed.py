"""A model's accuracy as deployed: overall, on seen and unseen pairs and on each, with intervals and caveats."""

from dataclasses import dataclass

import numpy as np

from czsl_benchmarks.accuracy.per_class import Predictions
from czsl_core.formatting import percent
from czsl_core.metrics import OperatingPoint
from czsl_core.metrics.intervals import Interval, interval_over_pairs, wilson_interval
from czsl_core.metrics.protocol import pair_draws
from czsl_core.types import Array

_FEW_UNSEEN_PAIRS = 10
_FEW_PHOTOS = 100
_POOR_ACCURACY = 0.5


@dataclass(frozen=True)
class Deployed(OperatingPoint):
    """Accuracy at the model's own operating point. `accuracy` is the share of all photos whose top pair is right."""

    accuracy: float


@dataclass(frozen=True)
class PairScore:
    """One pair's accuracy as deployed. Out of fold, a pair has one score as seen and one as unseen.

    Attributes:
        state: Its state.
        object: Its object.
        seen: Whether it was trained on.
        photos: The photos that are labelled with it.
        right: Those for which it was predicted.
        accuracy: `right / photos`.
    """

    state: str
    object: str
    seen: bool
    photos: int
    right: int
    accuracy: float


class DeployedAccuracy:
    """Computes the accuracies that come first in `evaluate` and `report`."""

    def __init__(self, predictions: Predictions) -> None:
        self._predictions = predictions
        scorer = predictions.scorer
        held_out = predictions.held_out
        sweep = predictions.sweep
        if held_out.is_out_of_fold and scorer.seen.all():  # only the folds had unseen pairs
            sweep = held_out.as_deployed(scorer).sweep(scorer)
        self._labels, self._is_seen, self._is_correct = sweep.outcomes(scorer.bias)
        self._unseen_pairs = len(np.unique(self._labels[~self._is_seen], axis=0))
        point = sweep.curve().at(scorer.bias)
        self.figures = Deployed(**vars(point), accuracy=float(predictions.correct.mean()))

    def intervals(self) -> dict[str, Interval]:
        """Estimate the 95% intervals of `accuracy`, `seen` and `unseen`, where they were measured."""
        intervals = {}
        if self.figures.seen is not None:
            intervals["seen"] = wilson_interval(self.figures.seen, int(self._is_seen.sum()))
        if self.figures.unseen is not None:
            is_unseen = ~self._is_seen
            samples = _resampled_means(self._labels[is_unseen], self._is_seen[is_unseen], self._is_correct[is_unseen])
            photos = int(is_unseen.sum())
            intervals["unseen"] = interval_over_pairs(self.figures.unseen, samples, photos, self._unseen_pairs)
        return {"accuracy": self._accuracy_interval(intervals), **intervals}

    def per_pair(self) -> list[PairScore]:
        """Score each pair that has photos, the unseen ones first and then the worst first."""
        vocabulary = self._predictions.scorer.vocabulary
        keys, key_of_row = np.unique(np.column_stack([self._labels, self._is_seen]), axis=0, return_inverse=True)
        photos = np.bincount(key_of_row.ravel()).tolist()
        right = np.bincount(key_of_row.ravel(), weights=self._is_correct).astype(int).tolist()
        scores = []
        for (state, obj, is_seen), count, right_count in zip(keys.tolist(), photos, right, strict=True):
            names = vocabulary.name((state, obj))
            scores.append(PairScore(*names, bool(is_seen), count, right_count, right_count / count))
        return sorted(scores, key=lambda score: (score.seen, score.accuracy, -score.photos))

    def caveats(self) -> list[str]:
        """Say in words what the figures cannot show, and whether they are poor."""
        figures = self.figures
        is_out_of_fold = self._predictions.held_out.is_out_of_fold
        sentences = []
        if is_out_of_fold:
            sentences.append("The model trained on these photos, so each is scored by a fold that held it out.")
        if len(self._predictions.correct) < _FEW_PHOTOS:
            sentences.append(f"{len(self._predictions.correct)} photos are too few for more than a rough figure.")

        if self._predictions.scorer.seen.all():
            sentences.append("Every pair that the model can predict was trained on, so none is unseen.")
        elif not self._unseen_pairs:
            sentences.append("No photo shows an unseen pair, so nothing here says how well those are recognised.")
        elif self._unseen_pairs < _FEW_UNSEEN_PAIRS:
            count = "1 unseen pair is" if self._unseen_pairs == 1 else f"{self._unseen_pairs} unseen pairs are"
            advice = "" if self._predictions.held_out.folds else " train --folds 5 measures every pair in turn."
            sentences.append(f"{count} too few to tell how others will fare.{advice}")

        if figures.accuracy < _POOR_ACCURACY:
            sentences.append(f"This model is poor: it is wrong for {percent(1 - figures.accuracy, 0)}% of the photos.")
        if figures.unseen is not None and figures.unseen < _POOR_ACCURACY:
            sentences.append("It is poor on unseen pairs, and gets most wrong. Photograph the pairs that matter.")
        return sentences

    def _accuracy_interval(self, intervals: dict[str, Interval]) -> Interval:
        """Add the margins of seen and unseen accuracy as independent errors, each weighted by its photos."""
        predictions = self._predictions
        is_seen = predictions.held_out.as_deployed(predictions.scorer).is_seen(predictions.scorer)
        shares = {"seen": is_seen.mean(), "unseen": 1 - is_seen.mean()}
        margins = [shares[name] * (np.array(ends) - getattr(self.figures, name)) for name, ends in intervals.items()]
        below, above = np.linalg.norm(margins, axis=0).tolist()
        return max(self.figures.accuracy - below, 0.0), min(self.figures.accuracy + above, 1.0)


def _resampled_means(labels: Array, is_seen: Array, values: Array) -> Array:
    return np.array([values[rows].mean() for rows in pair_draws(labels, is_seen)])
