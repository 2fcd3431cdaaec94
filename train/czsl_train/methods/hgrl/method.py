"""HGRL's losses, queries and text vectors. Equation numbers are the paper's."""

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
from czsl_train.methods.hgrl.fused import FusedHeads
from czsl_train.methods.hgrl.word_swap import WordSwap
from czsl_train.methods.layers import Correction, into_text_space, logits, two_layers, unit
from czsl_train.methods.offsets import PairOffsets
from czsl_train.methods.prompts import PREFIX, PromptEncoder, learned

_STATE_PROMPT = PREFIX + " {} thing"
_OBJECT_PROMPT = PREFIX + " {}"
# The values of `head_weight` that validation chooses among.
_HEAD_WEIGHTS = (0.0, 0.25, 0.5, 1.0)


class _Heads(NamedTuple):
    """The heads' outputs for a batch, before normalisation. Without GAPE there is no `pair`."""

    pair: Tensor | None
    state: Tensor
    object: Tensor


class HGRL(Method):
    """Homogeneous Group Representation Learning (Rao, Guo, Li and Chen, arXiv 2501.10695).

    A state looks different on different kinds of object, so each state and each object is learned as several groups.
    There are three parts, each with a setting that turns it off:

    - Group-Aware Visual Representation (GAVR, `gavr`). In the state branch and the object branch, a router assigns the
      image to groups, and each group has an expert network (Eq. 1 to 5).
    - Decoupled Group Prompt (DGP, `dgp`). Each word has one text vector for each group (Eq. 9 to 11).
    - Group-Aware Pair Enhancement (GAPE, `gape`). A pair head joins the outputs of both branches, which in training
      are first mixed among images of like groups (Eq. 14 to 16).

    In the paper, the heads' outputs are the queries. With `zero_shot_start` they correct the image's embedding.
    The text side then learns from the embedding alone, and the heads learn against that text. So the model works at
    any `head_weight`, and validation can choose how much of the heads to take.
    """

    head_weight: Tensor
    tunes_queries = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = setup.config
        phrases = setup.phrases
        task = setup.task
        width = head_width(setup)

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
            head_names = ("state", "object", "pair") if config.gape else ("state", "object")
            self.corrections = nn.ModuleDict({name: Correction(width, setup.width) for name in head_names})
            self.swap = WordSwap(setup) if config.swap_words else None
            head_weight = 1.0 if config.head_weight is None else config.head_weight
            self.register_buffer("head_weight", torch.tensor(head_weight))

        # In log space the normalisers drop out of the ranking, so base and pair add into one query.
        pair_queries = 2 if config.fusion == "probability" and config.gape else 1
        self.fusion = Fusion(config.fusion, pair_queries, primitives=True)

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        """Start from the zero-shot model, if the backbone has one."""
        return super().defaults(aligned) | zero_shot_defaults(aligned)

    def announce(self) -> None:
        """Log how dense the word graphs are."""
        for kind, branch in (("objects", self.state), ("states", self.object)):
            if branch.mixes:
                percent = 100 * branch.linked_share
                log.info("The word graph links %.1f%% of pairs of %s (zeta %.2f)", percent, kind, branch.zeta)

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Compute the terms of Eq. 19, and with `zero_shot_start` those that train the text side."""
        config = self.setup.config
        state, state_groups = self.state(features, (labels.state, labels.object))
        obj, object_groups = self.object(features, (labels.object, labels.state))
        pair_text = self.pair_vectors(self.seen_pairs)
        state_text, object_text = self.primitive_vectors()
        embedding = self.base(features.pooled)

        def state_loss(query: Tensor, text: Tensor) -> Tensor:
            return config.loss_weight * group_loss(self._scale(query), text, state_groups, labels.state)

        def object_loss(query: Tensor, text: Tensor) -> Tensor:
            return config.loss_weight * group_loss(self._scale(query), text, object_groups, labels.object)

        pair = None
        if self.pair is not None:
            enhanced_state = self.state.enhance(state, state_groups, labels.state)
            enhanced_object = self.object.enhance(obj, object_groups, labels.object)
            pair = self.pair(torch.cat([enhanced_state, enhanced_object], dim=1))  # Eq. 16
        heads = _Heads(pair, state, obj)

        losses = {"base": self._pair_loss(embedding, pair_text, labels)}  # Eq. 18
        if config.zero_shot_start:
            # The text side learns from the embedding alone.
            unit_embedding = unit(embedding)
            losses["base_state"] = state_loss(unit_embedding, state_text)
            losses["base_object"] = object_loss(unit_embedding, object_text)
            if self.swap is not None:
                with_other_objects = self.swap.with_other_objects(unit_embedding, labels)
                with_other_states = self.swap.with_other_states(unit_embedding, labels)
                losses["swapped_state"] = state_loss(with_other_objects, state_text)
                losses["swapped_object"] = object_loss(with_other_states, object_text)
                losses["parts"] = self.swap.loss(unit_embedding, labels)

            # The heads learn against that text, without changing it.
            heads = self._add_to_embedding(embedding, heads, 1.0)
            pair_text, state_text, object_text = pair_text.detach(), state_text.detach(), object_text.detach()

        losses["state"] = state_loss(heads.state, state_text)
        losses["object"] = object_loss(heads.object, object_text)
        if heads.pair is not None:
            losses["pair"] = config.loss_weight * self._pair_loss(heads.pair, pair_text, labels)
        return losses

    def queries(self, features: Features) -> Tensor:
        """Compute the base, pair, state and object queries [B, Q, D]. In log space the first two are added into one."""
        zero_shot_start = self.setup.config.zero_shot_start
        embedding = self.base(features.pooled)
        if not self.uses_heads:
            return self._scale(embedding)[:, None].expand(-1, self.fusion.queries, -1)

        state, _ = self.state(features)
        obj, _ = self.object(features)
        pair = None if self.pair is None else self.pair(torch.cat([state, obj], dim=1))  # Eq. 16
        heads = _Heads(pair, state, obj)
        if zero_shot_start:
            heads = self._add_to_embedding(embedding, heads, self.correction_weight())

        vectors = [vector for vector in (embedding, *heads) if vector is not None]
        queries = self._scale(torch.stack(vectors, dim=1))
        if len(vectors) == self.fusion.queries:
            return queries

        base_and_pair = queries[:, :1] + queries[:, 1:2]
        if zero_shot_start:
            # As a correction, the pair head holds the embedding too, which is not to count twice.
            base_and_pair = base_and_pair / 2
        return torch.cat([base_and_pair, queries[:, 2:]], dim=1)

    def fused_heads(self, scales: Features, shifts: Features) -> nn.Module | None:
        """Join the two branches, unless they are unused or a subclass may have changed them."""
        return FusedHeads(self, scales, shifts) if self.uses_heads and type(self) is HGRL else None

    def correction_weight(self) -> Tensor | float:
        """Return how much of the heads' corrections inference adds to the embedding, with `zero_shot_start`."""
        # A student's heads have a weaker image encoder to make up for, whatever its teacher's were worth.
        return 1.0 if self.setup.distilled else self.head_weight

    def tune(self, merit: Callable[[], float]) -> None:
        """Choose `head_weight` on validation, unless the user set it."""
        config = self.setup.config
        if config.zero_shot_start and config.head_weight is None:
            choose_best(self.head_weight, _HEAD_WEIGHTS, merit)

    def settle(self) -> None:
        """Skip the heads from now on if their weight is 0, so that they are not exported."""
        if self.setup.config.zero_shot_start and not self.setup.distilled:
            self.uses_heads = bool(self.head_weight)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Encode `pairs` [C, 2] as unit vectors [C, D] (Eq. 8 and 16)."""
        if self.setup.uses_offsets:
            return self.pair_offsets(pairs)
        return self.encode.combinations(self.pair_context, (self.state.words, self.object.words), pairs)

    def primitive_vectors(self) -> tuple[Tensor, Tensor]:
        """Encode each group of each state, and of each object."""
        return self.state.vectors(self.encode), self.object.vectors(self.encode)

    def _add_to_embedding(self, embedding: Tensor, heads: _Heads, weight: Tensor | float) -> _Heads:
        """Turn each head's output into a correction, and add `weight` times that to the unit embedding."""
        unit_embedding = unit(embedding)

        def corrected(name: str, head: Tensor) -> Tensor:
            return unit_embedding + weight * self.corrections[name](head)

        pair = None if heads.pair is None else corrected("pair", heads.pair)
        return _Heads(pair, corrected("state", heads.state), corrected("object", heads.object))

    def _pair_loss(self, vectors: Tensor, pair_text: Tensor, labels: Labels) -> Tensor:
        """Take the cross-entropy over the seen pairs (Eq. 17 and 18)."""
        scores = logits(self._scale(vectors), pair_text)
        return functional.cross_entropy(scores, labels.pair)

    def _scale(self, vectors: Tensor) -> Tensor:
        """Normalise image vectors and divide them by the temperature, which makes them queries."""
        return unit(vectors) / self.setup.temperature
