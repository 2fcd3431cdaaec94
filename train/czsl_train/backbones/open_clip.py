"""Image-text models from open_clip: CLIP, SigLIP, MobileCLIP, PE-Core, ConvNeXt and others like them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import open_clip
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_core.images.preprocess import Preprocessing, Resize
from czsl_train.backbones.base import Backbone, ImageEncoder, kept_depth
from czsl_train.backbones.hub import CLIP_CONFIG, ModelFiles, fetch
from czsl_train.backbones.image_text import (
    AlignedTextEncoder,
    PromptLayout,
    check_no_text_settings,
    image_text_layers,
    unsupported_model,
)
from czsl_train.backbones.timm import TimmVision, stage_strides
from czsl_train.config import TrainConfig
from czsl_train.run import WeightsSource

# From open_clip's names to ours.
_RESIZE_MODES: dict[str, Resize] = {"shortest": "crop", "longest": "pad", "squash": "squash"}


class ClipVision(ImageEncoder):
    """open_clip's own ViT."""

    network: Any

    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Compute the embedding, and collect the outputs of `layers` after the final layer norm."""
        network = self.network
        outputs = []
        hidden = network._embeds(images)
        for index, block in enumerate(network.transformer.resblocks):
            hidden = block(hidden)
            if index in self.layers:
                outputs.append(network.ln_post(hidden))
        pooled, _ = network._pool(hidden)
        return pooled @ network.proj, outputs

    def bare(self, images: Tensor) -> Tensor:
        """Compute the embedding alone."""
        return self.network(images)

    def blocks(self) -> list[nn.Module]:
        """List all blocks, since the embedding depends on the last."""
        return list(self.network.transformer.resblocks)


class ClipTimmVision(TimmVision):
    """A timm network, and the head that projects it into text space."""

    @property
    def trunk(self) -> Any:
        """The timm model itself, without open_clip's head."""
        return self.network.trunk

    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Compute the embedding, and collect the outputs of `layers`."""
        last, outputs = self.intermediates(images, with_last=True)
        embedding = self.network.head(self.trunk.forward_head(last))
        return embedding, outputs

    def blocks(self) -> list[nn.Module]:
        """List all stages, since the embedding depends on the last."""
        return self.stages()


class ClipText(AlignedTextEncoder):
    """open_clip's own text transformer, taken from a whole open_clip `model`."""

    network: Any

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if isinstance(model, open_clip.CustomTextCLIP):
            text = model.text
            pooling = text.pool_type
        else:
            text = model
            pooling = model.text_pool_type

        network = nn.Module()  # without the image encoder, which a plain CLIP holds beside these
        for name in ("token_embedding", "positional_embedding", "transformer", "ln_final", "text_projection"):
            setattr(network, name, getattr(text, name))
        layout = PromptLayout.from_tokenizer(lambda prompt: tokenizer([prompt])[0].tolist())
        super().__init__(network, layout, is_causal=text.attn_mask is not None, pools_end_token=pooling != "last")
        self._tokenizer = tokenizer
        self.width = model.embed_dim

    @property
    def token_embeddings(self) -> Tensor:
        """The embedding table, [vocabulary, W]."""
        return self.network.token_embedding.weight

    def tokenize(self, text: str) -> list[int]:
        """Convert `text` to ids, without the start and end tokens."""
        return self._tokenizer.encode(text)

    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, pooled: Tensor | int) -> Tensor:
        """Run the transformer on `tokens` [N, L, W], and project its outputs at `pooled`."""
        network = self.network
        hidden = tokens + network.positional_embedding[positions]
        hidden = network.transformer(hidden, attn_mask=mask)
        outputs = network.ln_final(hidden[:, pooled])

        projection = network.text_projection
        if projection is None:
            return outputs
        if isinstance(projection, nn.Linear):
            return projection(outputs)
        return outputs @ projection


def clip_name(name: str) -> str | None:
    """Spell a model's name and any `:TAG` as open_clip does, or return None if it has no such model.

    OpenAI's spelling, such as ViT-B/16, is accepted.
    """
    model, colon, tag = name.partition(":")
    model = model.replace("/", "-")
    if model not in open_clip.list_models():
        return None
    return model + colon + tag


def check_clip_config(name: str, model_config: Mapping[str, Any]) -> None:
    """Refuse an open_clip architecture that is not supported."""
    vision = model_config.get("vision_cfg")
    text = model_config.get("text_cfg")
    if vision is None or text is None or "multimodal_cfg" in model_config:
        raise unsupported_model(name, "it is not one image encoder and one text encoder")

    timm_name = vision.get("timm_model_name") or ""
    timm_options = vision.get("timm_model_kwargs") or {}
    if timm_name.startswith("naflex") or timm_options.get("use_naflex"):
        raise unsupported_model(name, "its images have no fixed size")
    is_resnet = isinstance(vision.get("layers"), list)
    if not timm_name and (is_resnet or vision.get("attentional_pool")):
        raise unsupported_model(name, "its image encoder is neither a plain ViT nor from timm")

    is_plain_text = (
        text.get("text_arch", "clip") == "clip"
        and text.get("pool_type", "argmax") in ("argmax", "eos", "last")
        and not any(text.get(key) for key in ("hf_model_name", "embed_cls", "variable_text", "tokenizer_mode"))
        and not (text.get("use_pad_mask") and text.get("no_causal_mask"))
    )
    if not is_plain_text:
        raise unsupported_model(name, "its text encoder is not open_clip's own transformer with a fixed context")


def load_named_clip(config: TrainConfig, pinned: Sequence[WeightsSource]) -> Backbone:
    """Load the backbone `NAME:TAG` from open_clip's list of pretrained weights, downloading it if necessary."""
    name, _, tag = str(clip_name(config.backbone)).partition(":")
    check_clip_config(name, open_clip.get_model_config(name))
    check_no_text_settings(config)

    pretrained = open_clip.get_pretrained_cfg(name, tag)
    if not pretrained.get("hf_hub"):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise CzslError(f"Name the weights as --backbone {name}:TAG. open_clip has these tags for it: {tags}.")
    hub_id = pretrained["hf_hub"].rpartition("/")[0]  # the last part is a file name, or empty
    files = fetch(hub_id, pinned, only=CLIP_CONFIG)
    return _load(
        config,
        files,
        name,
        # OpenAI's weights need QuickGELU, yet load without complaint into plain GELU.
        force_quick_gelu=pretrained.get("quick_gelu", False),
        force_preprocess_cfg={key: pretrained[key] for key in ("mean", "std", "interpolation", "resize_mode")},
        pretrained=str(files.weights),
    )


def load_clip_folder(config: TrainConfig, files: ModelFiles) -> Backbone:
    """Load a model that its own open_clip_config.json describes."""
    # open_clip cannot pass on trust_remote_code=False, so transformers would offer to run a tokenizer's own code.
    for file in (files.folder / "tokenizer_config.json", files.folder / "config.json"):
        if file.is_file() and "auto_map" in json.loads(file.read_bytes()):
            raise unsupported_model(files.source.name, "it brings code of its own")
    return _load(config, files, f"local-dir:{files.folder}")


def _load(config: TrainConfig, files: ModelFiles, name: str, **options: Any) -> Backbone:
    model = open_clip.create_model(name, force_image_size=config.image_size, require_pretrained=True, **options)
    preprocessing = open_clip.get_model_preprocess_cfg(model)
    if isinstance(model.visual, open_clip.timm_model.TimmModel):
        vision, keeps_all_blocks = _wrap_timm(config, model.visual, preprocessing["mean"], preprocessing["std"])
    else:
        vision, keeps_all_blocks = _wrap_vit(config, model.visual, preprocessing["mean"], preprocessing["std"])
    resize = config.resize or _RESIZE_MODES[preprocessing["resize_mode"]]
    return Backbone(
        vision=vision,
        text=ClipText(model, open_clip.get_tokenizer(name)),
        preprocessing=Preprocessing(model.visual.image_size[0], resize, preprocessing["interpolation"]),
        aligned=keeps_all_blocks,  # an earlier block's output is not in text space
        temperature=float(torch.exp(-model.logit_scale.detach())),
        sources=(files.source,),
    )


def _wrap_vit(config: TrainConfig, visual: Any, mean: list[float], std: list[float]) -> tuple[ImageEncoder, bool]:
    """Make an image encoder of open_clip's own ViT, and tell whether it keeps all of its blocks."""
    blocks = visual.transformer.resblocks
    full_depth = len(blocks)
    depth = kept_depth(config.blocks, full_depth)
    layers = image_text_layers(config, full_depth)
    del blocks[depth:]
    return ClipVision(visual, mean, std, layers), depth == full_depth


def _wrap_timm(config: TrainConfig, visual: Any, mean: list[float], std: list[float]) -> tuple[ImageEncoder, bool]:
    """Make an image encoder of a timm network and its head, and tell whether it keeps all of its blocks."""
    strides = stage_strides(visual.trunk)
    full_depth = len(strides)
    layers = image_text_layers(config, full_depth, has_stages=len(set(strides)) > 1)
    if kept_depth(config.blocks, full_depth) < full_depth:
        return TimmVision(visual.trunk, mean, std, layers), False
    return ClipTimmVision(visual, mean, std, layers), True
