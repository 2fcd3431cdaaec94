"""Gives a ViT the shape of a pruned one, with fewer blocks and narrower MLPs.

Which channels stay is decided when training starts, in `training.channel_pruning`. The weights that the run stores
then give each MLP its width.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_train.adaptation.finetuning import LowRankLinear
from czsl_train.backbones.base import ImageEncoder
from czsl_train.config import TrainConfig


class _Skipped(nn.Module):
    """Takes the place of a block, so that the others keep their indices."""

    def forward(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return tokens


def prune(encoder: ImageEncoder, config: TrainConfig) -> None:
    """Skip blocks, in place, and have the run store the MLPs that will be narrowed."""
    if not config.skip_blocks and config.mlp_share == 1:
        return
    if not is_prunable(encoder):
        raise CzslError("Only a plain ViT can be pruned. Remove the settings skip_blocks and mlp_share.")
    if config.adapt != "lora-all":
        raise CzslError("A pruned image encoder must be trained in every layer. Set adapt to lora-all.")
    blocks = encoder.blocks()
    if not set(config.skip_blocks) < set(range(len(blocks))):
        raise CzslError(
            f"skip_blocks must list some of the blocks from 0 to {len(blocks) - 1}, not {list(config.skip_blocks)}."
        )

    names = {module: name for name, module in encoder.named_modules()}
    for index in config.skip_blocks:
        encoder.set_submodule(names[blocks[index]], _Skipped())
    if config.mlp_share < 1:
        for expand, contract in mlp_layers(encoder).values():
            encoder.pretrained_mlp_channels += expand.out_features
            encoder.changed_weights |= {f"{names[expand]}.weight", f"{names[contract]}.weight"}


def is_prunable(encoder: ImageEncoder) -> bool:
    """Tell whether an encoder merges no tokens, and each of its blocks is skipped or has a plain two-layer MLP."""
    kept = [block for block in encoder.blocks() if not isinstance(block, _Skipped)]
    return len(mlp_layers(encoder)) == len(kept) and not encoder.merge_before


def mlp_layers(encoder: ImageEncoder) -> dict[int, tuple[nn.Linear, nn.Linear]]:
    """Find the layer that expands and the one that contracts in each block's MLP, by the block's index.

    An MLP with any other weights, such as a gate or a norm, is left out.
    """
    found = {}
    for index, block in enumerate(encoder.blocks()):
        mlp = getattr(block, "mlp", nn.Identity())
        match [layer for layer in mlp.children() if list(layer.parameters())]:
            case [nn.Linear() as expand, nn.Linear() as contract] if expand.out_features == contract.in_features:
                found[index] = (expand, contract)
    return found


def resize_mlps(encoder: ImageEncoder, weights: Mapping[str, Array], prefix: str) -> None:
    """Give each MLP the width that it has in `weights`, whose names start with `prefix`, so that they can be loaded."""
    names = {module: name for name, module in encoder.named_modules()}
    for expand, contract in mlp_layers(encoder).values():
        weight = weights.get(f"{prefix}{names[expand]}.weight")
        if weight is not None and len(weight) != expand.out_features:
            keep_channels(expand, contract, torch.zeros(len(weight), dtype=torch.long))


def keep_channels(expand: nn.Linear, contract: nn.Linear, channels: Tensor) -> None:
    """Narrow an MLP with LoRA to these hidden `channels`. Its parameters stay the objects that an optimiser holds."""
    assert isinstance(expand, LowRankLinear)
    assert isinstance(contract, LowRankLinear)
    expand.out_features = contract.in_features = len(channels)
    for parameter in (expand.weight, expand.bias, expand.up):
        parameter.data = parameter.data[channels]
    for parameter in (contract.weight, contract.down):
        parameter.data = parameter.data[:, channels]
