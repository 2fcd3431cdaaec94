"""Fine-tunes the image encoder: its last blocks, directly or through LoRA, or a little of every layer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from czsl_core.errors import CzslError
from czsl_train.adaptation.positions import is_position_embedding
from czsl_train.backbones.base import ImageEncoder
from czsl_train.config import TrainConfig


class LowRank(nn.Module):
    """LoRA's W + B A (Hu et al., 2021). It acts on the weight itself, so it fits fused attention weights too."""

    def __init__(self, rows: int, columns: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, columns) / math.sqrt(columns))
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, weight: Tensor) -> Tensor:
        """Add the update to the pretrained `weight`."""
        return weight + self.up @ self.down


class LowRankLinear(nn.Linear):
    """A linear layer that takes over the weights of `layer`, with LoRA beside it.

    Unlike `LowRank`, it needs no gradient of W, which saves a third of a step.
    """

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        update = LowRank(layer.out_features, layer.in_features, rank)
        self.down = update.down
        self.up = update.up

    def forward(self, values: Tensor) -> Tensor:
        """Apply the layer and its update to `values` [..., in_features]."""
        return super().forward(values) + functional.linear(functional.linear(values, self.down), self.up)

    def merged(self) -> nn.Linear:
        """Return a plain layer that computes the same."""
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight = nn.Parameter(self.weight + self.up @ self.down)
        layer.bias = self.bias
        return layer


def adapt(encoder: ImageEncoder, config: TrainConfig) -> None:
    """Make part of the image encoder trainable, in place, as the setting `adapt` says."""
    if config.adapt == "none":
        return
    if config.adapt == "lora-all":
        _adapt_every_layer(encoder, config.lora_rank)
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
    """Fold any LoRA into the weights and freeze them, in place, which restores the original architecture and speed."""
    for module in list(encoder.modules()):
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)
    for name, module in list(encoder.named_modules()):
        if isinstance(module, LowRankLinear):
            encoder.set_submodule(name, module.merged())
    encoder.requires_grad_(False)


def _adapt_every_layer(encoder: ImageEncoder, rank: int) -> None:
    """Train the position embeddings, the biases and the norms, and LoRA beside each linear layer."""
    for name, parameter in encoder.named_parameters():
        parameter.requires_grad_(parameter.ndim == 1 or is_position_embedding(name, parameter))
    for name, module in list(encoder.named_modules()):
        if type(module) is nn.Linear:  # torch's own attention has a subclass, whose forward it never calls
            encoder.set_submodule(name, LowRankLinear(module, rank))


def _weight_matrices(blocks: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Find each two-dimensional weight, with the module that owns it and its name there."""
    matrices: list[tuple[nn.Module, str, Tensor]] = []
    for module in blocks.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 2 and name.endswith("weight"):
                matrices.append((module, name, weight))
    return matrices
