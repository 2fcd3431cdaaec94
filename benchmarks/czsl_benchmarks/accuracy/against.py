"""Compares a model with the one that it is to replace, photo by photo."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from czsl_benchmarks.accuracy.per_class import Predictions
from czsl_core.errors import CzslError
from czsl_core.metrics.intervals import sign_test
from czsl_core.types import NamedPair
from czsl_core.vocabulary import union
from czsl_export.inference.load_model import load
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_train.run import Run

# Two models that are equally good still differ on some photos. One fails the other this often.
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class WorsePhoto:
    """A photo that the old model gets right, and what the new one predicts in place of its `label`."""

    image: Path
    label: NamedPair
    predicted: NamedPair


@dataclass(frozen=True)
class Comparison:
    """Two models as deployed, on the photos whose label both can predict.

    Attributes:
        photos: How many those are.
        accuracy: The new model's accuracy on them.
        old_accuracy: The old model's.
        better: How many only the new model gets right.
        worse: Those that only the old one gets right.
        p_value: The probability of so many more getting worse than better, if the two were equally good.
        is_worse: Whether that is under 5%.
        lacking_pairs: The labels that the old model cannot predict.
        lacking_photos: How many photos have one of those, and were not compared.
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


def compare_with(
    new: Predictions, old: Run | Bundle, split: str, backend: str, batch_size: int, engine: EngineOptions | None
) -> Comparison:
    """Run an old model, which may lack some of the labels, on the photos that a new one has predicted.

    `backend` applies only if `old` is a bundle.
    """
    vocabulary = new.scorer.vocabulary
    with closing(load(old, backend if isinstance(old, Bundle) else "auto", engine)) as session:
        old_labels = session.scorer.vocabulary.translated(new.photos.labels, vocabulary)
        is_lacking = session.scorer.vocabulary.locate(old_labels, session.scorer.pairs) < 0
        rows = np.flatnonzero(~is_lacking & ~old.is_memorised(new.photos))
        if not len(rows):
            raise CzslError(f"{old.folder} can predict none of these photos' labels, so there is nothing to compare.")
        photos = replace(new.photos, labels=old_labels).take(rows)
        if isinstance(old, Run):
            old.checked(photos, split)
        was_correct = Predictions.collect(old, session, photos, batch_size).correct

    is_correct = new.correct[rows]
    worse = [
        WorsePhoto(new.photos.paths[row], vocabulary.name(new.photos.labels[row]), vocabulary.name(new.top_pairs[row]))
        for row in rows[was_correct & ~is_correct]
    ]
    better = int((is_correct & ~was_correct).sum())
    p_value = sign_test(losses=len(worse), gains=better)
    return Comparison(
        photos=len(rows),
        accuracy=float(is_correct.mean()),
        old_accuracy=float(was_correct.mean()),
        better=better,
        worse=worse,
        p_value=p_value,
        is_worse=p_value < _SIGNIFICANCE,
        lacking_pairs=[vocabulary.name(pair) for pair in union(new.photos.labels[is_lacking])],
        lacking_photos=int(is_lacking.sum()),
    )
