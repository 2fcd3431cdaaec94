"""A ViT's position embeddings, at another image size."""

import math

import torch
from torch import Tensor


def is_position_embedding(name: str, weight: Tensor) -> bool:
    """Recognise a ViT's table of position embeddings [..., N, C], as transformers, open_clip or timm names it."""
    return weight.ndim > 1 and name.endswith(("position_embedding.weight", "positional_embedding", "pos_embed"))


def nearest_positions(table: Tensor, count: int) -> Tensor:
    """Resize position embeddings [..., N, C] to [..., count, C] by taking each patch's nearest.

    SigLIP's interpolate badly. The rows are any prefix, such as a class token's, which is kept, and a square grid.
    """
    old_side = math.isqrt(table.shape[-2])
    prefix_length = table.shape[-2] - old_side**2
    side = math.isqrt(count - prefix_length)
    nearest = ((torch.arange(side) + 0.5) * old_side / side).long()
    patch_rows = prefix_length + (nearest[:, None] * old_side + nearest).flatten()
    return table[..., torch.cat([torch.arange(prefix_length), patch_rows]), :]
