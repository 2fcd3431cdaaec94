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
    """`queries` and `labels` are those of the photos that show one of `pairs`. A label's unknown name is -1."""

    def __init__(self, model: Model, vocabulary: Vocabulary, pairs: Array, queries: Array, labels: Array) -> None:
        self._model, self._vocabulary, self._pairs = model, vocabulary, pairs
        shown, known = vocabulary.locate(labels, pairs) >= 0, (labels >= 0).all(axis=1)
        self.queries, self.labels, self._others = queries[shown], labels[shown], queries[~shown]
        self._known = queries[known], labels[known]
        self.is_borrowed = False

    def calibrated(self, scorer: Scorer) -> tuple[Scorer, Calibration]:
        """A bias of 0 would favour the seen pairs, so one that these photos cannot set comes from all photos."""
        scorer, calibration = scorer.calibrated(self.queries, self.labels, self._others)
        if not calibration.uncalibrated or not len(self._others) or self._wide.uncalibrated:
            return scorer, calibration
        self.is_borrowed, bias = True, self._wide.validation.bias
        scorer = dataclasses.replace(scorer, bias=bias)
        if len(self.labels):
            scorer, errors = scorer.with_confidence(self.queries, self.labels, self._others)
            point = scorer.sweep(self.queries, self.labels).curve().at(bias)
            return scorer, Calibration(point, None, scorer.confidence, errors)
        # Only in log space are a pair's scores the same among other candidates.
        confidence = self._wide.confidence if scorer.fusion.space == "log" else None
        point = OperatingPoint(bias, None, None, None)
        return dataclasses.replace(scorer, confidence=confidence), Calibration(point, None, confidence)

    def warn(self, calibration: Calibration) -> None:
        if not len(self.labels):
            outcome = "is from other pairs" if calibration.confidence else "is left out"
            log.warning("No validation photo shows these pairs, so their confidence %s. Add some with --data.", outcome)
        elif len(self.labels) < _FEW_PHOTOS:
            log.warning("Only %d validation photos show these pairs, so the calibration is rough.", len(self.labels))
        if calibration.uncalibrated:
            log.warning("The bias stays at 0, because in validation %s.", calibration.uncalibrated)

    @cached_property
    def _wide(self) -> Calibration:
        """With every validation photo's pair among the candidates."""
        candidates = union(self._pairs, self._known[1])
        return build_extended_scorer(self._model, self._vocabulary, candidates).calibrated(*self._known)[1]
