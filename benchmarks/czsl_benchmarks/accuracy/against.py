"""Compares a model with the one that it is to replace, photo by photo."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from czsl_benchmarks.accuracy.outcomes import Outcomes
from czsl_benchmarks.accuracy.per_class import OBJECT, SIDES, STATE, Predictions
from czsl_core.data.dataset import Dataset
from czsl_core.errors import CzslError
from czsl_core.metrics.intervals import sign_test, wilson_interval
from czsl_core.types import Array, NamedPair
from czsl_core.vocabulary import label_key, pair_key
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.session import Session
from czsl_train.run import Run

# Two models that are equally good still differ on some photos. One fails the other this often by its accuracy,
_SIGNIFICANCE = 0.05
# and at most this often by the recall of any of its states and objects, unless those are what is decided on.
_CLASS_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class WorsePhoto:
    """A photo that the old model gets right, and what the new one predicts, or None if it lacks the `label`."""

    image: Path
    label: NamedPair
    predicted: NamedPair | None


@dataclass(frozen=True)
class ClassComparison:
    """The recall of one state or object in both models.

    Attributes:
        kind: "state" or "object".
        name: Its name.
        photos: How many of the compared photos show it.
        recall: The share of them that are taken for it, in the new model.
        old_recall: The same in the old model.
        possible_loss: The largest loss of recall that these photos cannot rule out.
        required: The recall that either model was exported for, if any.
        is_worse: Whether it fell by more than chance explains, or is under `required`.
    """

    kind: str
    name: str
    photos: int
    recall: float
    old_recall: float
    possible_loss: float
    required: float | None
    is_worse: bool


@dataclass(frozen=True)
class Comparison:
    """Two models as deployed, on the photos whose label the old one can predict.

    Attributes:
        photos: How many those are.
        accuracy: The accuracy of the new model's decisions on them.
        old_accuracy: The old model's.
        better: How many only the new model gets right.
        worse: Those that only the old one gets right.
        p_value: The probability of so many more getting worse than better, if the two were equally good.
        is_worse: Whether that is under 5%, or one of `classes` is worse.
        lacking_pairs: The labels that the old model cannot predict.
        lacking_photos: How many photos have one of those, and were not compared.
        possible_loss: The largest loss of accuracy that these photos cannot rule out.
        classes: The comparison of each state and each object, or of only the kind that is decided on.
        outcomes: What becomes of these photos with the new model.
        old_outcomes: The same with the old one.
    """

    photos: int
    accuracy: float
    old_accuracy: float
    better: int
    worse: list[WorsePhoto]
    p_value: float
    is_worse: bool
    lacking_pairs: list[NamedPair]
    lacking_photos: int
    possible_loss: float
    classes: list[ClassComparison]
    outcomes: Outcomes
    old_outcomes: Outcomes


class _Answer(NamedTuple):
    """A photo's label and a model's pair for it, which is None if the model lacks that label."""

    label: NamedPair
    predicted: NamedPair | None

    def is_right(self, side: int | slice) -> bool:
        return self.predicted is not None and pair_key(self.predicted)[side] == pair_key(self.label)[side]


class _Change(NamedTuple):
    """How the share of right answers differs between two models on the same photos."""

    share: float
    old_share: float
    gains: int
    p_value: float
    possible_loss: float

    @classmethod
    def of(cls, answers: Sequence[tuple[_Answer, _Answer]], side: int | slice) -> "_Change":
        is_right, was_right = np.array([[answer.is_right(side) for answer in both] for both in answers]).T
        gains, losses = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
        _, most_lost = wilson_interval(losses / len(answers), len(answers))
        least_gained, _ = wilson_interval(gains / len(answers), len(answers))
        possible_loss = max(most_lost - least_gained, 0.0)
        return cls(float(is_right.mean()), float(was_right.mean()), gains, sign_test(losses, gains), possible_loss)


def predict_with_old(
    old: Run | Bundle, session: Session, new: Predictions, dataset: Dataset, split: str, batch_size: int
) -> Predictions:
    """Run an old model on those photos of a split that it can be judged on, and that the new one predicted or lacks."""
    photos = dataset.split(split)

    def labels_for(scorer: Scorer) -> tuple[Array, Array]:
        labels = scorer.vocabulary.translated(photos.labels, dataset.vocabulary)
        return labels, scorer.vocabulary.locate(labels, scorer.pairs) >= 0

    labels, old_has_label = labels_for(session.scorer)
    _, new_has_label = labels_for(new.scorer)
    predicted = set(new.photos.paths)
    is_judged = np.array([path in predicted for path in photos.paths]) | ~new_has_label
    if split != "train" or old.has_folds:
        is_judged &= ~old.is_memorised(photos)
    rows = np.flatnonzero(is_judged & old_has_label)
    if not len(rows):
        raise CzslError(f"{old.folder} can predict none of these photos' labels, so there is nothing to compare.")
    photos = replace(photos, labels=labels).take(rows)
    return Predictions.collect(old, session.deciding(new.decide), photos, batch_size)


def compare(
    new: Predictions, old: Predictions, required_recalls: Mapping[str, float], min_confidence: float = 0.0
) -> Comparison:
    """Compare on the old model's photos. One whose label the new model lacks counts as its mistake."""
    new_answers = _answers(new)
    by_photo = {path: (new_answers.get(path, _Answer(was.label, None)), was) for path, was in _answers(old).items()}
    answers = list(by_photo.values())
    side = SIDES[new.decide]
    change = _Change.of(answers, side)
    worse = [WorsePhoto(path, *now) for path, (now, was) in by_photo.items() if was.is_right(side) > now.is_right(side)]
    recalls = {label_key(state): share for state, share in required_recalls.items()}
    classes = _compare_classes(answers, range(2)[side], recalls)

    old_pairs = {pair_key(old.scorer.vocabulary.name(pair)) for pair in old.scorer.pairs}
    lacking = [answer.label for answer in new_answers.values() if pair_key(answer.label) not in old_pairs]
    return Comparison(
        photos=len(answers),
        accuracy=change.share,
        old_accuracy=change.old_share,
        better=change.gains,
        worse=worse,
        p_value=change.p_value,
        is_worse=change.p_value < _SIGNIFICANCE or any(each.is_worse for each in classes),
        lacking_pairs=sorted(set(lacking)),
        lacking_photos=len(lacking),
        possible_loss=change.possible_loss,
        classes=classes,
        outcomes=Outcomes.of(new, min_confidence, by_photo),
        old_outcomes=Outcomes.of(old, min_confidence),
    )


def _answers(predictions: Predictions) -> dict[Path, _Answer]:
    name = predictions.scorer.vocabulary.name
    rows = zip(predictions.photos.paths, predictions.photos.labels, predictions.decided_pairs, strict=True)
    return {path: _Answer(name(label), name(top)) for path, label, top in rows}


def _compare_classes(
    answers: Sequence[tuple[_Answer, _Answer]], sides: Sequence[int], recalls: Mapping[str, float]
) -> list[ClassComparison]:
    """Compare the recalls on the `sides` that are decided on, and any that are required."""
    by_class = defaultdict(list)
    for now, was in answers:
        for side in (STATE, OBJECT):
            if side in sides or (side == STATE and label_key(was.label[side]) in recalls):
                by_class[side, was.label[side]].append((now, was))
    significance = (_SIGNIFICANCE if len(sides) == 1 else _CLASS_SIGNIFICANCE) / len(by_class)
    classes = []
    for (side, name), own in sorted(by_class.items()):
        change = _Change.of(own, side)
        required = recalls.get(label_key(name)) if side == STATE else None
        is_worse = change.p_value < significance or change.share < (required or 0)
        kind = "state" if side == STATE else "object"
        figures = (len(own), change.share, change.old_share, change.possible_loss)
        classes.append(ClassComparison(kind, name, *figures, required, is_worse))
    return classes
