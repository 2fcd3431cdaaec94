"""Vision towers from timm."""

import json
from typing import Any

import timm
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_train.config import TrainConfig
from czsl_train.towers.base import VisionTower, choose_layers, kept_depth, spread_layers
from czsl_train.towers.hub import ModelFiles


class TimmVision(VisionTower):
    network: Any

    def read(self, images: Tensor) -> tuple[None, list[Tensor]]:
        network = self.network
        options = {"indices": list(self.layers), "norm": True, "stop_early": True, "intermediates_only": True}
        if not getattr(network, "num_prefix_tokens", 0):
            return None, network.forward_intermediates(images, **options)
        depths = network.forward_intermediates(images, output_fmt="NLC", return_prefix_tokens=True, **options)
        return None, [torch.cat([prefix[:, :1], patches], dim=1) for patches, prefix in depths]

    def bare(self, images: Tensor) -> Tensor:
        return self.network(images)

    def blocks(self) -> list[nn.Module]:
        stages = list(self.network.feature_info)[: self.layers[-1] + 1]
        return [self.network.get_submodule(stage["module"]) for stage in stages]


def timm_hub_id(name: str) -> str | None:
    """Where timm keeps the weights of a bare name such as `resnet50.a1_in1k`."""
    if "/" in name or not timm.is_model(name):
        return None
    entry = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    return entry.hf_hub_id if entry else None


def load_timm_vision(config: TrainConfig, files: ModelFiles) -> tuple[VisionTower, int]:
    """The tower and its image size."""
    stored = json.loads(files.config.read_bytes())
    preprocess = stored.get("pretrained_cfg", stored)
    size = config.image_size or preprocess["input_size"][-1]
    options = {"img_size": size} if preprocess.get("fixed_input_size") else {}
    network = timm.create_model(f"local-dir:{files.folder}", pretrained=True, num_classes=0, **options)
    if not hasattr(network, "forward_intermediates"):
        raise CzslError(f"timm gives no access to the tokens of {config.backbone}. Choose another backbone.")
    strides = [stage["reduction"] for stage in network.feature_info]
    strides = strides[: kept_depth(config.blocks, len(strides))]
    default = spread_layers(len(strides), has_stages=len(set(strides)) > 1)
    layers = choose_layers(config.layers, default, len(strides))
    return TimmVision(network, preprocess["mean"], preprocess["std"], layers), size
