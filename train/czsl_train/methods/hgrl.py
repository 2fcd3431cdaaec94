"""Homogeneous Group Representation Learning (Rao et al., arXiv 2501.10695)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.progress import log
from czsl_core.vocabulary import Array
from czsl_runtime.scoring import Fusion
from czsl_train.layers import AttentionPool, Experts, into_text_space, logits, two_layers, unit
from czsl_train.methods.base import Labels, Method, Setup
from czsl_train.mixing import choose_zeta, for_a_share, mix, relation_map
from czsl_train.prompts import PREFIX, PromptEncoder, learned, lookup
from czsl_train.towers.base import Features


class Branch(nn.Module):
    """The state branch or, symmetrically, the object branch.

    `similarity` is between the *other* branch's words: one state looks alike on similar objects.
    """

    similarity: Tensor

    def __init__(self, setup: Setup, names: tuple[str, ...], groups: int, similarity: Array) -> None:
        super().__init__()
        config, width = setup.config, setup.width
        self.config, self.groups = config, groups
        self.mixes = config.gavr and config.word_graph and config.mix_share > 0
        self.attention = AttentionPool(
            setup.pooled_width, setup.token_width, width, config.attention_heads, config.dropout
        )
        if config.gavr:
            self.router = nn.Linear(width, groups)
            self.experts = Experts(groups, config.experts_per_image, width, config.dropout)
            self.beta = nn.Parameter(torch.tensor(1.0))
        self.words = learned(setup.text.words(names))
        self.context = learned(setup.text.embed(PREFIX))
        if config.dgp:
            self.group_tokens = learned(torch.randn(groups, self.words.shape[1]) * self.words.std())
        self.zeta, self.linked_share = choose_zeta(similarity, config.zeta, config.graph_density)
        self.register_buffer("similarity", torch.from_numpy(similarity), persistent=False)

    def forward(self, features: Features, labels: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Features [B, D] and the router's log-probabilities [B, G].

        `labels`, this branch's and the other's, turn on the mixing that only training has.
        """
        own = routed = self.attention(*features)
        if not self.config.gavr:
            return own, torch.full((own.shape[0], self.groups), -math.log(self.groups), device=own.device)
        if labels is not None and self.mixes:
            same, other = labels
            relations = relation_map(self.similarity[other][:, other], same, self.zeta)  # Eq. 4
            mixed = mix(own, relations, self.config.mixing == "compatible")  # Eq. 5
            routed = for_a_share(self.config.mix_share, mixed, own)
        log_confidence = self.router(routed).float().log_softmax(dim=1)  # Eq. 1
        return own + self.beta * self.experts(routed, log_confidence.exp()), log_confidence  # Eq. 2 and 3

    def enhance(self, features: Tensor, log_confidence: Tensor, labels: Tensor) -> Tensor:
        """Eq. 14 and 15: mix with the images of the same label that the router groups alike."""
        confidence = unit(log_confidence.exp())
        relations = relation_map(confidence @ confidence.T, labels, self.config.pair_zeta)
        mixed = mix(features, relations, self.config.mixing == "compatible")
        return for_a_share(self.config.enhance_share, mixed, features)

    def vectors(self, encode: PromptEncoder) -> Tensor:
        """Eq. 9 to 11: one prompt for each word and group, [N, G, D]. Without DGP, Eq. 6 and 7."""
        if not self.config.dgp:
            return encode(self.context, self.words)[:, None]
        count, words = len(self.words), self.words[:, None].expand(-1, self.groups, -1).flatten(0, 1)
        return encode(self.context, self.group_tokens.repeat(count, 1), words).unflatten(0, (count, self.groups))


def group_loss(query: Tensor, vectors: Tensor, log_confidence: Tensor, labels: Tensor) -> Tensor:
    """Eq. 12 and 13 in log space. The router weights the numerator only, so one group gives cross-entropy."""
    scores = logits(query, vectors.flatten(0, 1)).unflatten(1, vectors.shape[:2])  # [B, N, G]
    own = scores[torch.arange(len(labels), device=labels.device), labels]
    return (scores.flatten(1).logsumexp(dim=1) - (own + log_confidence).logsumexp(dim=1)).mean()


class HGRL(Method):
    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        return {**super().defaults(aligned), "word_vectors": "glove-wiki-gigaword-300"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config, vocabulary, task = setup.config, setup.vocabulary, setup.task
        self.encode = PromptEncoder(setup.text, setup.width, config.text_chunk)
        self.base = into_text_space(setup.pooled_width, setup.width, setup.aligned, config.dropout)
        self.state = Branch(setup, vocabulary.states, config.state_groups, task.object_similarity)
        self.object = Branch(setup, vocabulary.objects, config.object_groups, task.state_similarity)
        self.pair = two_layers(2 * setup.width, setup.width, config.dropout) if config.gape else None
        self.pair_context = learned(setup.text.embed(PREFIX))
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
        weight = self.setup.config.loss_weight  # Eq. 19
        losses = {
            "base": self._pair_loss(self.base(features.pooled), pairs, labels),  # Eq. 18
            "state": weight * group_loss(self._scaled(state), states, state_groups, labels.state),
            "object": weight * group_loss(self._scaled(obj), objects, object_groups, labels.object),
        }
        if self.pair is not None:
            state = self.state.enhance(state, state_groups, labels.state)
            obj = self.object.enhance(obj, object_groups, labels.object)
            losses["pair"] = weight * self._pair_loss(self.pair(torch.cat([state, obj], dim=1)), pairs, labels)
        return losses

    def queries(self, features: Features) -> Tensor:
        state, obj = self.state(features)[0], self.object(features)[0]
        pair = [] if self.pair is None else [self.pair(torch.cat([state, obj], dim=1))]  # Eq. 16
        queries = self._scaled(torch.stack([self.base(features.pooled), *pair, state, obj], dim=1))
        if queries.shape[1] == self.fusion.queries:
            return queries
        return torch.cat([queries[:, :1] + queries[:, 1:2], queries[:, 2:]], dim=1)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Eq. 8 and 16."""
        words = lookup(self.state.words, pairs[:, 0]), lookup(self.object.words, pairs[:, 1])
        return self.encode(self.pair_context, *words)

    def primitive_vectors(self) -> tuple[Tensor, Tensor]:
        return self.state.vectors(self.encode), self.object.vectors(self.encode)

    def _pair_loss(self, features: Tensor, pairs: Tensor, labels: Labels) -> Tensor:
        """Eq. 17 and 18."""
        return functional.cross_entropy(logits(self._scaled(features), pairs), labels.pair)

    def _scaled(self, features: Tensor) -> Tensor:
        return unit(features) / self.setup.temperature
