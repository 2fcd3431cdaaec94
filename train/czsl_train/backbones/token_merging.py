"""Merges a ViT's patch tokens into a coarser grid, so that later blocks have about half as many to compute.

Each patch goes to the cells that it resembles, as in Token Merging (Bolya et al., 2023). The assignment is soft and
is a matrix product, so shapes are static, rounding flips nothing, and TensorRT needs no scatter.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError
from czsl_train.backbones.base import ImageEncoder

# The weight of cosine similarity against the logarithm of nearness.
_SHARPNESS = 10.0
# The name under which a block holds its Merger.
_MERGER_NAME = "czsl_merger"


class Merger(nn.Module):
    """Merges a square grid of patch tokens into one with about half as many cells.

    Prefix tokens, such as a class token, are included in `count` and pass through.
    """

    nearness: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        side = math.isqrt(count)
        merged_side = math.ceil(side / math.sqrt(2))
        self.prefix_length = count - side * side
        # From each cell to each patch, in cell widths. Nearness is the logarithm of a Gaussian of that.
        distances = torch.cdist(_grid_centres(merged_side), _grid_centres(side)) * merged_side
        self.register_buffer("nearness", -4 * distances**2, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Merge `tokens` [B, prefix + side², C] into [B, prefix + merged_side², C]."""
        patches = tokens[:, self.prefix_length :]
        cell_means = self.nearness.softmax(dim=1).to(tokens.dtype) @ patches
        cosines = functional.normalize(cell_means, dim=2) @ functional.normalize(patches, dim=2).transpose(1, 2)
        weights = (_SHARPNESS * cosines + self.nearness).softmax(dim=2)
        prefix = tokens[:, : self.prefix_length]
        merged = weights.to(tokens.dtype) @ patches
        return torch.cat([prefix, merged], dim=1)


def merge_tokens(encoder: ImageEncoder, before: tuple[int, ...], size: int) -> None:
    """Merge the tokens that enter the blocks listed in `before`, in place. `size` is the images' side in pixels."""
    if not before:
        return
    blocks = encoder.blocks()
    if not all(0 <= index < len(blocks) for index in before):
        raise CzslError(f"merge_before must list blocks from 0 to {len(blocks) - 1}, not {list(before)}.")

    encoder.merge_before = tuple(sorted(set(before)))
    for index in encoder.merge_before:
        block = blocks[index]
        count = token_count(encoder, block, size)
        if count is None:
            raise CzslError("Only a plain ViT's tokens can be merged. Remove the setting merge_before.")
        block.add_module(_MERGER_NAME, Merger(count))
        block.register_forward_pre_hook(_merge_input)


def token_count(encoder: ImageEncoder, block: nn.Module, size: int) -> int | None:
    """Count the tokens that a block receives, by running a blank image of side `size`.

    The count is None if the block takes anything but one sequence [B, N, C].
    """
    calls: list[tuple[Any, ...]] = []
    with block.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        encoder.depth_widths((size, size))
    if not calls or not calls[0]:
        return None

    inputs = calls[0]
    tokens = inputs[0]
    if tokens.ndim != 3 or any(isinstance(argument, (tuple, list)) for argument in inputs):
        return None
    return int(tokens.shape[1])


def _merge_input(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    merger = block.get_submodule(_MERGER_NAME)
    return (merger(inputs[0]), *inputs[1:])


def _grid_centres(side: int) -> Tensor:
    """Place the centres [side², 2] of a grid's cells in the unit square."""
    steps = (torch.arange(side) + 0.5) / side
    return torch.cartesian_prod(steps, steps)
