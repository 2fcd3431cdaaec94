"""Image-text models from the transformers library: SigLIP, SigLIP 2 at a fixed size, and CLIP."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from czsl_core.images.preprocess import Interpolation, Preprocessing
from czsl_train.adaptation.positions import nearest_positions, patch_grid
from czsl_train.backbones.base import Backbone, ImageEncoder, kept_depth
from czsl_train.backbones.hf import load_pretrained, quiet
from czsl_train.backbones.hub import ModelFiles
from czsl_train.backbones.image_text import AlignedTextEncoder, PromptLayout, image_text_layers, unsupported_model
from czsl_train.config import TrainConfig


class ProbeAttention(nn.Module):
    """The attention of a `SiglipMultiheadAttentionPoolingHead` with H heads, reordered so that no token is projected.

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

        query = query_weight @ head.probe.detach().flatten() + query_bias
        query = query / math.sqrt(attention.head_dim)
        probes = torch.einsum("hd,hdc->hc", query.view(by_head), key_weight.view(*by_head, -1))  # [H, C]
        value = value_weight.view(*by_head, -1).transpose(1, 2).contiguous()  # [H, C, C / H]

        self.register_buffer("probes", probes)
        self.register_buffer("value", value)
        self.register_buffer("value_bias", value_bias.clone())
        self.out = attention.out_proj

    def forward(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` [B, N, C] to [B, C]."""
        weights = (self.probes @ tokens.transpose(1, 2)).softmax(dim=-1)  # [B, H, N]
        pooled = (weights @ tokens).transpose(0, 1)  # [H, B, C]
        values = pooled @ self.value  # [H, B, C / H]
        return self.out(values.transpose(0, 1).flatten(1) + self.value_bias)


class _VisionTransformer(ImageEncoder):
    """What the image encoders of SigLIP and CLIP share. `network.vit` is transformers' own model."""

    network: Any

    def bare(self, images: Tensor) -> Tensor:
        """Compute transformers' own pooled output."""
        output = self.network.vit(pixel_values=images, interpolate_pos_encoding=self._is_resized(images))
        return output.pooler_output

    def blocks(self) -> list[nn.Module]:
        """List all blocks, since the embedding depends on the last."""
        return list(self.network.vit.encoder.layers)

    def _hidden_states(self, images: Tensor, stem_norm: nn.Module) -> tuple[Tensor, list[Tensor]]:
        """Compute the last block's output and those of `layers`, each after the final layer norm."""
        vit = self.network.vit
        hidden = vit.embeddings(images, interpolate_pos_encoding=self._is_resized(images))
        hidden = stem_norm(hidden)
        last = len(vit.encoder.layers) - 1
        outputs = {}
        for index, block in enumerate(vit.encoder.layers):
            hidden = block(hidden, None)
            if index in self.layers or index == last:
                outputs[index] = vit.post_layernorm(hidden)
        return outputs[last], [outputs[index] for index in self.layers]

    def _is_resized(self, images: Tensor) -> bool:
        return self.grid is None and bool(images.shape[-1] != self.network.vit.config.image_size)


class SiglipVision(_VisionTransformer):
    """SigLIP's image encoder."""

    takes_any_aspect_ratio = True

    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Compute the embedding by attention pooling, and collect the outputs of `layers`."""
        last, outputs = self._hidden_states(images, nn.Identity())
        head = self.network.vit.head
        pooled = self.network.attention(last)
        embedding = pooled + head.mlp(head.layernorm(pooled))
        return embedding, outputs


class ClipVision(_VisionTransformer):
    """CLIP's image encoder."""

    def read(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Compute the embedding from the class token, and collect the outputs of `layers`."""
        last, outputs = self._hidden_states(images, self.network.vit.pre_layrnorm)
        return self.network.projection(last[:, 0]), outputs


class _TextTransformer(AlignedTextEncoder):
    """The text encoder of CLIP, which is causal, or of SigLIP, which is not."""

    network: Any

    def __init__(self, model: Any, tokenizer: Any, is_clip: bool) -> None:
        context_length = model.config.text_config.max_position_embeddings

        def padded_ids(prompt: str) -> list[int]:
            return tokenizer(prompt, padding="max_length", padding_side="right", max_length=context_length)["input_ids"]

        projection = model.text_projection if is_clip else model.text_model.head
        network = nn.ModuleDict({"text": model.text_model, "projection": projection})
        super().__init__(network, PromptLayout.from_tokenizer(padded_ids), is_causal=is_clip, pools_end_token=is_clip)
        self._tokenizer = tokenizer
        self.width = projection.out_features

    @property
    def token_embeddings(self) -> Tensor:
        return self.network.text.embeddings.token_embedding.weight

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, pooled: Tensor | int) -> Tensor:
        text = self.network.text
        if mask is not None:
            mask = mask[None, None]  # the same for every prompt and every head
        hidden = tokens + text.embeddings.position_embedding(positions)
        for block in text.encoder.layers:
            hidden = block(hidden, mask)
        return self.network.projection(text.final_layer_norm(hidden[:, pooled]))


def is_image_text_config(model_config: Mapping[str, Any]) -> bool:
    """Tell from its config.json whether a transformers model is an image-text model, supported or not."""
    return "text_config" in model_config or model_config.get("model_type") in ("siglip", "clip")


def check_image_text_config(name: str, model_config: Mapping[str, Any]) -> None:
    """Refuse an image-text model whose config.json describes an architecture that is not supported."""
    model_type = model_config.get("model_type")
    if model_type == "siglip2":  # SigLIP 2 at a fixed size has the type `siglip`
        raise unsupported_model(name, "its images have no fixed size")
    if model_type not in ("siglip", "clip"):
        raise unsupported_model(name, f"its model type is {model_type}, and not siglip or clip")
    if not model_config.get("vision_config", {}).get("vision_use_head", True):
        raise unsupported_model(name, "it has no head that gives an image embedding")


def load_image_text(config: TrainConfig, files: ModelFiles) -> Backbone:
    """Load a SigLIP or CLIP model, which is aligned unless the setting `blocks` truncates it."""
    with quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(files.folder, trust_remote_code=False)
    model = load_pretrained(files)
    is_clip = model.config.model_type == "clip"

    vit = model.vision_model
    full_depth = len(vit.encoder.layers)
    depth = kept_depth(config.blocks, full_depth)
    layers = image_text_layers(config, full_depth)
    del vit.encoder.layers[depth:]
    size = config.image_size or vit.config.image_size
    takes_nearest = config.adapt == "lora-all" or (config.nearest_positions is not False and not is_clip)
    grid = None
    height, width = size, size
    if config.aspect_ratio != 1 or (takes_nearest and size != vit.config.image_size):
        patch = vit.embeddings.patch_size
        grid = patch_grid(size // patch, config.aspect_ratio)
        if grid[0] != grid[1]:
            height, width = grid[0] * patch, grid[1] * patch
        _resize_position_table(vit, grid, size)

    vision: ImageEncoder
    if is_clip:
        network = nn.ModuleDict({"vit": vit, "projection": model.visual_projection})
        vision = ClipVision(network, processor.image_mean, processor.image_std, layers)
    else:
        network = nn.ModuleDict({"vit": vit, "attention": ProbeAttention(vit.head)})
        vision = SiglipVision(network, processor.image_mean, processor.image_std, layers)
    vision.grid = grid

    resize = config.resize or ("crop" if processor.do_center_crop else "squash")
    interpolation: Interpolation = "bilinear" if processor.resample == Image.Resampling.BILINEAR else "bicubic"
    return Backbone(
        vision=vision,
        text=_TextTransformer(model, tokenizer, is_clip),
        preprocessing=Preprocessing(height, resize, interpolation, width=None if width == height else width),
        aligned=depth == full_depth,  # an earlier block's output is not in text space
        temperature=float(torch.exp(-model.logit_scale.detach())),
        sources=(files.source,),
    )


def _resize_position_table(vit: Any, grid: tuple[int, int], size: int) -> None:
    """Give each patch a position embedding of its own, where transformers would interpolate in every call."""
    embeddings = vit.embeddings
    side = math.isqrt(embeddings.num_patches)
    table = nearest_positions(embeddings.position_embedding.weight.detach(), (side, side), grid)
    embeddings.position_embedding = nn.Embedding.from_pretrained(table)
    embeddings.position_ids = torch.arange(len(table))[None]
    embeddings.image_size = size
    vit.config.image_size = size
