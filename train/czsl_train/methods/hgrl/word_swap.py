"""Synthesises embeddings of pairs that have no photos, by swapping one word of a photo's embedding for another.

A state that was photographed on two objects would otherwise be learned as those objects.
"""

import torch
from torch import Tensor, nn

from czsl_train.methods.base import Labels, Setup
from czsl_train.methods.offsets import WordOffsets
from czsl_train.methods.prompts import lookup


class WordSwap(nn.Module):
    """Models an image embedding as a constant, plus a part for its state, plus a part for its object."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.states = WordOffsets(setup, setup.phrases.states)
        self.objects = WordOffsets(setup, setup.phrases.objects)

    def loss(self, embeddings: Tensor, labels: Labels) -> Tensor:
        """Compute the mean squared residual of unit `embeddings` [B, D], which trains the parts and nothing else.

        The batch's mean stands for the constant.
        """
        residuals = embeddings.detach() - lookup(self.states.weight, labels.state)
        residuals = residuals - lookup(self.objects.weight, labels.object)
        centred = residuals - residuals.mean(dim=0)
        return centred.square().sum(dim=1).mean()

    def with_other_objects(self, embeddings: Tensor, labels: Labels) -> Tensor:
        """Move unit `embeddings` [B, D] to random objects, and keep their states. The result is not normalised."""
        return _swap_parts(embeddings, self.objects.weight.detach(), labels.object)

    def with_other_states(self, embeddings: Tensor, labels: Labels) -> Tensor:
        """Move unit `embeddings` [B, D] to random states, and keep their objects. The result is not normalised."""
        return _swap_parts(embeddings, self.states.weight.detach(), labels.state)


def _swap_parts(embeddings: Tensor, parts: Tensor, true_words: Tensor) -> Tensor:
    random_words = torch.randint_like(true_words, len(parts))
    return embeddings - parts[true_words] + parts[random_words]
