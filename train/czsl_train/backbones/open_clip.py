"""Image-text models from open_clip: CLIP, SigLIP, MobileCLIP, PE-Core, ConvNeXt and their kin."""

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
    image_text_layers,
    refuse_other_text,
    unsupported,
)
from czsl_train.backbones.timm import TimmVision
from czsl_train.config import TrainConfig
from czsl_train.run import WeightsSource

_RESIZE: dict[str, Resize] = {"shortest": "crop", "longest": "pad", "squash": "squash"}


class ClipVision(ImageEncoder):
    """open_clip's own ViT."""

    network: Any

    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        network, depths = self.network, []
        hidden = network._embeds(images)
        for index, block in enumerate(network.transformer.resblocks):
            hidden = block(hidden)
            if index in self.layers:
                depths.append(network.ln_post(hidden))
        return network._pool(hidden)[0] @ network.proj, depths

    def bare(self, images: Tensor) -> Tensor:
        return self.network(images)

    def blocks(self) -> list[nn.Module]:
        return list(self.network.transformer.resblocks)


class ClipTimmVision(TimmVision):
    """A timm network, and the head that takes it into text space."""

    @property
    def trunk(self) -> Any:
        return self.network.trunk

    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        last, depths = self.intermediates(images, with_last=True)
        return self.network.head(self.trunk.forward_head(last)), depths

    def blocks(self) -> list[nn.Module]:
        return self.stages()


class ClipText(AlignedTextEncoder):
    network: Any

    def __init__(self, model: Any, tokenizer: Any) -> None:
        is_custom = isinstance(model, open_clip.CustomTextCLIP)
        text = model.text if is_custom else model
        pooling = text.pool_type if is_custom else model.text_pool_type
        network = nn.Module()  # without the vision tower, which a plain CLIP holds beside these
        for name in ("token_embedding", "positional_embedding", "transformer", "ln_final", "text_projection"):
            setattr(network, name, getattr(text, name))
        layout = PromptLayout.of(lambda prompt: tokenizer([prompt])[0].tolist())
        super().__init__(network, layout, is_causal=text.attn_mask is not None, pools_end_token=pooling != "last")
        self._tokenizer = tokenizer
        self.width = model.embed_dim

    @property
    def token_embeddings(self) -> Tensor:
        return self.network.token_embedding.weight

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def run(self, tokens: Tensor, mask: Tensor | None, position: int) -> Tensor:
        network, projection = self.network, self.network.text_projection
        hidden = network.transformer(tokens + network.positional_embedding[: tokens.shape[1]], attn_mask=mask)
        pooled = network.ln_final(hidden[:, position])
        if projection is None:
            return pooled
        return projection(pooled) if isinstance(projection, nn.Linear) else pooled @ projection


def clip_name(name: str) -> str | None:
    """`name` as open_clip spells it, if it is one of its models. OpenAI writes ViT-B-16 as ViT-B/16."""
    model, colon, tag = name.partition(":")
    model = model.replace("/", "-")
    return model + colon + tag if model in open_clip.list_models() else None


def check_clip_config(name: str, model: Mapping[str, Any]) -> None:
    """Refuse an architecture that cannot be supported. `model` is open_clip's config of it."""
    vision, text = model.get("vision_cfg"), model.get("text_cfg")
    if vision is None or text is None or "multimodal_cfg" in model:
        raise unsupported(name, "it is not one image encoder and one text encoder")
    trunk = vision.get("timm_model_name") or ""
    if trunk.startswith("naflex") or (vision.get("timm_model_kwargs") or {}).get("use_naflex"):
        raise unsupported(name, "its images have no fixed size")
    if not trunk and (isinstance(vision.get("layers"), list) or vision.get("attentional_pool")):
        raise unsupported(name, "its image encoder is neither a plain ViT nor from timm")
    is_plain_text = (
        text.get("text_arch", "clip") == "clip"
        and text.get("pool_type", "argmax") in ("argmax", "eos", "last")
        and not any(text.get(key) for key in ("hf_model_name", "embed_cls", "variable_text", "tokenizer_mode"))
        and not (text.get("use_pad_mask") and text.get("no_causal_mask"))
    )
    if not is_plain_text:
        raise unsupported(name, "its text encoder is not open_clip's own transformer with a fixed context")


def load_named_clip(config: TrainConfig, pinned: Sequence[WeightsSource]) -> Backbone:
    """`NAME:TAG`, from open_clip's list of pretrained weights."""
    name, _, tag = str(clip_name(config.backbone)).partition(":")
    check_clip_config(name, open_clip.get_model_config(name))
    refuse_other_text(config)
    entry = open_clip.get_pretrained_cfg(name, tag)
    if not entry.get("hf_hub"):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise CzslError(f"Name the weights as --backbone {name}:TAG. open_clip has these tags for it: {tags}.")
    files = fetch(entry["hf_hub"].rpartition("/")[0], pinned, only=CLIP_CONFIG)
    return _load(
        config,
        files,
        name,
        # OpenAI's weights need QuickGELU, yet load without complaint into plain GELU.
        force_quick_gelu=entry.get("quick_gelu", False),
        force_preprocess_cfg={key: entry[key] for key in ("mean", "std", "interpolation", "resize_mode")},
        pretrained=str(files.weights),
    )


def load_clip_folder(config: TrainConfig, files: ModelFiles) -> Backbone:
    return _load(config, files, f"local-dir:{files.folder}")


def _load(config: TrainConfig, files: ModelFiles, name: str, **options: Any) -> Backbone:
    model = open_clip.create_model(name, force_image_size=config.image_size, require_pretrained=True, **options)
    preprocess = open_clip.get_model_preprocess_cfg(model)
    load_vision = _timm_vision if isinstance(model.visual, open_clip.timm_model.TimmModel) else _own_vision
    vision, is_whole = load_vision(config, model.visual, preprocess["mean"], preprocess["std"])
    resize = config.resize or _RESIZE[preprocess["resize_mode"]]
    return Backbone(
        vision=vision,
        text=ClipText(model, open_clip.get_tokenizer(name)),
        preprocessing=Preprocessing(model.visual.image_size[0], resize, preprocess["interpolation"]),
        aligned=is_whole,  # an earlier block's output is not in text space
        temperature=float(torch.exp(-model.logit_scale.detach())),
        sources=(files.source,),
    )


def _own_vision(config: TrainConfig, visual: Any, mean: list[float], std: list[float]) -> tuple[ImageEncoder, bool]:
    """The tower, and whether it keeps all of its blocks."""
    blocks = visual.transformer.resblocks
    depth = kept_depth(config.blocks, len(blocks))
    is_whole = depth == len(blocks)
    layers = image_text_layers(config, len(blocks))
    del blocks[depth:]
    return ClipVision(visual, mean, std, layers), is_whole


def _timm_vision(config: TrainConfig, visual: Any, mean: list[float], std: list[float]) -> tuple[ImageEncoder, bool]:
    """The tower, and whether it keeps all of its blocks."""
    strides = [stage["reduction"] for stage in visual.trunk.feature_info]
    layers = image_text_layers(config, len(strides), has_stages=len(set(strides)) > 1)
    if kept_depth(config.blocks, len(strides)) < len(strides):
        return TimmVision(visual.trunk, mean, std, layers), False
    return ClipTimmVision(visual, mean, std, layers), True
