"""What training minimises: a method's own supervised losses, or a distillation loss against a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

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

UNLABELLED = -1

_DISTILLATION_TEMPERATURE = 2.0
# Against the queries' own loss, which alone keeps new words valid.
_SELF_SCORE_WEIGHT = 0.1
_MIXUP_PROBABILITY = 0.75
# Under a half, so that a photo keeps its own label.
_MAX_MIXUP_WEIGHT = 0.4
# A larger open world is sampled. The loss on the queries themselves takes care of the other pairs.
_MAX_UNSEEN_PAIRS = 2048


class Objective(Protocol):
    """The training photos, and the loss on a batch of them.

    Attributes:
        paths: The photos that an epoch goes through.
    """

    paths: Sequence[Path]

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        """Compute the losses of one batch.

        Args:
            features: The batch's standardised image features.
            rows: The index in `paths` of each of its photos.

        Returns:
            Scalar terms by name, already weighted. Training minimises their sum.
        """


class SupervisedLoss:
    """The `Objective` of ordinary training, which leaves the losses to the method. The model must be on its device."""

    def __init__(self, model: Model, train: Split) -> None:
        self.paths: Sequence[Path] = train.paths
        self._method = model.method
        self._labels = _label_indices(model, train.labels)

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        """Compute the method's own losses."""
        return self._method.losses(features, _batch_labels(self._labels, rows))


@dataclass(frozen=True, eq=False)
class TeacherTargets:
    """What a student is trained to reproduce.

    Attributes:
        paths: N photos.
        queries: [N, Q, D] the teacher's embeddings of them.
        labels: [N, 2] their state and object indices, or `UNLABELLED` twice.
    """

    paths: Sequence[Path]
    queries: Array
    labels: Array


class _Logits(NamedTuple):
    """[B, C] for each pair query, and [B, S] and [B, O] if the method scores states and objects."""

    pairs: list[Tensor]
    primitives: list[Tensor]


class DistillationLoss:
    """The `Objective` of distillation, for a student that is on its device and has its teacher's text embeddings.

    It needs only queries and text embeddings that are computed once, so it suits every method, and no step runs the
    text encoder.
    """

    def __init__(self, student: Model, targets: TeacherTargets) -> None:
        self.paths = targets.paths
        self._method = student.method
        self._teacher_queries = torch.from_numpy(targets.queries).to(student.device)
        self._labels = _label_indices(student, targets.labels)

        # The seen pairs come first, so that a photo's pair label is also its column in the logits.
        seen_pairs = student.task.seen_pairs
        self._seen_count = len(seen_pairs)
        pairs = np.concatenate([seen_pairs, _sample_unseen_pairs(student)])
        scorer = student.eval().build_scorer(pairs)
        self._matrices = {name: torch.from_numpy(matrix).to(student.device) for name, matrix in scorer.matrices.items()}

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        """Compute the cross-entropy on the labels, and the distances from the teacher's scores and queries."""
        pooled, tokens, teacher_queries = _mixup([features.pooled, features.tokens, self._teacher_queries[rows]])
        student_queries = self._method.queries(Features(pooled, tokens)).float()
        student_logits = self._logits(student_queries)
        teacher_logits = self._logits(teacher_queries)
        return {
            "labels": self._label_loss(student_logits, _batch_labels(self._labels, rows)),
            "scores": _score_loss(student_logits, teacher_logits),
            "queries": _query_loss(student_queries, teacher_queries),
        }

    def _logits(self, queries: Tensor) -> _Logits:
        """Score queries [B, Q, D], of which the pair queries come first and the state's and the object's last."""
        fusion = self._method.fusion
        pairs = [logits(queries[:, index], self._matrices["pairs"]) for index in range(fusion.pair_queries)]
        if not fusion.primitives:
            return _Logits(pairs, primitives=[])
        states = _primitive_logits(queries[:, -2], self._matrices["states"])
        objects = _primitive_logits(queries[:, -1], self._matrices["objects"])
        return _Logits(pairs, primitives=[states, objects])

    def _label_loss(self, student: _Logits, labels: Labels) -> Tensor:
        """Sum the cross-entropies over seen pairs, states and objects. An unlabelled photo counts as 0 in the mean."""
        tasks = []
        if self._seen_count:
            for pair_logits in student.pairs:
                tasks.append((pair_logits[:, : self._seen_count], labels.pair))
        if student.primitives:
            state_logits, object_logits = student.primitives
            tasks.append((state_logits, labels.state))
            tasks.append((object_logits, labels.object))

        total = torch.zeros((), device=labels.pair.device)
        for task_logits, target in tasks:
            total = total + functional.cross_entropy(task_logits, target, ignore_index=UNLABELLED, reduction="sum")
        return total / len(labels.pair)


class SelfDistillationLoss(DistillationLoss):
    """The `Objective` of an image encoder that learns the embeddings of its own larger self. It reads no labels."""

    def losses(self, features: Features, rows: list[int]) -> dict[str, Tensor]:
        """Compute the distances from the teacher's scores and queries."""
        teacher_queries = self._teacher_queries[rows]
        student_queries = self._method.queries(features).float()
        return {
            "scores": _SELF_SCORE_WEIGHT * _score_loss(self._logits(student_queries), self._logits(teacher_queries)),
            "queries": _query_loss(student_queries, teacher_queries),
        }


def _sample_unseen_pairs(model: Model) -> Array:
    """Pick at most `_MAX_UNSEEN_PAIRS` pairs [U, 2] that have no training photo, the same ones every time."""
    all_pairs = model.vocabulary.all_pairs()
    is_unseen = model.vocabulary.locate(all_pairs, model.task.seen_pairs) < 0
    shuffled = np.random.default_rng(0).permutation(all_pairs[is_unseen])
    return union(shuffled[:_MAX_UNSEEN_PAIRS])


def _mixup(tensors: list[Tensor]) -> list[Tensor]:
    """Move most photos part of the way to another of the batch, so that the student also learns between them.

    All tensors [B, ...] are mixed with the same partners and weights.
    """
    count = len(tensors[0])
    device = tensors[0].device
    partners = torch.randperm(count, device=device)
    weights = _MAX_MIXUP_WEIGHT * torch.rand(count, device=device)
    is_mixed = torch.rand(count, device=device) < _MIXUP_PROBABILITY
    weights = torch.where(is_mixed, weights, 0.0)

    mixed = []
    for tensor in tensors:
        broadcast_shape = [count] + [1] * (tensor.ndim - 1)
        mixed.append(tensor.lerp(tensor[partners], weights.to(tensor.dtype).view(broadcast_shape)))
    return mixed


def _primitive_logits(queries: Tensor, embeddings: Tensor) -> Tensor:
    """Score queries [B, D] against the embeddings [N, groups, D] of states or objects, and pool groups to [B, N]."""
    flat_logits = logits(queries, embeddings.flatten(0, 1))
    return flat_logits.unflatten(1, embeddings.shape[:2]).logsumexp(dim=2)


def _score_loss(student: _Logits, teacher: _Logits) -> Tensor:
    """Sum the KL divergences between softened predictions (Hinton et al., 2015)."""
    divergences = []
    both = zip(student.pairs + student.primitives, teacher.pairs + teacher.primitives, strict=True)
    for student_logits, teacher_logits in both:
        log_probabilities = (student_logits / _DISTILLATION_TEMPERATURE).log_softmax(dim=1)
        targets = (teacher_logits / _DISTILLATION_TEMPERATURE).softmax(dim=1)
        divergence = functional.kl_div(log_probabilities, targets, reduction="batchmean")
        divergences.append(_DISTILLATION_TEMPERATURE**2 * divergence)
    return torch.stack(divergences).sum()


def _query_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Take the relative squared error of queries [B, Q, D], summed over Q and averaged over B."""
    squared_errors = (student - teacher).square().sum(dim=2)
    squared_norms = teacher.square().sum(dim=2)
    return (squared_errors / squared_norms).sum(dim=1).mean()


def _label_indices(model: Model, labels: Array) -> Tensor:
    """Add to labels [N, 2] each pair's row among the seen pairs. A photo of any other pair becomes unlabelled."""
    pair_rows = model.vocabulary.locate(labels, model.task.seen_pairs)
    is_unlabelled = (labels[:, 0] == UNLABELLED) | (pair_rows < 0)
    indices = np.column_stack([labels, pair_rows])
    indices[is_unlabelled] = UNLABELLED
    return torch.from_numpy(indices).long().to(model.device)


def _batch_labels(indices: Tensor, rows: list[int]) -> Labels:
    """Take one batch from the result [N, 3] of `_label_indices`."""
    states, objects, pairs = indices[rows].T
    return Labels(states, objects, pairs)
