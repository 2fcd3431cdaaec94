"""Vision models from timm."""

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
    """Any timm model that has `forward_intermediates`, whether a CNN or a transformer."""

    network: Any

    @property
    def trunk(self) -> Any:
        """The timm model itself."""
        return self.network

    def read(self, images: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        """Collect the outputs of `layers`. The blocks after the last of them do not run."""
        _, outputs = self.intermediates(images, with_last=False)
        return None, outputs

    def bare(self, images: Tensor) -> Tensor:
        """Run the whole network."""
        return self.network(images)

    def blocks(self) -> list[nn.Module]:
        """List the stages up to the last of `layers`."""
        return self.stages()[: self.layers[-1] + 1]

    def fold_branches(self) -> None:
        """Reparameterize the network for inference, if it has such branches."""
        timm.utils.reparameterize_model(self.network, inplace=True)

    def intermediates(self, images: Tensor, with_last: bool) -> tuple[Tensor | None, list[Tensor]]:
        """Run the trunk on normalised `images`, and return the input of its head and the outputs of `layers`.

        Without `with_last`, the trunk stops after the last of `layers`, and the head's input is None.
        """
        options = {"indices": list(self.layers), "norm": True, "stop_early": not with_last}
        has_prefix = bool(getattr(self.trunk, "num_prefix_tokens", 0))
        if has_prefix:
            options |= {"output_fmt": "NLC", "return_prefix_tokens": True}

        if with_last:
            last, outputs = self.trunk.forward_intermediates(images, intermediates_only=False, **options)
        else:
            last = None
            outputs = self.trunk.forward_intermediates(images, intermediates_only=True, **options)

        if has_prefix:  # keep the class token, and drop any register tokens
            outputs = [torch.cat([prefix[:, :1], patches], dim=1) for patches, prefix in outputs]
        return last, outputs

    def stages(self) -> list[nn.Module]:
        """List the modules whose outputs timm offers as features: all of a CNN's stages, or a transformer's blocks."""
        return [self.trunk.get_submodule(stage["module"]) for stage in self.trunk.feature_info]


def load_timm_vision(config: TrainConfig, files: ModelFiles) -> tuple[ImageEncoder, int]:
    """Load a timm model as an image encoder, and return it with its image size."""
    model_config = json.loads(files.config.read_bytes())
    preprocessing = model_config.get("pretrained_cfg", model_config)
    size = config.image_size or preprocessing["input_size"][-1]
    options = {"img_size": size} if preprocessing.get("fixed_input_size") else {}
    network = timm.create_model(f"local-dir:{files.folder}", pretrained=True, num_classes=0, **options)
    if not hasattr(network, "forward_intermediates"):
        raise CzslError(f"timm gives no access to the tokens of {config.backbone}. Choose another backbone.")

    strides = stage_strides(network)
    depth = kept_depth(config.blocks, len(strides))
    has_stages = len(set(strides[:depth])) > 1
    layers = choose_layers(config.layers, spread_layers(depth, has_stages), depth)
    return TimmVision(network, preprocessing["mean"], preprocessing["std"], layers), size


def timm_hub_id(name: str) -> str | None:
    """Find the hub id for a timm name such as `resnet50.a1_in1k`, or None if timm has no such weights on the hub."""
    if "/" in name or not timm.is_model(name):
        return None
    pretrained = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    return pretrained.hf_hub_id if pretrained else None


def stage_strides(network: Any) -> list[int]:
    """List by how much each timm stage's output is smaller than the image. A plain ViT's strides are all the same."""
    return [stage["reduction"] for stage in network.feature_info]
