"""Soft prompts: learned token embeddings that pass through the frozen text encoder."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from czsl_train.backbones.base import TextEncoder

PREFIX = "a photo of"
# The tokens of a typical prompt without padding, which the setting `text_chunk` assumes.
_TYPICAL_LENGTH = 8


class PromptEncoder(nn.Module):
    """Encodes soft prompts with the text encoder, and a trained projection where its width is not the model's.

    At most `chunk` prompts of typical length have their activations in memory at once.
    """

    def __init__(self, text_encoder: TextEncoder, width: int, chunk: int) -> None:
        super().__init__()
        self.text_encoder = text_encoder
        self.chunk = chunk
        if text_encoder.padded_length:
            # An encoder that needs its padding keeps that many more activations for each prompt.
            self.chunk = max(chunk * _TYPICAL_LENGTH // text_encoder.padded_length, 1)

        self.projection: nn.Module = nn.Identity()
        if width != text_encoder.width:
            self.projection = nn.Linear(text_encoder.width, width, bias=False)

    def forward(self, context: Tensor, *slots: Tensor) -> Tensor:
        """Encode N prompts that start alike.

        Args:
            context: [L, W] the token embeddings that all prompts start with.
            *slots: For each further position, each prompt's token embedding [N, W].

        Returns:
            [N, D] unit vectors.
        """
        rows = torch.arange(len(slots[0]), device=context.device)
        return self.combinations(context, slots, rows[:, None].expand(-1, len(slots)))

    def combinations(self, context: Tensor, tables: Sequence[Tensor], indices: Tensor) -> Tensor:
        """Encode N prompts that start with `context` [L, W] and go on with K words, as unit vectors [N, D].

        Each of the K `tables` [words, W] holds the token embeddings that can stand at one position, and `indices`
        [N, K] gives each prompt's rows. In a causal encoder, prompts with the same first word share its computation.
        """
        tokens = torch.cat([context, *tables])
        first_rows = list(accumulate(len(part) for part in (context, *tables[:-1])))
        context_rows = torch.arange(len(context), device=indices.device).expand(len(indices), -1)
        prompts = torch.cat([context_rows, indices + indices.new_tensor(first_rows)], dim=1)

        encode = self.text_encoder.encode_shared
        if len(prompts) <= self.chunk:
            vectors = encode(tokens, prompts)
        else:
            # The backward pass computes each chunk again, so only one chunk's activations are ever held.
            chunks = prompts.split(self.chunk)
            vectors = torch.cat([checkpoint(encode, tokens, chunk, use_reentrant=False) for chunk in chunks])
        return functional.normalize(self.projection(vectors).float(), dim=-1)


def learned(start: Tensor) -> nn.Parameter:
    """Make a trainable parameter.

    Args:
        start: Its initial value, which is copied.

    Returns:
        The parameter.
    """
    return nn.Parameter(start.detach().clone())


def lookup(words: Tensor, index: Tensor) -> Tensor:
    """Take `words[index]`, but with gradients summed in a fixed order, so that a seed repeats exactly.

    Args:
        words: [N, W] a table of vectors.
        index: Integer indices of its rows, in any shape.

    Returns:
        [*index.shape, W] the rows.
    """
    return functional.embedding(index, words)
