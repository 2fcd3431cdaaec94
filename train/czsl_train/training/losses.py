"""What training minimises: a method's own losses, or the distance from a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from czsl_core.data.dataset import Split
from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels
from czsl_train.methods.layers import logits
from czsl_train.model import Model

_SOFTENING = 2.0
# Under a half, so that a photo keeps its own label.
_MOST_BLEND, _BLENDED_SHARE = 0.4, 0.75
# A larger open world is sampled. Matching the queries themselves takes care of the other pairs.
_MOST_UNSEEN_PAIRS = 2048
UNLABELLED = -1


class Objective(Protocol):
    paths: Sequence[Path]

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        """For the standardised `features` of the photos `rows`."""


class Supervised:
    def __init__(self, model: Model, train: Split) -> None:
        self.paths: Sequence[Path] = train.paths
        self._method, self._labels = model.method, _indices(model, train.labels)

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        return self._method.losses(features, Labels(*self._labels[rows].T))


@dataclass(frozen=True, eq=False)
class TeacherTargets:
    """Photos, a teacher's `queries` [N, Q, D] for them, and `labels` [N, 2], which may be UNLABELLED."""

    paths: Sequence[Path]
    queries: Array
    labels: Array


class DistillationLoss:
    """Works on the frozen form alone, so it suits every method and never runs the text tower."""

    def __init__(self, student: Model, lesson: TeacherTargets) -> None:
        self.paths, self._method = lesson.paths, student.method
        self._queries = torch.from_numpy(lesson.queries).to(student.device)
        self._labels = _indices(student, lesson.labels)
        seen, every = student.task.seen_pairs, student.vocabulary.all_pairs()
        unseen = np.random.default_rng(0).permutation(every[student.vocabulary.locate(every, seen) < 0])
        self._seen_count, pairs = len(seen), np.concatenate([seen, union(unseen[:_MOST_UNSEEN_PAIRS])])
        matrices = student.eval().build_scorer(pairs).matrices
        self._matrices = {name: torch.from_numpy(matrix).to(student.device) for name, matrix in matrices.items()}

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        *blended, theirs = _blend([*features, self._queries[rows]])
        ours = self._method.queries(Features(*blended)).float()
        state, obj, pair = self._labels[rows].T
        our_pairs, our_primitives = self._logits(ours)
        their_pairs, their_primitives = self._logits(theirs)
        labelled = [(found[:, : self._seen_count], pair) for found in our_pairs if self._seen_count]
        labelled += zip(our_primitives, (state, obj), strict=False)
        errors = [functional.cross_entropy(*both, ignore_index=UNLABELLED, reduction="sum") for both in labelled]
        divergences = map(_divergence, [*our_pairs, *our_primitives], [*their_pairs, *their_primitives])
        return {
            "labels": sum(errors, ours.new_zeros(())) / len(rows),
            "scores": torch.stack(list(divergences)).sum(),
            "queries": ((ours - theirs).square().sum(dim=2) / theirs.square().sum(dim=2)).sum(dim=1).mean(),
        }

    def _logits(self, queries: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """[B, C] for each pair query, and then [B, S] and [B, O] if the method has them."""
        fusion = self._method.fusion
        pairs = [logits(queries[:, index], self._matrices["pairs"]) for index in range(fusion.pair_queries)]
        primitives = []
        for index, name in ((-2, "states"), (-1, "objects")) if fusion.primitives else ():
            matrix = self._matrices[name]
            primitives.append(logits(queries[:, index], matrix.flatten(0, 1)).unflatten(1, matrix.shape[:2]))
        return pairs, [grouped.logsumexp(dim=2) for grouped in primitives]


def _blend(batches: list[Tensor]) -> list[Tensor]:
    """Move most photos part of the way to another, as mixup does, so that the teacher is asked between them too."""
    count, device = len(batches[0]), batches[0].device
    partners = torch.randperm(count, device=device)
    shares = _MOST_BLEND * torch.rand(count, device=device) * (torch.rand(count, device=device) < _BLENDED_SHARE)
    return [x.lerp(x[partners], shares.to(x.dtype).view(-1, *[1] * (x.ndim - 1))) for x in batches]


def _divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """Hinton et al. (2015)."""
    softened = (ours / _SOFTENING).log_softmax(dim=1), (theirs / _SOFTENING).softmax(dim=1)
    return _SOFTENING**2 * functional.kl_div(*softened, reduction="batchmean")


def _indices(model: Model, labels: Array) -> Tensor:
    """[N, 3]: the state, the object and the row among the seen pairs. A photo of any other pair is unlabelled."""
    rows = np.where(labels[:, 0] == UNLABELLED, -1, model.vocabulary.locate(labels, model.task.seen_pairs))
    indices = np.where(rows[:, None] < 0, UNLABELLED, np.column_stack([labels, rows]))
    return torch.from_numpy(indices).long().to(model.device)
