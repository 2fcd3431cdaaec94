"""Vision and text towers from the transformers library."""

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
from czsl_train.backbones.base import ImageEncoder, TextEncoder, between, choose_layers, kept_depth, spread_layers
from czsl_train.backbones.hub import ModelFiles
from czsl_train.config import TrainConfig

_DEFAULT_SIZE = 224

# While it is being exported, transformers gives "sdpa" a mask that hides nothing. That wastes time, and TensorRT
# then fails to build fp16 attention. Under a name of its own, the same function gets no such mask.
_ATTENTION = "czsl_unmasked"
transformers.AttentionInterface.register(_ATTENTION, transformers.AttentionInterface()["sdpa"])


class HuggingFaceVision(ImageEncoder):
    network: Any

    def read(self, images: Tensor) -> tuple[None, list[Tensor]]:
        # The first hidden state is the stem's, before any block.
        hidden = self._run(images, output_hidden_states=True).hidden_states[1:]
        norm = getattr(self.network, "layernorm", None)
        if norm is None or hidden[0].ndim != 3 or hidden[0].shape[2] != hidden[-1].shape[2]:
            return None, [hidden[layer] for layer in self.layers]
        return None, [norm(hidden[layer]) for layer in self.layers]

    def bare(self, images: Tensor) -> Tensor:
        return self._run(images).last_hidden_state

    def blocks(self) -> list[nn.Module]:
        return list(_block_list(self.network))[: self.layers[-1] + 1]

    def _run(self, images: Tensor, **options: bool) -> Any:
        if "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters:
            options["interpolate_pos_encoding"] = bool(images.shape[-1] != self.network.config.image_size)
        return self.network(pixel_values=images, **options)


class HuggingFaceText(TextEncoder):
    """A BERT-like encoder, pooled by the mean as sentence-transformers does."""

    network: Any

    def __init__(self, files: ModelFiles, layers: int) -> None:
        depth = json.loads(files.config.read_bytes()).get("num_hidden_layers", layers)
        if layers > depth:
            raise CzslError(f"text_layers is {layers}, but {files.source.name} has only {depth}.")
        super().__init__(load_pretrained(files, num_hidden_layers=layers))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder)
        self._ends = self._tokenizer("")["input_ids"]
        if len(self._ends) != 2:
            raise CzslError(f"{files.source.name} is not a BERT-like text encoder. Choose another text_tower.")
        self.width = self.network.config.hidden_size

    def embed(self, text: str) -> Tensor:
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return self.network.get_input_embeddings().weight[ids]

    def encode(self, prompts: Tensor) -> Tensor:
        start, end = self.network.get_input_embeddings().weight[self._ends]
        return self.network(inputs_embeds=between(start, prompts, end)).last_hidden_state.mean(dim=1)


def read_preprocessing(name: str, folder: Path) -> dict[str, Any]:
    """A vision model's settings for its input."""
    file = folder / "preprocessor_config.json"
    preprocess = json.loads(file.read_bytes()) if file.is_file() else {}
    if not {"image_mean", "image_std"} <= preprocess.keys():
        raise CzslError(f"{name} is not a vision model with image_mean and image_std in {file.name}.")
    return preprocess


def load_hugging_face_vision(config: TrainConfig, files: ModelFiles) -> tuple[ImageEncoder, int]:
    """The tower and its image size."""
    preprocess = read_preprocessing(files.source.name, files.folder)
    network = load_pretrained(files)
    if network.main_input_name != "pixel_values":
        raise CzslError(f"{files.source.name} is not a vision model. Choose another backbone.")
    if network.config._attn_implementation == "sdpa":
        network.set_attn_implementation(_ATTENTION)
    crop = preprocess.get("crop_size") or preprocess.get("size") or _DEFAULT_SIZE
    size = config.image_size or (crop if isinstance(crop, int) else next(iter(crop.values())))
    blocks = _block_list(network)
    del blocks[kept_depth(config.blocks, len(blocks)) :]
    tower = HuggingFaceVision(network, preprocess["image_mean"], preprocess["image_std"], ())
    hidden = tower._run(torch.zeros(1, 3, size, size), output_hidden_states=True).hidden_states[1:]
    default = spread_layers(len(hidden), has_stages=hidden[0].shape != hidden[-1].shape)
    tower.layers = choose_layers(config.layers, default, len(hidden))
    return tower, size


def _block_list(network: nn.Module) -> nn.ModuleList:
    return next(module for module in network.modules() if isinstance(module, nn.ModuleList))


def load_pretrained(files: ModelFiles, **options: Any) -> Any:
    with quiet():
        network, report = transformers.AutoModel.from_pretrained(
            files.folder, dtype=torch.float32, output_loading_info=True, **options
        )
    # transformers fills gaps with random weights. Only the pooler, which is never read, may be missing.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise CzslError(f"{files.weights} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
    return network


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the report on unused weights, since layers and classifiers are dropped on purpose."""
    logging = transformers.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
