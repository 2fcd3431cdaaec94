"""Homogeneous Group Representation Learning (Rao et al., arXiv 2501.10695)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.log import log
from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels, Method, Setup, choose_best, zero_shot_defaults
from czsl_train.methods.hgrl.branch import Branch, group_loss, head_width
from czsl_train.methods.hgrl.word_swap import WordSwap
from czsl_train.methods.layers import Correction, into_text_space, logits, two_layers, unit
from czsl_train.methods.offsets import PairOffsets
from czsl_train.methods.prompts import PREFIX, PromptEncoder, learned, lookup

_STATE_PROMPT, _OBJECT_PROMPT = PREFIX + " {} thing", PREFIX + " {}"
_HEAD_WEIGHTS = (0.0, 0.25, 0.5, 1.0)


class Queries(NamedTuple):
    """Each [B, D], before normalisation. Without GAPE there is no `pair`."""

    pair: Tensor | None
    state: Tensor
    object: Tensor


class HGRL(Method):
    """In the paper, the heads' outputs are the queries. With `zero_shot_start` they correct the image's embedding.

    The text side then learns from the embedding alone, and the heads learn against that text. So the model stays whole
    at any `head_weight`, and validation can choose how much of the heads to take.
    """

    head_weight: Tensor
    tunes_queries = True

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        return super().defaults(aligned) | zero_shot_defaults(aligned)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config, phrases, task, width = setup.config, setup.phrases, setup.task, head_width(setup)
        self.encode = PromptEncoder(setup.text, setup.width, config.text_chunk)
        self.base = into_text_space(setup.pooled_width, setup.width, setup.aligned, config.dropout)
        self.state = Branch(setup, _STATE_PROMPT, phrases.states, config.state_groups, task.object_similarity)
        self.object = Branch(setup, _OBJECT_PROMPT, phrases.objects, config.object_groups, task.state_similarity)
        self.pair = two_layers(2 * width, width, config.dropout) if config.gape else None
        if setup.uses_offsets:
            self.pair_offsets = PairOffsets(setup)
        else:
            self.pair_context = learned(setup.text.embed(PREFIX))
        self.uses_heads = True
        if config.zero_shot_start:
            names = ("state", "object", "pair") if config.gape else ("state", "object")
            self.corrections = nn.ModuleDict({name: Correction(width, setup.width) for name in names})
            self.swap = WordSwap(setup) if config.swap_words else None
            self.register_buffer("head_weight", torch.tensor(1.0 if config.head_weight is None else config.head_weight))
        # In log space the normalisers drop out of the ranking, so base and pair add into one query.
        self.fusion = Fusion(config.fusion, 2 if config.fusion == "probability" and config.gape else 1, primitives=True)

    def announce(self) -> None:
        for kind, branch in (("objects", self.state), ("states", self.object)):
            if branch.mixes:
                share = 100 * branch.linked_share
                log.info("The word graph links %.1f%% of pairs of %s (zeta %.2f)", share, kind, branch.zeta)

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        state, state_groups = self.state(features, (labels.state, labels.object))
        obj, object_groups = self.object(features, (labels.object, labels.state))
        pairs, (states, objects) = self.pair_vectors(self.seen_pairs), self.primitive_vectors()
        embedding, weight = self.base(features.pooled), self.setup.config.loss_weight  # Eq. 19

        def primitive_losses(queries: Queries, states: Tensor, objects: Tensor, prefix: str = "") -> dict[str, Tensor]:
            state_loss = group_loss(self._scaled(queries.state), states, state_groups, labels.state)
            object_loss = group_loss(self._scaled(queries.object), objects, object_groups, labels.object)
            return {f"{prefix}state": weight * state_loss, f"{prefix}object": weight * object_loss}

        losses = {"base": self._pair_loss(embedding, pairs, labels)}  # Eq. 18
        heads = Queries(None, state, obj)
        if self.pair is not None:
            state = self.state.enhance(state, state_groups, labels.state)
            obj = self.object.enhance(obj, object_groups, labels.object)
            heads = heads._replace(pair=self.pair(torch.cat([state, obj], dim=1)))
        if self.setup.config.zero_shot_start:
            start = unit(embedding)
            losses |= primitive_losses(Queries(None, start, start), states, objects, "base_")
            if swap := self.swap:
                swapped = Queries(None, swap.with_other_objects(start, labels), swap.with_other_states(start, labels))
                losses |= primitive_losses(swapped, states, objects, "swapped_") | {"parts": swap.loss(start, labels)}
            heads = self._corrected(embedding, heads, 1.0)
            pairs, states, objects = pairs.detach(), states.detach(), objects.detach()
        losses |= primitive_losses(heads, states, objects)
        if heads.pair is not None:
            losses["pair"] = weight * self._pair_loss(heads.pair, pairs, labels)
        return losses

    def queries(self, features: Features) -> Tensor:
        embedding, starts_zero_shot = self.base(features.pooled), self.setup.config.zero_shot_start
        if not self.uses_heads:
            return self._scaled(embedding)[:, None].expand(-1, self.fusion.queries, -1)
        state, obj = self.state(features)[0], self.object(features)[0]
        pair = None if self.pair is None else self.pair(torch.cat([state, obj], dim=1))  # Eq. 16
        heads = Queries(pair, state, obj)
        if starts_zero_shot:
            # A student's heads have a weaker tower to make up for, whatever its teacher's were worth.
            heads = self._corrected(embedding, heads, 1.0 if self.setup.distilled else self.head_weight)
        queries = self._scaled(torch.stack([embedding, *(head for head in heads if head is not None)], dim=1))
        if queries.shape[1] == self.fusion.queries:
            return queries
        pair = queries[:, :1] + queries[:, 1:2]
        # As a correction, the pair head holds the embedding too, which is not to count twice.
        return torch.cat([pair / 2 if starts_zero_shot else pair, queries[:, 2:]], dim=1)

    def tune(self, merit: Callable[[], float]) -> None:
        config = self.setup.config
        if config.zero_shot_start and config.head_weight is None:
            choose_best(self.head_weight, _HEAD_WEIGHTS, merit)

    def settle(self) -> None:
        if self.setup.config.zero_shot_start and not self.setup.distilled:
            self.uses_heads = bool(self.head_weight)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Eq. 8 and 16."""
        if self.setup.uses_offsets:
            return self.pair_offsets(pairs)
        words = lookup(self.state.words, pairs[:, 0]), lookup(self.object.words, pairs[:, 1])
        return self.encode(self.pair_context, *words)

    def primitive_vectors(self) -> tuple[Tensor, Tensor]:
        return self.state.vectors(self.encode), self.object.vectors(self.encode)

    def _corrected(self, embedding: Tensor, heads: Queries, weight: Tensor | float) -> Queries:
        start = unit(embedding)

        def corrected(name: str, head: Tensor) -> Tensor:
            return start + weight * self.corrections[name](head)

        pair = None if heads.pair is None else corrected("pair", heads.pair)
        return Queries(pair, corrected("state", heads.state), corrected("object", heads.object))

    def _pair_loss(self, features: Tensor, pairs: Tensor, labels: Labels) -> Tensor:
        """Eq. 17 and 18."""
        return functional.cross_entropy(logits(self._scaled(features), pairs), labels.pair)

    def _scaled(self, features: Tensor) -> Tensor:
        return unit(features) / self.setup.temperature
