"""Calibrates a scorer on held-out photos of which only some, or none, show one of its pairs."""

from dataclasses import replace

from czsl_core.log import log
from czsl_core.options import Goal
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, union
from czsl_export.inference.extend_vocabulary import build_extended_scorer
from czsl_runtime.calibration import Calibration, HeldOut, calibrate, warn_of_weak_points
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.model import Model

_FEW_PHOTOS = 100


class Recalibration:
    """Sets the operating point for new `pairs` [C, 2].

    It takes all held-out photos, with -1 for a word that is not in `vocabulary`. `model` must encode all its words.

    Attributes:
        held_out: Only those photos that show one of `pairs`.
        is_borrowed: Whether those photos could not set the bias, so that it came from all photos.
    """

    def __init__(self, model: Model, vocabulary: Vocabulary, pairs: Array, held_out: HeldOut, goal: Goal) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._pairs = pairs
        self._goal = goal

        shows_candidate = vocabulary.locate(held_out.labels, pairs) >= 0
        self.held_out = held_out.where(shows_candidate)
        self._others = held_out.where(~shows_candidate)
        self._with_known_words = held_out.where(held_out.labels.min(axis=1) >= 0)
        self._on_all_photos: Calibration | None = None
        self.is_borrowed = False

    def calibrate(self, scorer: Scorer) -> tuple[Scorer, Calibration]:
        """Calibrate a copy of a scorer on the photos of its pairs or, where they cannot set the bias, on all photos."""
        goal = self._goal
        is_seen = self.held_out.is_seen(scorer)
        has_both_kinds = is_seen.any() and not is_seen.all()
        if has_both_kinds or not len(self._others.labels):
            return calibrate(scorer, self.held_out, goal, self._others)
        on_all_photos = self._calibrate_on_all_photos(scorer)
        if on_all_photos.uncalibrated:
            return calibrate(scorer, self.held_out, goal, self._others)

        # Leaving the bias at 0 would favour the seen pairs.
        self.is_borrowed = goal.bias is None
        with_bias = replace(goal, unseen_share=None, bias=on_all_photos.validation.bias)
        scorer, calibration = calibrate(scorer, self.held_out, with_bias, self._others)
        calibration = replace(calibration, uncalibrated=None, goal=goal)
        # Only in log space are a pair's scores the same among other candidates.
        if not len(self.held_out.labels) and scorer.fusion.space == "log":
            calibration = replace(calibration, confidence=on_all_photos.confidence, rejection=on_all_photos.rejection)
        return calibration.applied_to(scorer), calibration

    def warn(self, scorer: Scorer, calibration: Calibration) -> None:
        """Warn of too few photos and of any weak points, given what `calibrate` last returned."""
        count = self.held_out.photo_count
        if not count:
            outcome = "is from other pairs" if calibration.confidence else "is left out"
            log.warning("No validation photo shows these pairs, so their confidence %s. Add some with --data.", outcome)
        elif count < _FEW_PHOTOS:
            log.warning("Only %d validation photos show these pairs, so the calibration is rough.", count)
        warn_of_weak_points(scorer, calibration)

    def _calibrate_on_all_photos(self, scorer: Scorer) -> Calibration:
        """Calibrate, once, with every held-out photo's pair among the candidates."""
        if self._on_all_photos is None:
            pairs = union(self._pairs, self._with_known_words.labels)
            wider = replace(build_extended_scorer(self._model, self._vocabulary, pairs), rejection=scorer.rejection)
            _, self._on_all_photos = calibrate(wider, self._with_known_words, replace(self._goal, recall={}))
        return self._on_all_photos
