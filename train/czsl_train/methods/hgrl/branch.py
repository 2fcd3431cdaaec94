"""HGRL's state branch and object branch: attention pooling, a router with experts, and group prompts."""

import math

import torch
from torch import Tensor, nn

from czsl_core.types import Array
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Setup
from czsl_train.methods.hgrl.mixing import choose_zeta, mix, relation_map, use_mixed_at_random
from czsl_train.methods.layers import AttentionPool, Experts, logits, unit
from czsl_train.methods.offsets import GroupOffsets
from czsl_train.methods.prompts import PREFIX, PromptEncoder, learned


class Branch(nn.Module):
    """The state branch or, symmetrically, the object branch, with G groups for each of its N words.

    `template` is the written prompt that offsets start from, with `{}` for the word. `similarity` holds the cosines
    between the *other* branch's words, since one state looks alike on similar objects.

    Attributes:
        mixes: Whether training mixes the features of images that the word graph links.
        zeta: The similarity from which two words are linked.
        linked_share: The share of pairs of words that are linked.
    """

    similarity: Tensor

    def __init__(self, setup: Setup, template: str, names: tuple[str, ...], groups: int, similarity: Array) -> None:
        super().__init__()
        config = setup.config
        width = head_width(setup)
        self.config = config
        self.groups = groups

        # The image side.
        self.attention = AttentionPool(
            setup.pooled_width, setup.token_width, width, config.attention_heads, config.dropout
        )
        if config.residual_attention:
            is_as_wide = width == setup.pooled_width
            self.shortcut = nn.Identity() if is_as_wide else nn.Linear(setup.pooled_width, width, bias=False)
            # So the branch starts as the embedding, which an aligned backbone has in text space already.
            nn.init.zeros_(self.attention.out.weight)
            nn.init.zeros_(self.attention.out.bias)
        if config.gavr:
            self.router = nn.Linear(width, groups)
            self.experts = Experts(groups, config.experts_per_image, width, config.dropout)
            self.beta = nn.Parameter(torch.tensor(1.0))

        # The text side.
        self.offsets: GroupOffsets | None
        if setup.uses_offsets:
            self.offsets = GroupOffsets(setup, template, names, groups if config.dgp else 1)
        else:
            self.offsets = None
            self.words = learned(setup.text.words(names))
            self.context = learned(setup.text.embed(PREFIX))
            if config.dgp:
                noise = torch.randn(groups, self.words.shape[1])
                self.group_tokens = learned(noise * self.words.std())

        # The word graph.
        self.mixes = config.gavr and config.word_graph and config.mix_share > 0
        self.zeta, self.linked_share = choose_zeta(similarity, config.zeta, config.graph_density)
        self.register_buffer("similarity", torch.from_numpy(similarity), persistent=False)

    def forward(self, features: Features, labels: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Compute this branch's features [B, head width] and the router's log-probabilities [B, G] (Eq. 1 to 5).

        `labels` holds this branch's labels [B] and the other's, and turns on the mixing that only training has.
        Without GAVR, the probabilities are uniform.
        """
        own = self.attention(features.pooled, features.tokens)
        if self.config.residual_attention:
            own = own + self.shortcut(features.pooled)
        if not self.config.gavr:
            uniform = torch.full((own.shape[0], self.groups), -math.log(self.groups), device=own.device)
            return own, uniform

        routed = own
        if labels is not None and self.mixes:
            own_labels, other_labels = labels
            similarity = self.similarity[other_labels][:, other_labels]  # [B, B]
            relations = relation_map(similarity, own_labels, self.zeta)  # Eq. 4
            mixed = mix(own, relations, compatible_only=self.config.mixing == "compatible")  # Eq. 5
            routed = use_mixed_at_random(self.config.mix_share, mixed, own)

        log_confidence = self.router(routed).float().log_softmax(dim=1)  # Eq. 1
        expert_output = self.experts(routed, log_confidence.exp())  # Eq. 2
        return own + self.beta * expert_output, log_confidence  # Eq. 3

    def enhance(self, features: Tensor, log_confidence: Tensor, labels: Tensor) -> Tensor:
        """Mix each image with those of the same label that the router groups alike (Eq. 14 and 15).

        It takes the outputs of `forward` and this branch's `labels` [B], and gives the features [B, head width] on
        which the pair head trains.
        """
        confidence = unit(log_confidence.exp())
        relations = relation_map(confidence @ confidence.T, labels, self.config.pair_zeta)
        mixed = mix(features, relations, compatible_only=self.config.mixing == "compatible")
        return use_mixed_at_random(self.config.enhance_share, mixed, features)

    def vectors(self, encode: PromptEncoder) -> Tensor:
        """Encode one prompt for each word and group, as unit vectors [N, G, D] (Eq. 9 to 11).

        Without DGP, each word has one prompt and G is 1 (Eq. 6 and 7).
        """
        if self.offsets is not None:
            return self.offsets()
        if not self.config.dgp:
            return encode(self.context, self.words)[:, None]

        words_and_groups = torch.cartesian_prod(torch.arange(len(self.words)), torch.arange(self.groups))
        indices = words_and_groups.flip(1).to(self.words.device)  # the group's token comes first
        vectors = encode.combinations(self.context, (self.group_tokens, self.words), indices)
        return vectors.unflatten(0, (-1, self.groups))


def group_loss(query: Tensor, vectors: Tensor, log_confidence: Tensor, labels: Tensor) -> Tensor:
    """Compute a branch's mean loss (Eq. 12 and 13) in log space, for `query` [B, D] and text `vectors` [N, G, D].

    The router's `log_confidence` [B, G] weights the numerator only, so one group gives cross-entropy.
    """
    scores = logits(query, vectors.flatten(0, 1)).unflatten(1, vectors.shape[:2])  # [B, N, G]
    rows = torch.arange(len(labels), device=labels.device)
    true_scores = scores[rows, labels]  # [B, G]
    log_denominator = scores.flatten(1).logsumexp(dim=1)
    log_numerator = (true_scores + log_confidence).logsumexp(dim=1)
    return (log_denominator - log_numerator).mean()


def head_width(setup: Setup) -> int:
    """Choose the heads' width: the setting `head_width` if they are corrections, or the text's if they are queries."""
    return setup.config.head_width if setup.config.zero_shot_start else setup.width
