"""The results that a Predictor returns, and how they are built from scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from czsl_core.errors import CzslError, ImageError
from czsl_core.types import Box, Decide, NamedPair
from czsl_runtime.backends.base import Outputs
from czsl_runtime.media.video import Frame
from czsl_runtime.scoring.confidence import likeliest, word_totals
from czsl_runtime.scoring.scorer import Scorer

_MIN_RELEVANCE = 0.5


@dataclass(frozen=True)
class Prediction:
    """One predicted pair.

    Attributes:
        state: The state's name.
        object: The object's name.
        score: What the pairs are ranked by. For an unseen pair, it includes the unseen bias.
        seen: Whether the pair had training photos.
        confidence: The probability that the pair is right, or None if the model had no validation photos.
    """

    state: str
    object: str
    score: float
    seen: bool
    confidence: float | None


@dataclass(frozen=True)
class Likeliest:
    """The most probable state or object on its own. Its confidence is the sum over the pairs that have it."""

    name: str
    confidence: float | None


class _RankedWords(NamedTuple):
    """The states, or the objects, of an image's top pairs. Their totals are computed only if they are asked for."""

    names: Sequence[str]
    indices: list[int]
    confidences: list[float] | None

    def likeliest(self) -> Likeliest:
        if self.confidences is None:
            return Likeliest(self.names[self.indices[0]], None)
        best, total = likeliest(self.confidences, self.indices)
        return Likeliest(self.names[best], total)

    def of_top_pair(self) -> Likeliest:
        top = self.indices[0]
        total = None if self.confidences is None else word_totals(self.confidences, self.indices)[top]
        return Likeliest(self.names[top], total)

    def probabilities(self) -> dict[str, float] | None:
        if self.confidences is None:
            return None
        totals = word_totals(self.confidences, self.indices)
        return {name: totals.get(index, 0.0) for index, name in enumerate(self.names)}


class Answer(list[Prediction]):
    """An image's predicted pairs, best first.

    Attributes:
        state: The most probable state, which need not be the top pair's.
        object: The most probable object, likewise.
        decide: Whether the "pair", the "state" or the "object" is acted on.
        unsure: Whether the image is rejected as irrelevant, or the confidence of `decision` is below `min_confidence`.
        model: The id of the bundle that answered.
        box: Left, top, right and bottom in pixels, if the answer is for a part of the image.
        track: The object's number, if objects are counted.
    """

    def __init__(
        self,
        predictions: Iterable[Prediction],
        state: Likeliest,
        obj: Likeliest,
        words: tuple[_RankedWords, _RankedWords],
        decide: Decide,
        model: str | None,
    ) -> None:
        super().__init__(predictions)
        self.state = state
        self.object = obj
        self.decide = decide
        self.unsure = False
        self.model = model
        self.box: Box | None = None
        self.track: int | None = None
        self._states, self._objects = words

    @property
    def decision(self) -> Likeliest:
        """What is acted on: the top pair as "state object", or `state`, or `object`."""
        if self.decide == "pair":
            return Likeliest(f"{self[0].state} {self[0].object}", self[0].confidence)
        return self.state if self.decide == "state" else self.object

    @property
    def pair(self) -> NamedPair:
        """The top pair's state and object, but for the one that is decided on, which is `decision`'s."""
        state = self.state.name if self.decide == "state" else self[0].state
        return state, self.object.name if self.decide == "object" else self[0].object

    @property
    def states(self) -> dict[str, float] | None:
        """Every state's probability, or None if the model has no confidence. What they lack of 1 is "none of these"."""
        return self._states.probabilities()

    @property
    def objects(self) -> dict[str, float] | None:
        """The same for every object."""
        return self._objects.probabilities()

    def to_dict(self) -> dict[str, Any]:
        """Convert the answer to plain data.

        Returns:
            What `predict --json` prints of it.
        """
        place = {"track": self.track, "box": self.box and list(self.box)}
        return {
            **{key: value for key, value in place.items() if value is not None},
            "predictions": [asdict(prediction) for prediction in self],
            "state": asdict(self.state),
            "object": asdict(self.object),
            "unsure": self.unsure,
            "states": self.states,
            "model": self.model,
        }


# A frame with the answer for each of its objects, or with the error that it gave.
FrameResult = tuple[Frame, list[Answer] | ImageError]


def check_min_confidence(scorer: Scorer, min_confidence: float) -> None:
    """Check that a model can apply a confidence threshold. 0 turns the threshold off."""
    if not 0 <= min_confidence <= 1:
        raise CzslError(f"The minimum confidence must be from 0 to 1, such as 0.5, not {min_confidence}.")
    if min_confidence and scorer.confidence is None:
        raise CzslError(
            "This model has no calibrated confidence, so it cannot apply a minimum confidence. "
            "Export it from a run with validation photos, or give some to relabel with --data."
        )


def build_answers(
    scorer: Scorer,
    outputs: Outputs,
    top_k: int,
    min_confidence: float,
    decide: Decide = "pair",
    model: str | None = None,
) -> Iterator[Answer]:
    """Attach names and confidences to a batch's best scores, and yield each image's answer with its `top_k` pairs.

    All K of an image's scores count towards its confidences, whatever `top_k` is.
    """
    state_names = scorer.vocabulary.states
    object_names = scorer.vocabulary.objects
    scores = outputs.scores
    columns = outputs.columns

    # Whole arrays become lists at once, since each call to numpy costs more than a loop over one image's pairs.
    all_pairs = scorer.pairs.take(columns, axis=0).transpose(0, 2, 1).tolist()
    all_seen = scorer.seen.take(columns).tolist()
    relevance = scorer.rejection.relevance(scores, outputs.queries) if scorer.rejection else np.ones(len(scores))
    all_confidences = (scorer.confidence.of(scores) * relevance[:, None]).tolist() if scorer.confidence else None
    is_rejected = (relevance < _MIN_RELEVANCE).tolist()
    marks_unsure = scorer.rejection is not None and scorer.rejection.marks_unsure
    # A required recall holds for the top pair's state, so that must be the one that is acted on.
    follows_top_pair = decide == "state" and scorer.state_offsets is not None

    for row, row_scores in enumerate(scores.tolist()):
        states, objects = all_pairs[row]
        confidences = None if all_confidences is None else all_confidences[row]
        ranked = zip(states, objects, row_scores[:top_k], all_seen[row], confidences or repeat(None), strict=False)
        predictions = [
            Prediction(state_names[state], object_names[obj], score, seen, confidence)
            for state, obj, score, seen, confidence in ranked
        ]
        top_states = _RankedWords(state_names, states, confidences)
        top_objects = _RankedWords(object_names, objects, confidences)
        state = top_states.of_top_pair() if follows_top_pair else top_states.likeliest()
        answer = Answer(predictions, state, top_objects.likeliest(), (top_states, top_objects), decide, model)
        answer.unsure = (marks_unsure and is_rejected[row]) or (answer.decision.confidence or 0) < min_confidence
        yield answer
