"""Vision towers from timm."""

import json
from typing import Any

import timm
import timm.utils
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_train.backbones.base import ImageEncoder, choose_layers, kept_depth, spread_layers
from czsl_train.backbones.hub import ModelFiles
from czsl_train.config import TrainConfig


class TimmVision(ImageEncoder):
    network: Any

    @property
    def trunk(self) -> Any:
        """timm's own model."""
        return self.network

    def read(self, images: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        return None, self.intermediates(images, with_last=False)[1]

    def intermediates(self, images: Tensor, with_last: bool) -> tuple[Tensor | None, list[Tensor]]:
        """The input of the trunk's head, if it is asked for, and each depth in `layers`."""
        options = {"indices": list(self.layers), "norm": True, "stop_early": not with_last}
        has_prefix = bool(getattr(self.trunk, "num_prefix_tokens", 0))
        if has_prefix:
            options |= {"output_fmt": "NLC", "return_prefix_tokens": True}
        found = self.trunk.forward_intermediates(images, intermediates_only=not with_last, **options)
        last, depths = found if with_last else (None, found)
        if has_prefix:
            depths = [torch.cat([prefix[:, :1], patches], dim=1) for patches, prefix in depths]
        return last, depths

    def bare(self, images: Tensor) -> Tensor:
        return self.network(images)

    def blocks(self) -> list[nn.Module]:
        return self.stages()[: self.layers[-1] + 1]

    def stages(self) -> list[nn.Module]:
        return [self.trunk.get_submodule(stage["module"]) for stage in self.trunk.feature_info]

    def fold_branches(self) -> None:
        timm.utils.reparameterize_model(self.network, inplace=True)


def timm_hub_id(name: str) -> str | None:
    """Where timm keeps the weights of a bare name such as `resnet50.a1_in1k`."""
    if "/" in name or not timm.is_model(name):
        return None
    entry = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    return entry.hf_hub_id if entry else None


def load_timm_vision(config: TrainConfig, files: ModelFiles) -> tuple[ImageEncoder, int]:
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
