"""Lets the last blocks of the vision tower learn, directly or through LoRA."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from czsl_core.errors import CzslError
from czsl_train.backbones.base import ImageEncoder
from czsl_train.config import TrainConfig


class LowRank(nn.Module):
    """W + B A (Hu et al., 2021). It acts on the weight itself, so it fits fused attention weights too."""

    def __init__(self, rows: int, columns: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, columns) / math.sqrt(columns))
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def adapt(tower: ImageEncoder, config: TrainConfig) -> None:
    if config.adapt == "none":
        return
    blocks = tower.blocks()
    if config.adapt_layers > len(blocks):
        raise CzslError(f"adapt_layers is {config.adapt_layers}, but the tower has only {len(blocks)}.")
    late = nn.ModuleList(blocks[-config.adapt_layers :])  # 0 takes them all
    if config.adapt == "unfreeze":
        late.requires_grad_(True)
        return
    matrices = [
        (module, name, weight)
        for module in late.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 2 and name.endswith("weight")
    ]
    if not matrices:
        raise CzslError(f"LoRA needs linear layers, which {config.backbone} lacks. Set adapt to unfreeze.")
    for module, name, weight in matrices:
        parametrize.register_parametrization(module, name, LowRank(weight.shape[0], weight.shape[1], config.lora_rank))


def merge(tower: ImageEncoder) -> None:
    """Fold LoRA into the weights, which leaves the pretrained architecture and its cost."""
    for module in list(tower.modules()):
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)
    tower.requires_grad_(False)
