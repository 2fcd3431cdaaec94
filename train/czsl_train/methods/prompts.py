"""Soft prompts: learned token embeddings that pass through the frozen text tower."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from czsl_train.backbones.base import TextEncoder

PREFIX = "a photo of"
_USUAL_LENGTH = 8


class PromptEncoder(nn.Module):
    """The text tower, and a trained projection where its width is not the model's."""

    def __init__(self, tower: TextEncoder, width: int, chunk: int) -> None:
        super().__init__()
        self.tower = tower
        # A tower that needs its padding keeps that many more activations for each prompt.
        self.chunk = max(chunk * _USUAL_LENGTH // tower.padded_length, 1) if tower.padded_length else chunk
        self.projection = nn.Identity() if width == tower.width else nn.Linear(tower.width, width, bias=False)

    def forward(self, context: Tensor, *slots: Tensor) -> Tensor:
        """Unit vectors [N, D] of the prompts made of `context` [L, W] and then each slot [N, W]."""
        prompts = torch.cat([context.expand(len(slots[0]), -1, -1), torch.stack(slots, dim=1)], dim=1)
        if len(prompts) <= self.chunk:
            vectors = self.tower.encode(prompts)
        else:
            # The backward pass computes each chunk again, so only one chunk's activations are ever held.
            parts = prompts.split(self.chunk)
            vectors = torch.cat([checkpoint(self.tower.encode, part, use_reentrant=False) for part in parts])
        return functional.normalize(self.projection(vectors).float(), dim=-1)


def learned(start: Tensor) -> nn.Parameter:
    return nn.Parameter(start.detach().clone())


def lookup(words: Tensor, index: Tensor) -> Tensor:
    """`words[index]`, but with gradients summed in a fixed order, so that a seed repeats exactly."""
    return functional.embedding(index, words)
