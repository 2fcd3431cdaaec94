"""HGRL's mixing of features within a training batch (Eq. 4, 5, 14 and 15)."""

import numpy as np
import torch
from torch import Tensor

from czsl_core.types import Array


def relation_map(similarity: Tensor, labels: Tensor, zeta: float) -> Tensor:
    """Find which images of a batch are compatible (Eq. 4 and 14).

    Args:
        similarity: [B, B] between the images.
        labels: [B] their states, or their objects.
        zeta: The least similarity that counts.

    Returns:
        [B, B] the similarity where it reaches `zeta` and the labels agree, and 0 elsewhere.
    """
    is_similar = similarity >= zeta
    has_same_label = labels[:, None] == labels[None]
    return similarity * is_similar * has_same_label


def mix(features: Tensor, relations: Tensor, compatible_only: bool) -> Tensor:
    """Replace each image's features by a weighted mean over the batch (Eq. 5 and 15).

    Args:
        features: [B, D].
        relations: [B, B] from `relation_map`.
        compatible_only: Give unrelated images no weight. In the equations as printed, each gets the weight e^0.

    Returns:
        [B, D] mixed features.
    """
    logits = relations + torch.eye(len(relations), device=relations.device)
    if compatible_only:
        logits = logits.masked_fill(logits == 0, -torch.inf)
    weights = logits.softmax(dim=1).to(features.dtype)
    return weights @ features


def use_mixed_at_random(share: float, mixed: Tensor, own: Tensor) -> Tensor:
    """Choose for each image between its mixed features and its own.

    Inference never mixes, so a network that is trained on mixed features alone meets another distribution there.

    Args:
        share: The probability of the mixed ones.
        mixed: [B, D] from `mix`.
        own: [B, D] the features before mixing.

    Returns:
        [B, D] features.
    """
    is_mixed = torch.rand(len(own), 1, device=own.device) < share
    return torch.where(is_mixed, mixed, own)


def choose_zeta(similarity: Array, zeta: float | None, density: float) -> tuple[float, float]:
    """Choose the similarity from which the word graph links two words.

    Args:
        similarity: [N, N] cosines between the words.
        zeta: The user's threshold, or None to choose one.
        density: The share of pairs of words that a chosen threshold is to link.

    Returns:
        The threshold, and the share of pairs of words that it links.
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
