"""open_clip's CLIP ViTs."""

from collections.abc import Sequence
from typing import Any

import open_clip
import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_core.images import Framing, Resize
from czsl_train.config import TrainConfig
from czsl_train.run import TowerSource
from czsl_train.towers.base import Backbone, TextTower, VisionTower, between, choose_layers, kept_depth
from czsl_train.towers.hub import ModelFiles, fetch

_RESIZE: dict[str, Resize] = {"shortest": "crop", "longest": "pad", "squash": "squash"}


class ClipVision(VisionTower):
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


class ClipText(TextTower):
    """The tower is causal, so positions after the end token change nothing and are never computed."""

    network: Any

    def __init__(self, model: Any, tokenizer: Any) -> None:
        network = nn.Module()
        for name in ("token_embedding", "positional_embedding", "transformer", "ln_final", "text_projection"):
            setattr(network, name, getattr(model, name))
        network.register_buffer("mask", model.attn_mask)
        super().__init__(network)
        self._tokenizer = tokenizer
        self.width = model.text_projection.shape[1]

    def embed(self, text: str) -> Tensor:
        return self.network.token_embedding.weight[self._tokenizer.encode(text)]

    def encode(self, prompts: Tensor) -> Tensor:
        network, table = self.network, self.network.token_embedding.weight
        hidden = between(table[self._tokenizer.sot_token_id], prompts, table[self._tokenizer.eot_token_id])
        length = hidden.shape[1]
        if length > len(network.positional_embedding):
            raise CzslError(f"A prompt has {length} tokens, and CLIP reads {len(network.mask)}. Shorten the labels.")
        hidden = network.transformer(
            hidden + network.positional_embedding[:length], attn_mask=network.mask[:length, :length]
        )
        return network.ln_final(hidden[:, -1]) @ network.text_projection


def is_clip_name(name: str) -> bool:
    return name.partition(":")[0] in open_clip.list_models()


def load_named_clip(config: TrainConfig, pinned: Sequence[TowerSource]) -> Backbone:
    """`NAME:TAG`, from open_clip's list of pretrained weights."""
    name, _, tag = config.backbone.partition(":")
    entry = open_clip.get_pretrained_cfg(name, tag)
    if not entry.get("hf_hub"):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise CzslError(f"Name the weights as --backbone {name}:TAG. open_clip has these tags for it: {tags}.")
    files = fetch(entry["hf_hub"].rpartition("/")[0], pinned)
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
    for setting in ("text_tower", "text_layers"):
        if getattr(config, setting) is not None:
            raise CzslError(f"A CLIP backbone uses the whole of its own text tower. Remove the setting {setting}.")
    model = open_clip.create_model(name, force_image_size=config.image_size, require_pretrained=True, **options)
    tokenizer = open_clip.get_tokenizer(name)
    if not _is_classic(model, tokenizer):
        raise CzslError(
            f"{config.backbone} is not a CLIP with a plain ViT and a causal text tower. "
            "Use one such as ViT-B-16:openai, or its vision tower alone from timm."
        )
    preprocess = open_clip.get_model_preprocess_cfg(model)
    blocks = model.visual.transformer.resblocks
    is_whole = kept_depth(config.blocks, len(blocks)) == len(blocks)
    del blocks[config.blocks or len(blocks) :]
    layers = choose_layers(config.layers, [-1], len(blocks))
    resize = config.resize or _RESIZE[preprocess["resize_mode"]]
    return Backbone(
        vision=ClipVision(model.visual, preprocess["mean"], preprocess["std"], layers),
        text=ClipText(model, tokenizer),
        framing=Framing(model.visual.image_size[0], resize, preprocess["interpolation"]),
        aligned=is_whole,  # an earlier block does not speak the text tower's language
        temperature=float(torch.exp(-model.logit_scale.detach())),
        sources=(files.source,),
    )


def _is_classic(model: Any, tokenizer: Any) -> bool:
    return (
        isinstance(model, open_clip.CLIP)
        and isinstance(model.visual, open_clip.transformer.VisionTransformer)
        and model.visual.attn_pool is None
        and isinstance(tokenizer, open_clip.SimpleTokenizer)
        and isinstance(model.text_projection, nn.Parameter)
        and model.attn_mask is not None
        and model.text_pool_type == "argmax"
    )
