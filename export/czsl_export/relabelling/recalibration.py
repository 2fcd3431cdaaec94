"""Calibrates a scorer on validation photos of which only some, or none, show one of its pairs."""

import dataclasses
from functools import cached_property

from czsl_core.log import log
from czsl_core.metrics import OperatingPoint
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, union
from czsl_runtime.scoring.scorer import Calibration, Scorer
from czsl_train.inference.extend_vocabulary import build_extended_scorer
from czsl_train.model import Model

_FEW_PHOTOS = 100


class Recalibration:
    """Calibrates the unseen bias and the confidence for a new label set.

    Args:
        model: The run's model, which can encode every word of `vocabulary`.
        vocabulary: The new vocabulary.
        pairs: The new pairs [C, 2].
        queries: The queries [N, Q, D] of all validation photos.
        labels: Their labels [N, 2], with -1 for a word that is not in `vocabulary`.

    Attributes:
        queries: The queries of only those photos that show one of `pairs`.
        labels: Their labels.
        is_borrowed: Whether those photos could not set the bias, so that it came from all photos.
    """

    def __init__(self, model: Model, vocabulary: Vocabulary, pairs: Array, queries: Array, labels: Array) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._pairs = pairs

        shows_candidate = vocabulary.locate(labels, pairs) >= 0
        self.queries = queries[shows_candidate]
        self.labels = labels[shows_candidate]
        self._other_queries = queries[~shows_candidate]

        has_known_words = (labels >= 0).all(axis=1)
        self._known_queries = queries[has_known_words]
        self._known_labels = labels[has_known_words]
        self.is_borrowed = False

    def calibrate(self, scorer: Scorer) -> tuple[Scorer, Calibration]:
        """Calibrate a scorer on the photos of its pairs or, where they cannot set the bias, on all photos.

        Args:
            scorer: A scorer over the new pairs.

        Returns:
            A copy with its bias and confidence, and the record of that calibration.
        """
        scorer, calibration = scorer.calibrated(self.queries, self.labels, self._other_queries)
        if not calibration.uncalibrated or not len(self._other_queries) or self._on_all_photos.uncalibrated:
            return scorer, calibration

        # Leaving the bias at 0 would favour the seen pairs.
        self.is_borrowed = True
        bias = self._on_all_photos.validation.bias
        scorer = dataclasses.replace(scorer, bias=bias)
        if len(self.labels):
            scorer, errors = scorer.with_confidence(self.queries, self.labels, self._other_queries)
            point = scorer.sweep(self.queries, self.labels).curve().at(bias)
            return scorer, Calibration(point, None, scorer.confidence, errors)
        # Only in log space are a pair's scores the same among other candidates.
        confidence = self._on_all_photos.confidence if scorer.fusion.space == "log" else None
        point = OperatingPoint(bias, None, None, None)
        return dataclasses.replace(scorer, confidence=confidence), Calibration(point, None, confidence)

    def warn(self, calibration: Calibration) -> None:
        """Log a warning if there were too few photos to calibrate well.

        Args:
            calibration: What `calibrate` last returned.
        """
        if not len(self.labels):
            outcome = "is from other pairs" if calibration.confidence else "is left out"
            log.warning("No validation photo shows these pairs, so their confidence %s. Add some with --data.", outcome)
        elif len(self.labels) < _FEW_PHOTOS:
            log.warning("Only %d validation photos show these pairs, so the calibration is rough.", len(self.labels))
        if calibration.uncalibrated:
            log.warning("The bias stays at 0, because in validation %s.", calibration.uncalibrated)

    @cached_property
    def _on_all_photos(self) -> Calibration:
        """Calibrate with every validation photo's pair among the candidates."""
        pairs = union(self._pairs, self._known_labels)
        scorer = build_extended_scorer(self._model, self._vocabulary, pairs)
        _, calibration = scorer.calibrated(self._known_queries, self._known_labels)
        return calibration
