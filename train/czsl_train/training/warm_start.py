"""Gives a smaller image encoder the weights that bring it closest to the one that it comes from."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from czsl_core.errors import CzslError
from czsl_core.images.prefetch import batched
from czsl_train.adaptation.positions import corner_positions, is_position_embedding, nearest_positions
from czsl_train.model import Model
from czsl_train.run import Run

_BATCH = 16
_POSITION_PHOTOS = 16


@torch.no_grad()
def start_from(student: Model, parent: Run, photos: Sequence[Path]) -> None:
    """Start a self-distilled student, heads and all, from `parent`: its teacher, or an earlier student of that.

    The training `photos` show which positions suit its size. Its MLPs are as wide as the parent's.
    """
    config = student.record.config
    parent_config = parent.record.config
    if config.mlp_share > parent_config.mlp_share or set(parent_config.skip_blocks) - set(config.skip_blocks):
        raise CzslError(f"{parent.folder} is pruned further than this student. Distill the run that it came from.")
    if parent_config.adapt == "lora-all" and config.lora_rank != parent_config.lora_rank:
        raise CzslError(f"The student continues the LoRA of {parent.folder}. Remove the setting lora_rank.")

    parent_model = Model.load(parent)
    # The stored weights have the low-rank updates apart, and the loaded model has what is not stored.
    stored = parent.weights()
    parent_weights = parent_model.state_dict() | {name: torch.from_numpy(value) for name, value in stored.items()}
    student.match_widths(stored)
    weights = student.weights()
    for name, value in weights.items():
        source = parent_weights.get(name)
        if source is not None and source.shape == value.shape:
            weights[name] = source.numpy()
    student.set_weights(weights)

    if student.backbone.preprocessing.shape != parent_model.backbone.preprocessing.shape:
        _choose_positions(student, parent_model, photos)


def _choose_positions(student: Model, parent: Model, photos: Sequence[Path]) -> None:
    """Try several ways to resize the parent's position embeddings, and keep the one whose queries are closest."""
    for name, table in student.tower.named_parameters():
        if not is_position_embedding(name, table):
            continue
        source = parent.tower.get_parameter(name)
        old_grid = parent.tower.grid or _square_grid(source.shape[-2])
        grid = student.tower.grid or _square_grid(table.shape[-2])
        pixels, parent_pixels = (
            torch.cat(list(sample_batches(m, photos, _POSITION_PHOTOS))) for m in (student, parent)
        )
        queries = parent(parent_pixels)
        options = [nearest_positions(source, old_grid, grid), *corner_positions(source, old_grid, grid)]
        errors = []
        for option in options:
            table.copy_(option)
            errors.append(float((student.eval()(pixels) - queries).square().sum()))
        table.copy_(options[np.argmin(errors)])


def _square_grid(positions: int) -> tuple[int, int]:
    return math.isqrt(positions), math.isqrt(positions)


def sample_batches(model: Model, photos: Sequence[Path], count: int) -> Iterator[Tensor]:
    """Preprocess up to `count` of the photos, the same ones every time."""
    order = np.random.default_rng(0).permutation(len(photos))
    for rows in batched(order[:count].tolist(), _BATCH):
        yield torch.from_numpy(np.stack([model.backbone.preprocessing.load(photos[row]) for row in rows]))
