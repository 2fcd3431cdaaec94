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


class Merger(nn.Module):
    """Tokens [B, prefix + side * side, C] to [B, prefix + cells * cells, C]."""

    nearness: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        side = math.isqrt(count)
        cells = math.ceil(side / math.sqrt(2))
        self.prefix = count - side * side
        distances = torch.cdist(_centres(cells), _centres(side)) * cells
        self.register_buffer("nearness", -4 * distances**2, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, self.prefix :]
        centres = self.nearness.softmax(dim=1).to(tokens.dtype) @ patches
        cosines = functional.normalize(centres, dim=2) @ functional.normalize(patches, dim=2).transpose(1, 2)
        weights = (_SHARPNESS * cosines + self.nearness).softmax(dim=2)
        return torch.cat([tokens[:, : self.prefix], weights.to(tokens.dtype) @ patches], dim=1)


def merge_tokens(tower: ImageEncoder, before: tuple[int, ...], size: int) -> None:
    """Put a Merger before each of the blocks `before`."""
    if not before:
        return
    blocks, tower.merge_before = tower.blocks(), tuple(sorted(set(before)))
    if not all(0 <= index < len(blocks) for index in before):
        raise CzslError(f"merge_before must list blocks from 0 to {len(blocks) - 1}, not {list(before)}.")
    for index in tower.merge_before:
        count = token_count(tower, blocks[index], size)
        if count is None:
            raise CzslError("Only a plain ViT's tokens can be merged. Remove the setting merge_before.")
        blocks[index].add_module("czsl_merger", Merger(count))
        blocks[index].register_forward_pre_hook(_merged)


def token_count(tower: ImageEncoder, block: nn.Module, size: int) -> int | None:
    """How many tokens `block` receives, or None if it takes anything but one sequence."""
    seen: list[tuple[Any, ...]] = []
    with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
        tower.depth_widths(size)
    is_plain = seen and seen[0] and seen[0][0].ndim == 3 and not any(isinstance(x, (tuple, list)) for x in seen[0])
    return int(seen[0][0].shape[1]) if is_plain else None


def _merged(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return block.get_submodule("czsl_merger")(inputs[0]), *inputs[1:]


def _centres(side: int) -> Tensor:
    steps = (torch.arange(side) + 0.5) / side
    return torch.cartesian_prod(steps, steps)
