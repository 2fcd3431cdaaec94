"""HGRL's mixing of features within a training batch (Eq. 4, 5, 14 and 15)."""

import numpy as np
import torch
from torch import Tensor

from czsl_core.types import Array


def relation_map(similarity: Tensor, labels: Tensor, zeta: float) -> Tensor:
    """Keep the images' `similarity` [B, B] where it reaches `zeta` and their `labels` [B] agree (Eq. 4 and 14)."""
    is_similar = similarity >= zeta
    has_same_label = labels[:, None] == labels[None]
    return similarity * is_similar * has_same_label


def mix(features: Tensor, relations: Tensor, compatible_only: bool) -> Tensor:
    """Replace each image's `features` [B, D] by a mean over the batch, weighted by `relations` [B, B] (Eq. 5 and 15).

    With `compatible_only`, unrelated images get no weight. In the equations as printed, each gets the weight e^0.
    """
    logits = relations + torch.eye(len(relations), device=relations.device)
    if compatible_only:
        logits = logits.masked_fill(logits == 0, -torch.inf)
    weights = logits.softmax(dim=1).to(features.dtype)
    return weights @ features


def use_mixed_at_random(share: float, mixed: Tensor, own: Tensor) -> Tensor:
    """Give each image its `mixed` features [B, D] with the probability `share`, and otherwise its `own` [B, D].

    Inference never mixes, so a network that is trained on mixed features alone meets another distribution there.
    """
    is_mixed = torch.rand(len(own), 1, device=own.device) < share
    return torch.where(is_mixed, mixed, own)


def choose_zeta(similarity: Array, zeta: float | None, density: float) -> tuple[float, float]:
    """Return the cosine from which the word graph links two words, and the share of pairs that it links.

    `similarity` [N, N] holds the words' cosines. If `zeta` is None, it is chosen to link the share `density`.
    """
    cosines = similarity[np.triu_indices(len(similarity), k=1)]
    if not len(cosines):
        return 1.0, 0.0
    if zeta is None:
        quantile = np.quantile(cosines, 1 - density)
        # Above 0, so that names without a word vector stay unlinked.
        zeta = float(np.clip(quantile, 1e-6, 1))
    linked_share = float((cosines >= zeta).mean())
    return zeta, linked_share
