"""HGRL's state branch and object branch: attention, experts and group prompts."""

import math

import torch
from torch import Tensor, nn

from czsl_core.types import Array
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Setup
from czsl_train.methods.hgrl.mixing import choose_zeta, for_a_share, mix, relation_map
from czsl_train.methods.layers import AttentionPool, Experts, logits, unit
from czsl_train.methods.offsets import GroupOffsets
from czsl_train.methods.prompts import PREFIX, PromptEncoder, learned


class Branch(nn.Module):
    """The state branch or, symmetrically, the object branch.

    `similarity` is between the *other* branch's words: one state looks alike on similar objects.
    """

    similarity: Tensor

    def __init__(self, setup: Setup, template: str, names: tuple[str, ...], groups: int, similarity: Array) -> None:
        super().__init__()
        config, width = setup.config, head_width(setup)
        self.config, self.groups = config, groups
        self.mixes = config.gavr and config.word_graph and config.mix_share > 0
        self.attention = AttentionPool(
            setup.pooled_width, setup.token_width, width, config.attention_heads, config.dropout
        )
        if config.gavr:
            self.router = nn.Linear(width, groups)
            self.experts = Experts(groups, config.experts_per_image, width, config.dropout)
            self.beta = nn.Parameter(torch.tensor(1.0))
        self.offsets = GroupOffsets(setup, template, names, groups if config.dgp else 1) if setup.uses_offsets else None
        if self.offsets is None:
            self.words = learned(setup.text.words(names))
            self.context = learned(setup.text.embed(PREFIX))
            if config.dgp:
                self.group_tokens = learned(torch.randn(groups, self.words.shape[1]) * self.words.std())
        self.zeta, self.linked_share = choose_zeta(similarity, config.zeta, config.graph_density)
        self.register_buffer("similarity", torch.from_numpy(similarity), persistent=False)

    def forward(self, features: Features, labels: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Features [B, head width] and the router's log-probabilities [B, G].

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
        if self.offsets is not None:
            return self.offsets()
        if not self.config.dgp:
            return encode(self.context, self.words)[:, None]
        count, words = len(self.words), self.words[:, None].expand(-1, self.groups, -1).flatten(0, 1)
        return encode(self.context, self.group_tokens.repeat(count, 1), words).unflatten(0, (count, self.groups))


def group_loss(query: Tensor, vectors: Tensor, log_confidence: Tensor, labels: Tensor) -> Tensor:
    """Eq. 12 and 13 in log space. The router weights the numerator only, so one group gives cross-entropy."""
    scores = logits(query, vectors.flatten(0, 1)).unflatten(1, vectors.shape[:2])  # [B, N, G]
    own = scores[torch.arange(len(labels), device=labels.device), labels]
    return (scores.flatten(1).logsumexp(dim=1) - (own + log_confidence).logsumexp(dim=1)).mean()


def head_width(setup: Setup) -> int:
    """Heads that are queries themselves are as wide as the text."""
    return setup.config.head_width if setup.config.zero_shot_start else setup.width
