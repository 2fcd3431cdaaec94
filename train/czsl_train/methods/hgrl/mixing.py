"""HGRL's mixing of features within a training batch (Eq. 4, 5, 14 and 15)."""

import numpy as np
import torch
from torch import Tensor

from czsl_core.types import Array


def relation_map(similarity: Tensor, labels: Tensor, zeta: float) -> Tensor:
    """Eq. 4 and 14: `similarity` [B, B] where it reaches zeta and `labels` [B] agree, and 0 elsewhere."""
    return similarity * (similarity >= zeta) * (labels[:, None] == labels[None])


def mix(features: Tensor, relations: Tensor, compatible_only: bool) -> Tensor:
    """Eq. 5 and 15. As printed, each unrelated image gets the weight e^0, and here by default none."""
    logits = relations + torch.eye(len(relations), device=relations.device)
    if compatible_only:
        logits = logits.masked_fill(logits == 0, -torch.inf)
    return logits.softmax(dim=1).to(features.dtype) @ features


def for_a_share(share: float, mixed: Tensor, own: Tensor) -> Tensor:
    """Inference never mixes, so a network that is trained on mixed features alone meets others than it knows."""
    return torch.where(torch.rand(len(own), 1, device=own.device) < share, mixed, own)


def choose_zeta(similarity: Array, zeta: float | None, density: float) -> tuple[float, float]:
    """The threshold, which by default links the `density` closest pairs of words, and the share it links."""
    cosines = similarity[np.triu_indices(len(similarity), k=1)]
    if not len(cosines):
        return 1.0, 0.0
    if zeta is None:
        # Above 0, so that names without a word vector stay unlinked.
        zeta = float(np.clip(np.quantile(cosines, 1 - density), 1e-6, 1))
    return zeta, float((cosines >= zeta).mean())
