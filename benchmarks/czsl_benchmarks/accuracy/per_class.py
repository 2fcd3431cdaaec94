"""A model's predictions on labelled photos, with per-class scores and confidence statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from czsl_core.data.dataset import Split
from czsl_core.metrics import BiasSweep
from czsl_core.types import Array, Decide
from czsl_runtime.backends.base import Outputs
from czsl_runtime.calibration import HeldOut, StoredModel
from czsl_runtime.calibration.confidence import CalibrationErrors
from czsl_runtime.results import Answer, build_answers
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.session import DEFAULT_BATCH, Session

# The two columns of an array of pairs.
STATE = 0
OBJECT = 1
# The columns that each decision is about.
SIDES = {"pair": slice(None), "state": slice(STATE, OBJECT), "object": slice(OBJECT, None)}


@dataclass(frozen=True)
class ClassScore:
    """Precision and recall of one state or one object, by each photo's top-1 pair.

    Attributes:
        name: The state or the object.
        photos: Photos that are labelled with it.
        named: Photos for which it was predicted.
        right: Photos that are both (true positives).
        precision: `right / named`, or None if it was never predicted.
        recall: `right / photos`, or None if no photo shows it.
    """

    name: str
    photos: int
    named: int
    right: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Abstention:
    """The effect of one confidence threshold.

    Attributes:
        min_confidence: The threshold. A prediction below it is unsure.
        unsure: The fraction of labelled photos that are unsure.
        accuracy: The accuracy of the decisions on the other photos, or None if all are unsure.
        irrelevant_unsure: The fraction of irrelevant photos that are unsure, or None if none were given.
    """

    min_confidence: float
    unsure: float
    accuracy: float | None
    irrelevant_unsure: float | None


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a model predicts for N labelled photos as deployed: over its own pairs, at its unseen bias.

    Attributes:
        outputs: Each photo's top-k scores and columns, and its queries. Those that were trained on are out of fold.
        held_out: The same photos, with a row for each fold that held one out.
        decide: What is acted on.
    """

    scorer: Scorer
    backend: str
    photos: Split
    outputs: Outputs
    held_out: HeldOut
    decide: Decide = "pair"

    @classmethod
    def collect(
        cls,
        model: StoredModel,
        session: Session,
        photos: Split,
        batch_size: int = DEFAULT_BATCH,
        disturb: Callable[[Array], Array] | None = None,
    ) -> "Predictions":
        """Run `model`, which `session` has loaded, on photos in its vocabulary. None of them may be memorised."""
        outputs = session.infer_all(photos.paths, batch_size, disturb)
        held_out = model.held_out(photos, outputs.require_queries())
        if held_out.is_out_of_fold:
            rows = held_out.as_deployed(session.scorer)
            scores, columns = rows.rank(session.scorer, session.backend.top_k)
            in_order = np.argsort(rows.photos)
            outputs = Outputs(scores[in_order], columns[in_order], outputs.queries)
        return cls(session.scorer, session.backend.name, photos, outputs, held_out, session.decide)

    @cached_property
    def top_pairs(self) -> Array:
        """Each photo's top-1 pair [N, 2]."""
        return self.scorer.pairs[self.outputs.columns[:, 0]]

    @cached_property
    def correct(self) -> Array:
        """Whether each photo's top-1 pair is its label [N]."""
        return np.all(self.top_pairs == self.photos.labels, axis=1)

    @cached_property
    def decided_pairs(self) -> Array:
        """`top_pairs`, with the state or the object that is decided on as `predict` gives it."""
        return self.scorer.vocabulary.index(answer.pair for answer in self._answers)

    @cached_property
    def is_decided_rightly(self) -> Array:
        """Whether each photo's decision is right [N], unsure or not."""
        return np.all((self.decided_pairs == self.photos.labels)[:, SIDES[self.decide]], axis=1)

    def is_unsure(self, min_confidence: float, outputs: Outputs | None = None) -> list[bool]:
        """Tell which photos `predict` marks unsure at a threshold, or which of other photos' `outputs`."""
        answers = self._answers if outputs is None else build_answers(self.scorer, outputs, 1, 0, self.decide)
        return [answer.unsure or (answer.decision.confidence or 0) < min_confidence for answer in answers]

    @cached_property
    def _answers(self) -> list[Answer]:
        return list(build_answers(self.scorer, self.outputs, 1, 0, self.decide))

    @cached_property
    def confidences(self) -> Array | None:
        """The confidence in each top-k pair [N, K], or None if the model has no calibrated confidence."""
        if self.scorer.confidence is None:
            return None
        return self.scorer.confidences(self.outputs.scores, self.outputs.queries)

    @cached_property
    def sweep(self) -> BiasSweep:
        """The sweep of the unseen bias over the model's own pairs, for top-1 to top-3."""
        return self.held_out.sweep(self.scorer, max_k=3)

    def class_names(self, kind: int) -> tuple[str, ...]:
        """List the model's states or its objects in the order of their indices. `kind` is `STATE` or `OBJECT`."""
        vocabulary = self.scorer.vocabulary
        return vocabulary.states if kind == STATE else vocabulary.objects

    def per_class(self, kind: int) -> list[ClassScore]:
        """Compute the precision and recall of every `STATE` or every `OBJECT`, in the vocabulary's order."""
        names = self.class_names(kind)
        labels = self.photos.labels[:, kind]
        predicted = self.top_pairs[:, kind]

        def count(classes: Array) -> list[int]:
            return np.bincount(classes, minlength=len(names)).tolist()

        counts = zip(names, count(labels), count(predicted), count(labels[labels == predicted]), strict=True)
        scores = []
        for name, num_labelled, num_predicted, num_correct in counts:
            precision = num_correct / num_predicted if num_predicted else None
            recall = num_correct / num_labelled if num_labelled else None
            scores.append(ClassScore(name, num_labelled, num_predicted, num_correct, precision, recall))
        return scores

    def calibration_errors(self) -> CalibrationErrors | None:
        """Measure the expected calibration errors, or return None if the model has no calibrated confidence."""
        if self.confidences is None:
            return None
        top_k_pairs = self.scorer.pairs[self.outputs.columns]
        return CalibrationErrors.of(self.confidences, top_k_pairs, self.photos.labels)

    def abstention(self, min_confidences: Sequence[float], irrelevant: Outputs | None) -> list[Abstention]:
        """Measure how many photos each confidence threshold, from 0 to 1, rejects, and the accuracy on the rest.

        `irrelevant` holds the outputs for photos that show none of the pairs. A model with no calibrated confidence
        gives no rows.
        """
        if self.confidences is None:
            return []
        rows = []
        for threshold in min_confidences:
            unsure = np.array(self.is_unsure(threshold))
            accuracy = None if unsure.all() else float(self.is_decided_rightly[~unsure].mean())
            irrelevant_unsure = None if irrelevant is None else float(np.mean(self.is_unsure(threshold, irrelevant)))
            rows.append(Abstention(threshold, float(unsure.mean()), accuracy, irrelevant_unsure))
        return rows
