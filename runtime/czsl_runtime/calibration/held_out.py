"""Scores labelled photos as a model would that never trained on them.

A run with folds has trained on every photo. So it stores how each photo's scores differed in the folds that held it
out. Adding that difference to any model made from the run, whether quantized, distilled or relabelled, gives that
model's out-of-fold scores.

Shapes: N photos, K folds, M times that a photo was held out, and S states and O objects.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from czsl_core.metrics import BiasSweep
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.scoring.scorer import Scorer

FOLDS = "folds.safetensors"
_NO_FOLD = -1


@dataclass(frozen=True, eq=False)
class Folds:
    """What cross-validation found out about a run's training photos.

    Attributes:
        vocabulary: The run's states and objects.
        photos: [N], the photos' short checksums.
        is_reserved: [N], marks those that the run's students do not learn from.
        is_held_out: [K, N], whether each fold held each photo out.
        is_seen: [K, S, O], the pairs that each fold trained on.
        score_changes: [M, S, O], a fold's scores minus the final model's, in the order of `is_held_out`'s true cells.
        distance_slack: [], how many times further from the training photos the held-out ones lay than those foretold.
    """

    vocabulary: Vocabulary
    photos: Array
    is_reserved: Array
    is_held_out: Array
    is_seen: Array
    score_changes: Array
    distance_slack: Array = field(default_factory=lambda: np.ones(()))

    @classmethod
    def read(cls, folder: Path, vocabulary: Vocabulary) -> "Folds":
        """Load the folds from the folder of a run or a bundle. `vocabulary` is the run's."""
        return cls(vocabulary, **load_file(folder / FOLDS))

    def arrays(self) -> dict[str, Array]:
        """Return what `read` loads, by name."""
        return {name: value for name, value in vars(self).items() if name != "vocabulary"}

    def for_student(self, learned: Array) -> "Folds":
        """Keep as held out only the reserved photos, and of those none whose checksum the student has `learned`."""
        is_kept = self.is_reserved & ~np.isin(self.photos, learned)
        _, photo_of_row = np.nonzero(self.is_held_out)
        return replace(
            self, is_held_out=self.is_held_out & is_kept, score_changes=self.score_changes[is_kept[photo_of_row]]
        )

    def locate(self, checksums: Array) -> Array:
        """Find the index [n] in `photos` of each of the short `checksums` [n], or -1 if the run did not train on it."""
        indices = {checksum: index for index, checksum in enumerate(self.photos.tolist())}
        return np.array([indices.get(checksum, -1) for checksum in checksums.tolist()], dtype=np.int64)


class Part(NamedTuple):
    """The rows of one fold, a scorer with that fold's seen pairs, and what to add to their scores [rows, C]."""

    rows: Array
    scorer: Scorer
    changes: Array | None


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Labelled photos to calibrate or evaluate on, with a row for each time that one was held out.

    Attributes:
        queries: [M, Q, D], each row's image embeddings.
        labels: [M, 2], its true pair.
        photos: [M], which photo it is.
        checksums: [M], that photo's short checksum, if there are folds.
        fold: [M], the fold that held it out, or -1 if the model never trained on it. It is sorted.
        change_rows: [M], its row in the folds' `score_changes`.
        folds: The run's folds, if it has any.
    """

    queries: Array
    labels: Array
    photos: Array
    checksums: Array
    fold: Array
    change_rows: Array
    folds: Folds | None

    @classmethod
    def of(cls, queries: Array, labels: Array, folds: Folds | None = None, checksums: Array | None = None) -> "HeldOut":
        """Give each photo its rows. One that the run trained on, and no fold held out, gets none.

        The photos have `queries` [N, Q, D], `labels` [N, 2] and short `checksums` [N], which `folds` needs.
        """
        if folds is None:
            unused = np.full(len(labels), _NO_FOLD)
            return cls(queries, labels, np.arange(len(labels)), unused, unused, unused, None)

        assert checksums is not None
        indices = folds.locate(checksums)
        is_trained = indices >= 0
        fold, trained_photos = np.nonzero(folds.is_held_out[:, indices] & is_trained)
        change_row_of_cell = folds.is_held_out.cumsum().reshape(folds.is_held_out.shape) - 1
        change_rows = change_row_of_cell[fold, indices[trained_photos]]

        other_photos = np.flatnonzero(~is_trained)
        unused = np.full(len(other_photos), _NO_FOLD)
        photos = np.concatenate([other_photos, trained_photos])
        fold = np.concatenate([unused, fold])
        change_rows = np.concatenate([unused, change_rows])
        return cls(queries[photos], labels[photos], photos, checksums[photos], fold, change_rows, folds)

    @property
    def photo_count(self) -> int:
        """How many different photos the rows are of."""
        return len(np.unique(self.photos))

    @property
    def is_out_of_fold(self) -> bool:
        """Whether any row's scores come from a fold."""
        return bool((self.fold != _NO_FOLD).any())

    def where(self, is_kept: Array) -> "HeldOut":
        """Keep the rows that the mask `is_kept` [M] marks."""
        return replace(self, **{name: array[is_kept] for name, array in vars(self).items() if name != "folds"})

    def translated(self, vocabulary: Vocabulary, source: Vocabulary) -> "HeldOut":
        """Convert the labels from `source`'s indices to `vocabulary`'s, with -1 for a word that it lacks."""
        return replace(self, labels=vocabulary.translated(self.labels, source))

    def parts(self, scorer: Scorer) -> Iterator[Part]:
        """Go through the rows one fold at a time, in order, for the scorer of a model that was made from the run."""
        for fold in np.unique(self.fold).tolist():
            rows = np.flatnonzero(self.fold == fold)
            if fold == _NO_FOLD:
                yield Part(rows, scorer, None)
                continue
            assert self.folds is not None
            # A word that was added after training has index -1. It is never seen, and changes as the mean word does.
            states, objects = self.folds.vocabulary.translated(scorer.pairs, scorer.vocabulary).T
            is_seen = np.pad(self.folds.is_seen[fold], (0, 1))
            changes = self.folds.score_changes[self.change_rows[rows]].astype(np.float32)
            changes = np.pad(changes, ((0, 0), (0, 1), (0, 1)), mode="mean")
            yield Part(rows, replace(scorer, seen=is_seen[states, objects]), changes[:, states, objects])

    def is_seen(self, scorer: Scorer) -> Array:
        """Tell for each row [M] whether its true pair was trained on, by its fold or else by `scorer`'s model."""
        is_seen = np.zeros(len(self.labels), dtype=bool)
        for part in self.parts(scorer):
            seen_pairs = scorer.pairs[part.scorer.seen]
            is_seen[part.rows] = scorer.vocabulary.locate(self.labels[part.rows], seen_pairs) >= 0
        return is_seen

    def sweep(self, scorer: Scorer, max_k: int = 1) -> BiasSweep:
        """Do what `Scorer.sweep` does, for all rows."""
        parts = self.parts(scorer)
        return BiasSweep.joined(
            [part.scorer.sweep(self.queries[part.rows], self.labels[part.rows], max_k, part.changes) for part in parts]
        )

    def rank(self, scorer: Scorer, top_k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        """Do what `Scorer.rank` does, for all rows, among the candidates that the mask `allowed` [C] marks."""
        mask = 0.0 if allowed is None else np.where(allowed, 0.0, -np.inf)
        ranked = [
            part.scorer.rank(self.queries[part.rows], top_k, part.scorer.offsets() + mask, part.changes)
            for part in self.parts(scorer)
        ]
        scores, columns = zip(*ranked, strict=True)
        return np.concatenate(scores), np.concatenate(columns)

    def as_deployed(self, scorer: Scorer) -> "HeldOut":
        """Keep one row of each photo: where it can, one whose pair is seen, as it is for the final model."""
        seen_first = np.argsort(~self.is_seen(scorer), kind="stable")
        _, first_of_photo = np.unique(self.photos[seen_first], return_index=True)
        is_kept = np.zeros(len(self.photos), dtype=bool)
        is_kept[seen_first[first_of_photo]] = True
        return self.where(is_kept)
