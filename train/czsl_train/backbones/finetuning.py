"""Fine-tunes the last blocks of the image encoder, directly or through LoRA."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from czsl_core.errors import CzslError
from czsl_train.backbones.base import ImageEncoder
from czsl_train.config import TrainConfig


class LowRank(nn.Module):
    """LoRA's W + B A (Hu et al., 2021). It acts on the weight itself, so it fits fused attention weights too.

    Args:
        rows: The number of rows of W.
        columns: The number of its columns.
        rank: The rank of the update.
    """

    def __init__(self, rows: int, columns: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, columns) / math.sqrt(columns))
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, weight: Tensor) -> Tensor:
        """Add the update to the pretrained `weight`."""
        return weight + self.up @ self.down


def adapt(encoder: ImageEncoder, config: TrainConfig) -> None:
    """Make the image encoder's last blocks trainable, in place.

    Args:
        encoder: The frozen image encoder.
        config: The settings `adapt`, `adapt_layers` and `lora_rank` say how.

    Raises:
        CzslError: If the encoder has too few blocks, or no linear layer for LoRA.
    """
    if config.adapt == "none":
        return
    blocks = encoder.blocks()
    if config.adapt_layers > len(blocks):
        raise CzslError(f"adapt_layers is {config.adapt_layers}, but the image encoder has only {len(blocks)} blocks.")
    last_blocks = nn.ModuleList(blocks[-config.adapt_layers :])  # 0 takes them all
    if config.adapt == "unfreeze":
        last_blocks.requires_grad_(True)
        return

    matrices = _weight_matrices(last_blocks)
    if not matrices:
        raise CzslError(f"LoRA needs linear layers, which {config.backbone} lacks. Set adapt to unfreeze.")
    for module, name, weight in matrices:
        rows, columns = weight.shape
        parametrize.register_parametrization(module, name, LowRank(rows, columns, config.lora_rank))


def merge(encoder: ImageEncoder) -> None:
    """Fold LoRA into the weights and freeze them, which restores the pretrained architecture and its latency.

    Args:
        encoder: The image encoder, with or without LoRA. It is changed in place.
    """
    for module in list(encoder.modules()):
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)
    encoder.requires_grad_(False)


def _weight_matrices(blocks: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Find each two-dimensional weight, with the module that owns it and its name there."""
    matrices: list[tuple[nn.Module, str, Tensor]] = []
    for module in blocks.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 2 and name.endswith("weight"):
                matrices.append((module, name, weight))
    return matrices
