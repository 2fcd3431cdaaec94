"""What becomes of items at a station: each is decided rightly, decided wrongly, or sent for a manual check."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from czsl_benchmarks.accuracy.per_class import SIDES, Predictions
from czsl_core.types import Decide

if TYPE_CHECKING:
    from czsl_benchmarks.accuracy.against import Comparison

_MAX_DIRECTIONS = 6


@dataclass(frozen=True)
class Mistake:
    """The `share` of all photos that show `label`, and are taken for `predicted` without being unsure."""

    label: str
    predicted: str
    share: float


@dataclass(frozen=True)
class Outcomes:
    """The shares of `photos` that are `right`, `wrong` and `unsure`, which sum to 1.

    Attributes:
        decide: Whether the "pair", the "state" or the "object" is judged.
        min_confidence: The threshold of `unsure`. At 0, only a rejected photo is.
        mistakes: `wrong` by direction, the most frequent first.
    """

    decide: Decide
    min_confidence: float
    photos: int
    right: float
    wrong: float
    unsure: float
    mistakes: list[Mistake]

    @classmethod
    def of(cls, predictions: Predictions, min_confidence: float, among: Collection[Path] | None = None) -> "Outcomes":
        """Judge all photos, or those `among` some. One of those that has no prediction counts as wrong."""
        if predictions.scorer.confidence is None:
            min_confidence = 0.0
        side = SIDES[predictions.decide]
        name = predictions.scorer.vocabulary.name
        rows = zip(predictions.photos.paths, predictions.photos.labels, predictions.decided_pairs, strict=True)
        unsure = 0
        counts = Counter[tuple[str, str]]()
        for (path, label, decided), is_unsure in zip(rows, predictions.is_unsure(min_confidence), strict=True):
            if among is None or path in among:
                unsure += is_unsure
                counts[" ".join(name(label)[side]), " ".join(name(decided)[side])] += not is_unsure
        photos = len(predictions.photos.paths if among is None else among)
        right = sum(count for (label, decided), count in counts.items() if label == decided)
        mistakes = [Mistake(*names, n / photos) for names, n in counts.most_common() if n and names[0] != names[1]]
        shares = (right / photos, (photos - right - unsure) / photos, unsure / photos)
        return cls(predictions.decide, min_confidence, photos, *shares, mistakes)


def outcome_table(alone: Outcomes, against: "Comparison | None") -> tuple[list[str], list[list[str]]]:
    """Lay out the header and the rows of outcomes per 1,000 items: a model's own, or beside the last model's."""
    columns = [against.outcomes, against.old_outcomes] if against else [alone]
    threshold = f", unsure below {alone.min_confidence:g}" if alone.min_confidence else ""
    header = [f"Per 1,000 items, by {alone.decide}{threshold}", *("This model", "Last model")[: len(columns)]]
    totals = Counter[tuple[str, str]]()
    shares = [{(each.label, each.predicted): each.share for each in column.mistakes} for column in columns]
    for by_direction in shares:
        totals.update(by_direction)
    directions = [direction for direction, _ in totals.most_common(_MAX_DIRECTIONS)]

    rows = [("Right", [column.right for column in columns]), ("Wrong", [column.wrong for column in columns])]
    rows += [("  {} taken for {}".format(*key), [each.get(key, 0) for each in shares]) for key in directions]
    others = [
        column.wrong - sum(each.get(key, 0) for key in directions) for column, each in zip(columns, shares, strict=True)
    ]
    if max(others) > 1e-9:
        rows.append(("  in other ways", [abs(share) for share in others]))
    rows.append(("Sent for a manual check", [column.unsure for column in columns]))
    return header, [[title, *(f"{1000 * share:.0f}" for share in values)] for title, values in rows]
