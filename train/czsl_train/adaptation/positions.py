"""A ViT's position embeddings, at another image size."""

import itertools
import math

import torch
from torch import Tensor


def patch_grid(side: int, aspect_ratio: float) -> tuple[int, int]:
    """Choose rows and columns of up to `side` squared patches, with about `aspect_ratio` columns to a row."""
    count = side**2

    def mismatch(grid: tuple[int, int]) -> float:
        rows, columns = grid
        return abs(math.log(columns / rows / aspect_ratio)) + math.log(count / (rows * columns))

    return min(((rows, count // rows) for rows in range(1, count + 1)), key=mismatch)


def is_position_embedding(name: str, weight: Tensor) -> bool:
    """Recognise a ViT's table of position embeddings [..., N, C], as transformers, open_clip or timm names it."""
    return weight.ndim > 1 and name.endswith(("position_embedding.weight", "positional_embedding", "pos_embed"))


def nearest_positions(table: Tensor, old_grid: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Move position embeddings [..., N, C] to another grid of rows and columns, by taking each patch's nearest.

    SigLIP's interpolate badly. Any prefix, such as a class token's, is kept.
    """
    rows, columns = (((torch.arange(new) + 0.5) * old / new).long() for old, new in zip(old_grid, grid, strict=True))
    return _take(table, old_grid, rows, columns)


def corner_positions(table: Tensor, old_grid: tuple[int, int], grid: tuple[int, int]) -> list[Tensor]:
    """Cut a smaller grid's position embeddings from each corner of the old one. A larger grid gets none.

    Patches keep their neighbours, and one corner may hold the few positions that a ViT uses as registers.
    """
    if any(new > old for old, new in zip(old_grid, grid, strict=True)):
        return []
    ends = [(torch.arange(new), torch.arange(old - new, old)) for old, new in zip(old_grid, grid, strict=True)]
    return [_take(table, old_grid, rows, columns) for rows, columns in itertools.product(*ends)]


def _take(table: Tensor, old_grid: tuple[int, int], rows: Tensor, columns: Tensor) -> Tensor:
    prefix_length = table.shape[-2] - math.prod(old_grid)
    patch_rows = prefix_length + (rows[:, None] * old_grid[1] + columns).flatten()
    return table[..., torch.cat([torch.arange(prefix_length), patch_rows]), :]
