"""Scores a batch's queries against a model's text embeddings, as the losses and pruning need them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_train.methods.layers import logits
from czsl_train.model import Model

DISTILLATION_TEMPERATURE = 2.0
# A larger open world is sampled. The loss on the queries themselves takes care of the other pairs.
_MAX_UNSEEN_PAIRS = 2048


class Logits(NamedTuple):
    """[B, C] for each pair query, and [B, S] and [B, O] if the method scores states and objects."""

    pairs: list[Tensor]
    primitives: list[Tensor]


class TextSide:
    """Scores queries against a model's text embeddings: those of its seen pairs first, and then of some others.

    Embeddings that are `fixed` are computed once, so that no step runs the text encoder.
    """

    def __init__(self, model: Model, device: torch.device, fixed: bool) -> None:
        self._method = model.method
        pairs = np.concatenate([model.task.seen_pairs, _sample_unseen_pairs(model)])
        self._pairs = torch.from_numpy(pairs).long().to(device)
        self._fixed = None
        if fixed:
            matrices = model.eval().build_scorer(pairs).matrices
            self._fixed = {name: torch.from_numpy(matrix).to(device) for name, matrix in matrices.items()}

    @property
    def is_stuck_at_zero(self) -> bool:
        """Whether its embeddings are fixed and all zero, as an untrained probe's."""
        return self._fixed is not None and not any(matrix.any() for matrix in self._fixed.values())

    def logits(self, queries: Tensor) -> Logits:
        """Score queries [B, Q, D], of which the pair queries come first and the state's and the object's last."""
        fusion = self._method.fusion
        matrices = self._fixed or self._current_matrices()
        pairs = [logits(queries[:, index], matrices["pairs"]) for index in range(fusion.pair_queries)]
        if not fusion.primitives:
            return Logits(pairs, primitives=[])
        states = _primitive_logits(queries[:, -2], matrices["states"])
        objects = _primitive_logits(queries[:, -1], matrices["objects"])
        return Logits(pairs, primitives=[states, objects])

    def _current_matrices(self) -> dict[str, Tensor]:
        matrices = {}
        if self._method.fusion.pair_queries:
            matrices["pairs"] = self._method.pair_vectors(self._pairs)
        if self._method.fusion.primitives:
            matrices["states"], matrices["objects"] = self._method.primitive_vectors()
        return matrices


def _sample_unseen_pairs(model: Model) -> Array:
    """Pick at most `_MAX_UNSEEN_PAIRS` pairs [U, 2] that have no training photo, the same ones every time."""
    all_pairs = model.vocabulary.all_pairs()
    is_unseen = model.vocabulary.locate(all_pairs, model.task.seen_pairs) < 0
    shuffled = np.random.default_rng(0).permutation(all_pairs[is_unseen])
    return union(shuffled[:_MAX_UNSEEN_PAIRS])


def _primitive_logits(queries: Tensor, embeddings: Tensor) -> Tensor:
    """Score queries [B, D] against the embeddings [N, groups, D] of states or objects, and pool groups to [B, N]."""
    flat_logits = logits(queries, embeddings.flatten(0, 1))
    return flat_logits.unflatten(1, embeddings.shape[:2]).logsumexp(dim=2)
