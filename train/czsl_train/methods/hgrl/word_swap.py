"""Makes embeddings of pairs that have no photos, by swapping one word of a photo's embedding for another.

A state that was photographed on two objects would otherwise be learned as those objects.
"""

import torch
from torch import Tensor, nn

from czsl_train.methods.base import Labels, Setup
from czsl_train.methods.offsets import WordOffsets
from czsl_train.methods.prompts import lookup


class WordSwap(nn.Module):
    """Models an embedding as a constant, plus a part for its state, plus a part for its object."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.states = WordOffsets(setup, setup.phrases.states)
        self.objects = WordOffsets(setup, setup.phrases.objects)

    def loss(self, embeddings: Tensor, labels: Labels) -> Tensor:
        """Fits the parts to unit `embeddings` [B, D] by least squares."""
        rest = (
            embeddings.detach() - lookup(self.states.weight, labels.state) - lookup(self.objects.weight, labels.object)
        )
        return (rest - rest.mean(dim=0)).square().sum(dim=1).mean()

    def with_other_objects(self, embeddings: Tensor, labels: Labels) -> Tensor:
        return _swapped(embeddings, self.objects.weight.detach(), labels.object)

    def with_other_states(self, embeddings: Tensor, labels: Labels) -> Tensor:
        return _swapped(embeddings, self.states.weight.detach(), labels.state)


def _swapped(embeddings: Tensor, parts: Tensor, own: Tensor) -> Tensor:
    return embeddings - parts[own] + parts[torch.randint_like(own, len(parts))]
