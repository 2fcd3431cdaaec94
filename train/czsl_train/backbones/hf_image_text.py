"""Image-text models from the transformers library: SigLIP, SigLIP 2 at a fixed size, and CLIP."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from czsl_core.images.preprocess import Interpolation, Preprocessing
from czsl_train.backbones.base import Backbone, ImageEncoder, kept_depth
from czsl_train.backbones.hf import load_pretrained, quiet
from czsl_train.backbones.hub import ModelFiles
from czsl_train.backbones.image_text import AlignedTextEncoder, PromptLayout, image_text_layers, unsupported
from czsl_train.config import TrainConfig


class ProbeAttention(nn.Module):
    """SigLIP's pooling attention, reordered so that no token is projected.

    Its one query is a constant, so the key projection is applied to that, and the value projection after pooling.
    """

    probes: Tensor
    value: Tensor
    value_bias: Tensor

    def __init__(self, head: Any) -> None:
        super().__init__()
        attention = head.attention
        by_head = (attention.num_heads, attention.head_dim)
        query_weight, key_weight, value_weight = attention.in_proj_weight.detach().chunk(3)
        query_bias, _, value_bias = attention.in_proj_bias.detach().chunk(3)  # the softmax cancels the key's bias
        query = (query_weight @ head.probe.detach().flatten() + query_bias) / math.sqrt(attention.head_dim)
        self.register_buffer("probes", torch.einsum("hd,hdc->hc", query.view(by_head), key_weight.view(*by_head, -1)))
        self.register_buffer("value", value_weight.view(*by_head, -1).transpose(1, 2).contiguous())
        self.register_buffer("value_bias", value_bias.clone())
        self.out = attention.out_proj

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, N, C] to [B, C]."""
        weights = (self.probes @ tokens.transpose(1, 2)).softmax(dim=-1)  # [B, H, N]
        values = (weights @ tokens).transpose(0, 1) @ self.value  # [H, B, C / H]
        return self.out(values.transpose(0, 1).flatten(1) + self.value_bias)


class _Vision(ImageEncoder):
    network: Any

    def hidden_states(self, images: Tensor, stem_norm: nn.Module) -> tuple[Tensor, list[Tensor]]:
        """The last block's output and those of `layers`, each after the final normalisation."""
        vit, depths = self.network.vit, {}
        hidden = stem_norm(vit.embeddings(images, interpolate_pos_encoding=self.is_resized(images)))
        last = len(vit.encoder.layers) - 1
        for index, block in enumerate(vit.encoder.layers):
            hidden = block(hidden, None)
            if index in (*self.layers, last):
                depths[index] = vit.post_layernorm(hidden)
        return depths[last], [depths[index] for index in self.layers]

    def is_resized(self, images: Tensor) -> bool:
        return bool(images.shape[-1] != self.network.vit.config.image_size)

    def bare(self, images: Tensor) -> Tensor:
        return self.network.vit(pixel_values=images, interpolate_pos_encoding=self.is_resized(images)).pooler_output

    def blocks(self) -> list[nn.Module]:
        return list(self.network.vit.encoder.layers)


class SiglipVision(_Vision):
    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        last, depths = self.hidden_states(images, nn.Identity())
        head, pooled = self.network.vit.head, self.network.attention(last)
        return pooled + head.mlp(head.layernorm(pooled)), depths


class ClipVision(_Vision):
    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        last, depths = self.hidden_states(images, self.network.vit.pre_layrnorm)
        return self.network.projection(last[:, 0]), depths


class _Text(AlignedTextEncoder):
    network: Any

    def __init__(self, model: Any, tokenizer: Any, is_clip: bool) -> None:
        projection = model.text_projection if is_clip else model.text_model.head
        padding = {
            "padding": "max_length",
            "padding_side": "right",
            "max_length": model.config.text_config.max_position_embeddings,
        }
        layout = PromptLayout.of(lambda prompt: tokenizer(prompt, **padding)["input_ids"])
        network = nn.ModuleDict({"text": model.text_model, "projection": projection})
        super().__init__(network, layout, is_causal=is_clip, pools_end_token=is_clip)
        self._tokenizer = tokenizer
        self.width = projection.out_features

    @property
    def token_embeddings(self) -> Tensor:
        return self.network.text.embeddings.token_embedding.weight

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def run(self, tokens: Tensor, mask: Tensor | None, position: int) -> Tensor:
        text = self.network.text
        hidden = text.embeddings(inputs_embeds=tokens)
        for block in text.encoder.layers:
            hidden = block(hidden, None if mask is None else mask[None, None])
        return self.network.projection(text.final_layer_norm(hidden[:, position]))


def has_two_towers(stored: Mapping[str, Any]) -> bool:
    """`stored` is a model's config.json."""
    return "text_config" in stored or stored.get("model_type") in ("siglip", "clip")


def check_image_text_config(name: str, stored: Mapping[str, Any]) -> None:
    """Refuse an architecture that cannot be supported. SigLIP 2 at a fixed size has the type `siglip`."""
    kind = stored.get("model_type")
    if kind == "siglip2":
        raise unsupported(name, "its images have no fixed size")
    if kind not in ("siglip", "clip"):
        raise unsupported(name, f"its model type is {kind}, and not siglip or clip")
    if not stored.get("vision_config", {}).get("vision_use_head", True):
        raise unsupported(name, "it has no head that gives an image embedding")


def load_image_text(config: TrainConfig, files: ModelFiles) -> Backbone:
    with quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder)
        processor = transformers.AutoImageProcessor.from_pretrained(files.folder)
    model = load_pretrained(files)
    is_clip, vit = model.config.model_type == "clip", model.vision_model
    depth = kept_depth(config.blocks, len(vit.encoder.layers))
    is_whole = depth == len(vit.encoder.layers)
    reading = (processor.image_mean, processor.image_std, image_text_layers(config, len(vit.encoder.layers)))
    del vit.encoder.layers[depth:]
    vision: ImageEncoder
    if is_clip:
        vision = ClipVision(nn.ModuleDict({"vit": vit, "projection": model.visual_projection}), *reading)
    else:
        vision = SiglipVision(nn.ModuleDict({"vit": vit, "attention": ProbeAttention(vit.head)}), *reading)
    resize = config.resize or ("crop" if processor.do_center_crop else "squash")
    interpolation: Interpolation = "bilinear" if processor.resample == Image.Resampling.BILINEAR else "bicubic"
    return Backbone(
        vision=vision,
        text=_Text(model, tokenizer, is_clip),
        preprocessing=Preprocessing(config.image_size or vit.config.image_size, resize, interpolation),
        aligned=is_whole,  # an earlier block's output is not in text space
        temperature=float(torch.exp(-model.logit_scale.detach())),
        sources=(files.source,),
    )
