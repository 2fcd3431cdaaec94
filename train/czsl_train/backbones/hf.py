"""Vision models and BERT-like text encoders from Hugging Face's transformers library."""

import contextlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_train.backbones.base import ImageEncoder, TextEncoder, choose_layers, kept_depth, spread_layers
from czsl_train.backbones.hub import ModelFiles
from czsl_train.config import TrainConfig

_DEFAULT_IMAGE_SIZE = 224

# While it is being exported, transformers gives "sdpa" a mask that hides nothing. That wastes time, and TensorRT
# then fails to build fp16 attention. Under a name of its own, the same function gets no such mask.
_UNMASKED_ATTENTION = "czsl_unmasked"
transformers.AttentionInterface.register(_UNMASKED_ATTENTION, transformers.AttentionInterface()["sdpa"])


class HuggingFaceVision(ImageEncoder):
    """A vision model that has no text encoder of its own, such as ViT or DINOv2."""

    network: Any

    def read(self, images: Tensor) -> tuple[None, list[Tensor]]:
        """Collect the outputs of `layers`, after the final layer norm where that fits all of them."""
        hidden = self.block_outputs(images)
        norm = getattr(self.network, "layernorm", None)
        is_plain_vit = hidden[0].ndim == 3 and hidden[0].shape[2] == hidden[-1].shape[2]
        if norm is not None and is_plain_vit:
            return None, [norm(hidden[layer]) for layer in self.layers]
        return None, [hidden[layer] for layer in self.layers]

    def bare(self, images: Tensor) -> Tensor:
        """Compute the last hidden state."""
        return self._run(images).last_hidden_state

    def blocks(self) -> list[nn.Module]:
        """List the blocks up to the last of `layers`."""
        return list(_block_list(self.network))[: self.layers[-1] + 1]

    def block_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Run the network on normalised `images` [B, 3, height, width], and return every block's output."""
        # The first hidden state is the stem's, before any block.
        return self._run(images, output_hidden_states=True).hidden_states[1:]

    def _run(self, images: Tensor, **options: bool) -> Any:
        if "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters:
            options["interpolate_pos_encoding"] = bool(images.shape[-1] != self.network.config.image_size)
        return self.network(pixel_values=images, **options)


class HuggingFaceText(TextEncoder):
    """The first `layers` layers of a BERT-like encoder, pooled by the mean as sentence-transformers does."""

    network: Any

    def __init__(self, files: ModelFiles, layers: int) -> None:
        depth = json.loads(files.config.read_bytes()).get("num_hidden_layers", layers)
        if layers > depth:
            raise CzslError(f"text_layers is {layers}, but {files.source.name} has only {depth}.")
        super().__init__(load_pretrained(files, num_hidden_layers=layers))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        self._start_and_end_ids = self._tokenizer("")["input_ids"]
        if len(self._start_and_end_ids) != 2:
            raise CzslError(f"{files.source.name} is not a BERT-like text encoder. Choose another text_tower.")
        self.width = self.network.config.hidden_size

    def embed(self, text: str) -> Tensor:
        """Look up the token embeddings [L, W] of `text`."""
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return self.network.get_input_embeddings().weight[ids]

    def encode(self, prompts: Tensor) -> Tensor:
        """Put the start and end tokens around `prompts` [N, L, W], and average the last hidden state."""
        start, end = self.network.get_input_embeddings().weight[self._start_and_end_ids]
        count = len(prompts)
        tokens = torch.cat([start.expand(count, 1, -1), prompts, end.expand(count, 1, -1)], dim=1)
        return self.network(inputs_embeds=tokens).last_hidden_state.mean(dim=1)


def load_hugging_face_vision(config: TrainConfig, files: ModelFiles) -> tuple[ImageEncoder, int]:
    """Load a vision model as an image encoder, and return it with its image size."""
    if config.skip_blocks:  # its list of hidden states would lose their places
        raise CzslError("A vision model from transformers cannot skip blocks. Remove the setting skip_blocks.")
    preprocessing = read_preprocessing(files.source.name, files.folder)
    network = load_pretrained(files)
    if network.main_input_name != "pixel_values":
        raise CzslError(f"{files.source.name} is not a vision model. Choose another backbone.")
    if network.config._attn_implementation == "sdpa":
        network.set_attn_implementation(_UNMASKED_ATTENTION)
    size = config.image_size or _pretrained_image_size(preprocessing)

    blocks = _block_list(network)
    depth = kept_depth(config.blocks, len(blocks))
    del blocks[depth:]

    # Only a forward pass shows whether the network has stages, so the layers are chosen afterwards.
    encoder = HuggingFaceVision(network, preprocessing["image_mean"], preprocessing["image_std"], layers=())
    hidden = encoder.block_outputs(torch.zeros(1, 3, size, size))
    default_layers = spread_layers(len(hidden), has_stages=hidden[0].shape != hidden[-1].shape)
    encoder.layers = choose_layers(config.layers, default_layers, len(hidden))
    return encoder, size


def read_preprocessing(name: str, folder: Path) -> dict[str, Any]:
    """Read a vision model's preprocessor_config.json, which must hold `image_mean` and `image_std`."""
    file = folder / "preprocessor_config.json"
    preprocessing = json.loads(file.read_bytes()) if file.is_file() else {}
    if not {"image_mean", "image_std"} <= preprocessing.keys():
        raise CzslError(f"{name} is not a vision model with image_mean and image_std in {file.name}.")
    return preprocessing


def load_pretrained(files: ModelFiles, **options: Any) -> Any:
    """Load any transformers model in fp32. `options` override its config."""
    with quiet():
        network, report = transformers.AutoModel.from_pretrained(
            files.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
    # transformers fills gaps with random weights. Only the pooler, which is never read, may be missing.
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise CzslError(f"{files.weights} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
    return network


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars and its report on unused weights, since layers are dropped on purpose."""
    logging = transformers.logging
    previous_level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(previous_level)
        if had_progress_bars:
            logging.enable_progress_bar()


def _pretrained_image_size(preprocessing: dict[str, Any]) -> int:
    size = preprocessing.get("crop_size") or preprocessing.get("size") or _DEFAULT_IMAGE_SIZE
    if isinstance(size, int):
        return size
    return next(iter(size.values()))  # such as {"height": 224, "width": 224} or {"shortest_edge": 224}


def _block_list(network: nn.Module) -> nn.ModuleList:
    """Find the blocks, which each architecture names differently, as the network's first ModuleList."""
    return next(module for module in network.modules() if isinstance(module, nn.ModuleList))
