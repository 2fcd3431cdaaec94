"""A model's answers to labelled photos as it would give them in the field, counted up in several ways."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from czsl_core.data.dataset import Split
from czsl_core.metrics import BiasSweep
from czsl_core.types import Array
from czsl_runtime.backends.base import Outputs
from czsl_runtime.scoring.confidence import CalibrationErrors
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.session import DEFAULT_BATCH, Session


@dataclass(frozen=True)
class NameScore:
    """A state or an object. `photos` show it, the top pair has it for `named` photos, and `right` are both."""

    name: str
    photos: int
    named: int
    right: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Abstention:
    """At `min_confidence`, the share of photos that are `unsure`, the `accuracy` on the others, and the share of
    irrelevant photos that are unsure.
    """

    min_confidence: float
    unsure: float
    accuracy: float | None
    irrelevant_unsure: float | None


@dataclass(frozen=True, eq=False)
class Predictions:
    """The `outputs` of the backend's own scorer, with their queries, for `photos`."""

    scorer: Scorer
    backend: str
    photos: Split
    outputs: Outputs

    @classmethod
    def of(cls, model: Session, photos: Split, batch_size: int = DEFAULT_BATCH) -> "Predictions":
        return cls(model.scorer, model.backend.name, photos, model.infer_all(photos.paths, batch_size))

    @cached_property
    def top(self) -> Array:
        """[N, 2]."""
        return self.scorer.pairs[self.outputs.columns[:, 0]]

    @cached_property
    def right(self) -> Array:
        return np.all(self.top == self.photos.labels, axis=1)

    @cached_property
    def confidences(self) -> Array | None:
        """[N, K]."""
        return self.scorer.confidence.of(self.outputs.scores) if self.scorer.confidence else None

    @cached_property
    def sweep(self) -> BiasSweep:
        return self.scorer.sweep(self.outputs.require_queries(), self.photos.labels, max_k=3)

    def names(self, kind: int) -> tuple[str, ...]:
        """`kind` is 0 for states and 1 for objects, as in a pair."""
        return (self.scorer.vocabulary.states, self.scorer.vocabulary.objects)[kind]

    def per_name(self, kind: int) -> list[NameScore]:
        names, truth, named = self.names(kind), self.photos.labels[:, kind], self.top[:, kind]
        counts = (np.bincount(x, minlength=len(names)).tolist() for x in (truth, named, truth[truth == named]))
        return [
            NameScore(name, photos, said, right, right / said if said else None, right / photos if photos else None)
            for name, photos, said, right in zip(names, *counts, strict=True)
        ]

    def calibration_errors(self) -> CalibrationErrors | None:
        if self.confidences is None:
            return None
        return CalibrationErrors.of(self.confidences, self.scorer.pairs[self.outputs.columns], self.photos.labels)

    def abstention(self, min_confidences: Sequence[float], irrelevant_scores: Array | None) -> list[Abstention]:
        if self.confidences is None or self.scorer.confidence is None:
            return []
        others = None if irrelevant_scores is None else self.scorer.confidence.of(irrelevant_scores)[:, 0]
        rows = []
        for least in min_confidences:
            unsure = self.confidences[:, 0] < least
            accuracy = None if unsure.all() else float(self.right[~unsure].mean())
            caught = None if others is None else float((others < least).mean())
            rows.append(Abstention(least, float(unsure.mean()), accuracy, caught))
        return rows
