"""What a Predictor says about an image."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_runtime.scoring.confidence import likeliest
from czsl_runtime.scoring.scorer import Scorer


@dataclass(frozen=True)
class Prediction:
    """`score` ranks pairs, and includes the bias where the pair was not `seen` in training.

    `confidence` is the chance that the pair is right. It is None where the model had no validation photos.
    """

    state: str
    object: str
    score: float
    seen: bool
    confidence: float | None


@dataclass(frozen=True)
class Likeliest:
    """A state or an object on its own. Its confidence sums over the pairs that have it."""

    name: str
    confidence: float | None


class Answer(list[Prediction]):
    """An image's pairs, best first. It is `unsure` where the best has less than the confidence asked for."""

    def __init__(self, predictions: Iterable[Prediction], state: Likeliest, obj: Likeliest, unsure: bool) -> None:
        super().__init__(predictions)
        self.state, self.object, self.unsure = state, obj, unsure


def check_min_confidence(scorer: Scorer, min_confidence: float) -> None:
    if not 0 <= min_confidence <= 1:
        raise CzslError(f"The least confidence is a share from 0 to 1, such as 0.5, not {min_confidence}.")
    if min_confidence and scorer.confidence is None:
        raise CzslError(
            "This model has no calibrated confidence, so it cannot say when it is unsure. "
            "Export it from a run with validation photos, or give some to relabel with --data."
        )


def name_answers(scorer: Scorer, scores: Array, columns: Array, top_k: int, min_confidence: float) -> Iterator[Answer]:
    """From each image's best `scores` and their `columns`, both [B, K]."""
    pairs, kinds = scorer.pairs[columns], (scorer.vocabulary.states, scorer.vocabulary.objects)
    if scorer.confidence is None:
        chances = [[None] * min(top_k, scores.shape[1])] * len(scores)
        alone = [[Likeliest(kinds[kind][i], None) for i in pairs[:, 0, kind]] for kind in (0, 1)]
    else:
        confidences = scorer.confidence.of(scores)
        chances, found = confidences[:, :top_k].tolist(), (likeliest(confidences, pairs[..., k]) for k in (0, 1))
        alone = [
            [Likeliest(names[i], total) for i, total in zip(best.tolist(), totals.tolist(), strict=True)]
            for names, (best, totals) in zip(kinds, found, strict=True)
        ]
    listed = (values[:, :top_k].tolist() for values in (pairs, scores, scorer.seen[columns]))
    for state, obj, *row in zip(*alone, *listed, chances, strict=True):
        predictions = [Prediction(kinds[0][s], kinds[1][o], *rest) for (s, o), *rest in zip(*row, strict=True)]
        yield Answer(predictions, state, obj, (predictions[0].confidence or 0) < min_confidence)
