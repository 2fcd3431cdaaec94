"""Chooses which hidden channels a ViT's MLPs keep, by what the task needs, and fits them to stand in for the rest."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from czsl_core.log import log
from czsl_train.adaptation.finetuning import LowRankLinear
from czsl_train.adaptation.pruning import keep_channels, mlp_layers
from czsl_train.methods.layers import unit
from czsl_train.model import Model
from czsl_train.training.text_side import DISTILLATION_TEMPERATURE, TextSide
from czsl_train.training.warm_start import sample_batches

_PHOTOS = 256
# Matrix kernels work on tiles, and pay for a partial one in full.
_TILE = 16
# How much the queries count beside the scores, as in a student's losses.
_QUERIES_WEIGHT = 5.0
# Added to the variances in the regression, as a share of their median.
_RIDGE = 0.1


class _Channels:
    """What photos show of one MLP's H hidden channels.

    Attributes:
        importance: [H] how much the loss would grow if a channel were replaced by its mean, to second order.
    """

    def __init__(self, width: int) -> None:
        self.importance = torch.zeros(width)
        self._products = torch.zeros(width, width)
        self._sums = torch.zeros(width)
        self._count = 0

    @property
    def mean(self) -> Tensor:
        return self._sums / self._count

    def covariance(self) -> Tensor:
        return self._products / self._count - torch.outer(self.mean, self.mean)

    def add(self, activations: Tensor, gradients: Tensor) -> None:
        """Take in a batch's activations [B, N, H], and the gradients of `_random_projection` by them."""
        rows = activations.flatten(0, 1)
        self._products.addmm_(rows.T, rows)
        self._sums += rows.sum(dim=0)
        self._count += len(rows)
        self.importance += ((activations - self.mean) * gradients).sum(dim=1).square().sum(dim=0)


def prune_channels(model: Model, photos: Sequence[Path]) -> None:
    """Narrow the MLPs of a new model on the CPU to its `mlp_share`, judging by its training `photos`.

    The blocks compete for the channels, so their widths differ.
    """
    share = model.record.config.mlp_share
    if share == 1:
        return
    layers = list(mlp_layers(model.tower).values())
    tile_count = max(round(share * model.tower.pretrained_mlp_channels / _TILE), len(layers))
    if sum(expand.out_features for expand, _ in layers) <= _TILE * tile_count:
        return
    log.info("Choosing which MLP channels to keep")
    measured = _measure(model, [contract for _, contract in layers], photos)
    kept = _most_important([channels.importance for channels in measured], tile_count)
    for (expand, contract), channels, indices in zip(layers, measured, kept, strict=True):
        _narrow(expand, contract, channels, indices)


def _measure(model: Model, contracting: list[nn.Linear], photos: Sequence[Path]) -> list[_Channels]:
    text = TextSide(model.eval(), model.device, fixed=True)
    random = torch.Generator().manual_seed(0)
    measured = {layer: _Channels(layer.in_features) for layer in contracting}
    activations: dict[nn.Linear, Tensor] = {}

    def remember(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        activations[layer] = inputs[0]

    with ExitStack() as hooks:
        for layer in contracting:
            hooks.enter_context(layer.register_forward_pre_hook(remember))
        for pixels in sample_batches(model, photos, _PHOTOS):
            projection = _random_projection(model(pixels), text, random)
            gradients = torch.autograd.grad(projection, list(activations.values()), materialize_grads=True)
            for (layer, values), gradient in zip(activations.items(), gradients, strict=True):
                measured[layer].add(values.detach(), gradient)
    return list(measured.values())


def _random_projection(queries: Tensor, text: TextSide, random: torch.Generator) -> Tensor:
    """Sum the outputs with random weights, such that a squared gradient estimates the Fisher information.

    That is the curvature of the losses `scores` and `queries`, and it needs neither labels nor a teacher.
    """
    scores = text.logits(queries)
    outputs = [(2 * _QUERIES_WEIGHT) ** 0.5 * unit(queries)]
    for logits in scores.pairs + scores.primitives:
        log_probabilities = (logits / DISTILLATION_TEMPERATURE).log_softmax(dim=1)
        outputs.append(DISTILLATION_TEMPERATURE * log_probabilities * (log_probabilities.detach() / 2).exp())
    return torch.stack([(each * torch.randn(each.shape, generator=random)).sum() for each in outputs]).sum()


def _most_important(importances: list[Tensor], tile_count: int) -> list[Tensor]:
    """Share out `tile_count` tiles of channels, at least one to each MLP, and list the channels that each keeps."""
    rankings = [importance.argsort(descending=True, stable=True) for importance in importances]
    further_tiles = [
        (float(importance[tile].sum()), index)
        for index, (importance, ranking) in enumerate(zip(importances, rankings, strict=True))
        for tile in ranking.split(_TILE)[1:]
    ]
    owners = [index for _, index in sorted(further_tiles, reverse=True)[: tile_count - len(importances)]]
    return [ranking[: _TILE * (1 + owners.count(index))].sort().values for index, ranking in enumerate(rankings)]


@torch.no_grad()
def _narrow(expand: nn.Linear, contract: nn.Linear, channels: _Channels, kept: Tensor) -> None:
    """Fit all channels by a ridge regression on the `kept` ones, which is drawn towards leaving those as they are."""
    assert isinstance(contract, LowRankLinear)
    mean, covariance = channels.mean, channels.covariance()
    ridge = _RIDGE * covariance.diagonal().median() + torch.finfo(covariance.dtype).eps
    regularised = (covariance + ridge * torch.eye(len(mean)))[kept].double()
    regression = torch.linalg.solve(regularised[:, kept], regularised).float()  # [kept, all]
    whole = contract.merged().weight
    weight = whole @ regression.T

    keep_channels(expand, contract, kept)
    contract.weight.copy_(weight)
    contract.bias.add_(whole @ mean - weight @ mean[kept])
    contract.up.zero_()  # any update is now part of the weight
