"""Gives a smaller or pruned image encoder the weights that bring it closest to the one that it comes from."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_core.images.prefetch import batched
from czsl_core.log import log
from czsl_train.adaptation.finetuning import LowRankLinear
from czsl_train.adaptation.positions import corner_positions, is_position_embedding, nearest_positions
from czsl_train.adaptation.pruning import mlp_layers
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.model import Model
from czsl_train.run import Run

_BATCH = 16
# How many photos the MLPs' activations are measured on, and how many a block or a position table is judged on.
_ACTIVATION_PHOTOS = 256
_BLOCK_PHOTOS = 32
_POSITION_PHOTOS = 16
# Added to the variances in the regression, as a share of their median.
_RIDGE = 0.1


@torch.no_grad()
def start_from(student: Model, parent: Run, photos: Sequence[Path]) -> None:
    """Start a self-distilled student, heads and all, from `parent`: its teacher, or an earlier student of that.

    The training `photos` show which MLP channels and positions matter.
    """
    config = student.record.config
    parent_config = parent.record.config
    if config.mlp_share > parent_config.mlp_share or set(parent_config.skip_blocks) - set(config.skip_blocks):
        raise CzslError(f"{parent.folder} is pruned further than this student. Distill the run that it came from.")
    if parent_config.adapt == "lora-all" and config.lora_rank != parent_config.lora_rank:
        raise CzslError(f"The student continues the LoRA of {parent.folder}. Remove the setting lora_rank.")

    parent_model = Model.load(parent)
    # The stored weights have the low-rank updates apart, and the loaded model has what is not stored.
    parent_weights = parent_model.state_dict()
    parent_weights |= {name: torch.from_numpy(value) for name, value in parent.weights().items()}
    weights = student.weights()
    for name, value in weights.items():
        source = parent_weights.get(name)
        if source is not None and source.shape == value.shape:
            weights[name] = source.numpy()
    student.set_weights(weights)

    if config.mlp_share < parent_config.mlp_share:
        _prune_channels(student, parent_model, photos)
    if student.backbone.preprocessing.shape != parent_model.backbone.preprocessing.shape:
        _choose_positions(student, parent_model, photos)


@torch.no_grad()
def prune_pretrained(model: Model, photos: Sequence[Path]) -> None:
    """Choose which of the pretrained MLPs' channels a new model keeps, if it is pruned, by its training `photos`."""
    spec = EncoderSpec.of(model.record.config)
    if spec.mlp_share < 1:
        _prune_channels(model, model.pretrained(replace(spec, mlp_share=1.0)), photos)


@torch.no_grad()
def least_needed_blocks(model: Model, photos: Sequence[Path], count: int) -> tuple[int, ...]:
    """Choose `count` more blocks to skip, one at a time, by how little the queries of `photos` move without them.

    The model must be a plain ViT's, in evaluation mode.
    """
    pixels = torch.cat(list(_sample_batches(model, photos, _BLOCK_PHOTOS)))
    queries = model(pixels)
    blocks = model.tower.blocks()

    def error_without(indices: list[int]) -> float:
        with ExitStack() as hooks:
            for index in indices:
                hooks.enter_context(blocks[index].register_forward_hook(lambda _, inputs, __: inputs[0]))
            return float((model(pixels) - queries).square().sum())

    chosen: list[int] = []
    remaining = list(mlp_layers(model.tower))
    for _ in range(count):
        # Each round keeps the better half, since a block that mattered a lot does not stop mattering.
        remaining.sort(key=lambda index: error_without([*chosen, index]))
        chosen.append(remaining.pop(0))
        remaining = remaining[: max(len(remaining) // 2, count - len(chosen))]
    return tuple(sorted(chosen))


def _choose_positions(student: Model, parent: Model, photos: Sequence[Path]) -> None:
    """Try several ways to resize the parent's position embeddings, and keep the one whose queries are closest."""
    for name, table in student.tower.named_parameters():
        if not is_position_embedding(name, table):
            continue
        source = parent.tower.get_parameter(name)
        old_grid = parent.tower.grid or _square_grid(source.shape[-2])
        grid = student.tower.grid or _square_grid(table.shape[-2])
        pixels, parent_pixels = (
            torch.cat(list(_sample_batches(m, photos, _POSITION_PHOTOS))) for m in (student, parent)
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


def _prune_channels(student: Model, parent: Model, photos: Sequence[Path]) -> None:
    """Keep the channels of each MLP that move its output most, and let them stand in for the others."""
    log.info("Choosing which MLP channels to keep")
    parent_layers = mlp_layers(parent.tower)
    statistics = _activation_statistics(parent, photos)
    for index, (expand, contract) in mlp_layers(student.tower).items():
        parent_expand, parent_contract = parent_layers[index]
        mean, covariance = statistics[index]
        variances = covariance.diagonal()
        importance = variances * parent_contract.weight.square().sum(dim=0)
        kept = importance.topk(expand.out_features).indices.sort().values

        # A ridge regression of all channels on the kept ones, drawn towards leaving those as they are.
        ridge = _RIDGE * variances.median() + torch.finfo(variances.dtype).eps
        regularised = (covariance + ridge * torch.eye(len(mean)))[kept].double()
        regression = torch.linalg.solve(regularised[:, kept], regularised).float()  # [kept, all]
        weight = parent_contract.weight @ regression.T
        bias = parent_contract.bias + parent_contract.weight @ mean - weight @ mean[kept]

        _overwrite(expand, parent_expand.weight[kept], parent_expand.bias[kept])
        _overwrite(contract, weight, bias)


def _activation_statistics(model: Model, photos: Sequence[Path]) -> dict[int, tuple[Tensor, Tensor]]:
    """Measure the mean [H] and the covariance [H, H] of each MLP's hidden channels, by the block's index."""
    contracting = {contract: index for index, (_, contract) in mlp_layers(model.tower).items()}
    moments = {index: torch.zeros(layer.in_features + 1, layer.in_features + 1) for layer, index in contracting.items()}

    def accumulate(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = nn.functional.pad(inputs[0].flatten(0, -2), (0, 1), value=1.0)  # the ones give the sums and the count
        moments[contracting[layer]].addmm_(rows.T, rows)

    with ExitStack() as hooks:
        for layer in contracting:
            hooks.enter_context(layer.register_forward_pre_hook(accumulate))
        for pixels in _sample_batches(model, photos, _ACTIVATION_PHOTOS):
            model.tower(pixels)

    statistics = {}
    for index, totals in moments.items():
        means = totals / totals[-1, -1]
        mean = means[-1, :-1]
        statistics[index] = (mean, means[:-1, :-1] - torch.outer(mean, mean))
    return statistics


def _overwrite(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    assert isinstance(layer, LowRankLinear)
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)
    layer.up.zero_()  # the parent's update is part of `weight`


def _sample_batches(model: Model, photos: Sequence[Path], count: int) -> Iterator[Tensor]:
    """Preprocess up to `count` of the photos, the same ones every time."""
    order = np.random.default_rng(0).permutation(len(photos))
    for rows in batched(order[:count].tolist(), _BATCH):
        yield torch.from_numpy(np.stack([model.backbone.preprocessing.load(photos[row]) for row in rows]))
