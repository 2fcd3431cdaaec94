"""Loads the pretrained image encoder and text encoder that a `--backbone` name stands for.

Each family of backbones has one module:

    hf_image_text.py  SigLIP and CLIP from transformers (aligned)
    open_clip.py      CLIP, SigLIP, MobileCLIP, PE-Core and ConvNeXt from open_clip (aligned)
    timm.py           Vision models from timm
    hf.py             Vision models and BERT-like text encoders from transformers

A new checkpoint of one of these families needs no code: pass its hub id or its folder.

To add a family:

1. Write its module here, with a subclass of `base.ImageEncoder` that defines `read`, `bare` and `blocks`. `timm.py`
   is the shortest example. The encoder is exported to ONNX, so no shape in `read` may depend on the data.
2. Give the module a function that loads it from `(config, files)` and applies the settings `image_size`, `blocks`
   and `layers`. `hub.fetch` provides a model's top-level files and one file of weights. Add that file's name to
   `hub._WEIGHTS`.
   - A vision model returns its encoder and its image size, as `load_timm_vision` does. It is then paired with the
     text encoder that the setting `text_tower` names.
   - An image-text model also subclasses `image_text.AlignedTextEncoder` and returns a whole `base.Backbone`, as
     `load_image_text` does.
3. Call that function below, from `_load_image_encoder` or `_load_image_text`. Both recognise a family by the model's
   config file, and so does `_is_image_text`, which chooses between them. A family with names of its own, which are
   neither hub ids nor folders, is recognised wherever this module calls `clip_name` for open_clip's.
4. Let its config file pass `_check_backbone` and `_check_image_text`, which refuse unsupported models before their
   weights are downloaded. Name the family in the message of `unsupported_model`.
5. Add its library to the `train` extra in `pyproject.toml`, and to `_TRAIN_MODULES` in `czsl_core/errors.py`.
6. Test its embeddings against its own library's, on a tiny model with random weights. See tests/train/backbones.
"""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from czsl_core.errors import CzslError, first_line
from czsl_core.images.preprocess import Preprocessing
from czsl_core.threads import default_threads
from czsl_train.backbones.base import Backbone, ImageEncoder, TextEncoder
from czsl_train.backbones.hf import HuggingFaceText, load_hugging_face_vision, read_preprocessing
from czsl_train.backbones.hf_image_text import check_image_text_config, is_image_text_config, load_image_text
from czsl_train.backbones.hub import CLIP_CONFIG, ModelFiles, fetch
from czsl_train.backbones.image_text import check_no_text_settings
from czsl_train.backbones.open_clip import check_clip_config, clip_name, load_clip_folder, load_named_clip
from czsl_train.backbones.timm import load_timm_vision, timm_hub_id
from czsl_train.backbones.token_merging import merge_tokens
from czsl_train.config import TrainConfig
from czsl_train.run import WeightsSource

_SMALL_BACKBONE = "timm/resnet18.a1_in1k"

# For image encoders that were not trained with a text encoder of their own.
_DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_DEFAULT_TEXT_LAYERS = 1
_DEFAULT_TEMPERATURE = 0.05


def load_backbone(config: TrainConfig, pinned: Sequence[WeightsSource] = ()) -> tuple[Backbone, TrainConfig]:
    """Load the backbone, downloading it if necessary, and return it with its defaults filled into `config`.

    `config.backbone` is "small", a hub id, an open_clip name with its tag, a timm name or a folder. `pinned` lists the
    weights that a stored run was trained with, and other weights of the same name are refused.
    """
    # Every use of torch starts here. Its own default ignores a container's quota.
    torch.set_num_threads(min(torch.get_num_threads(), default_threads()))
    try:
        backbone, config = _load(config, pinned)
    except CzslError:
        raise
    except Exception as error:  # three libraries, each with its own errors for a damaged model
        raise CzslError(
            f"The backbone {config.backbone} cannot be loaded: {first_line(error)}. "
            "Check its files, and the image size."
        ) from error
    _check_width(config, backbone)
    if config.aspect_ratio != 1 and (config.merge_before or not backbone.vision.takes_any_aspect_ratio):
        raise CzslError("aspect_ratio needs SigLIP from transformers, without merge_before. Remove the setting.")

    backbone.text.space_before_words = config.space_before_words is not False
    backbone.vision.token_grid = config.token_grid
    merge_tokens(backbone.vision, config.merge_before, backbone.preprocessing.size)
    preprocessing = dataclasses.replace(
        backbone.preprocessing,
        fast_decode=config.fast_decode,
        fast_resize=config.fast_decode if config.fast_resize is None else config.fast_resize,
        to_srgb=config.to_srgb is not False,
        bit_depth=config.bit_depth,
    )
    backbone = dataclasses.replace(backbone, preprocessing=preprocessing)

    config = dataclasses.replace(
        config,
        backbone=_resolve_folder(config.backbone),
        image_size=preprocessing.size if preprocessing.width is None else config.image_size,
        resize=preprocessing.resize,
        fast_resize=preprocessing.fast_resize,
        to_srgb=preprocessing.to_srgb,
        space_before_words=backbone.text.space_before_words,
        layers=backbone.vision.layers,
        width=config.width or backbone.text.width,
        temperature=config.temperature or backbone.temperature,
    )
    return backbone, config


def _load(config: TrainConfig, pinned: Sequence[WeightsSource]) -> tuple[Backbone, TrainConfig]:
    """Find the backbone's family, first by its name and then by its config file, and load it."""
    if clip_name(config.backbone):
        return load_named_clip(config, pinned), config

    files = fetch(_hub_id_or_folder(config.backbone), pinned, check=partial(_check_backbone, config))
    if _is_image_text(files.config):
        return _load_image_text(config, files), config

    vision, image_size = _load_image_encoder(config, files)
    text, text_sources, config = _load_text_encoder(config, pinned)
    backbone = Backbone(
        vision=vision,
        text=text,
        preprocessing=Preprocessing(image_size, config.resize or "squash"),
        aligned=False,
        temperature=_DEFAULT_TEMPERATURE,
        sources=(files.source, *text_sources),
    )
    return backbone, config


def _load_image_text(config: TrainConfig, files: ModelFiles) -> Backbone:
    """Load a model that has both encoders."""
    if files.config.name == CLIP_CONFIG:
        return load_clip_folder(config, files)
    return load_image_text(config, files)


def _load_image_encoder(config: TrainConfig, files: ModelFiles) -> tuple[ImageEncoder, int]:
    """Load a vision model, and return it with its image size."""
    if _is_timm(files.config):
        return load_timm_vision(config, files)
    return load_hugging_face_vision(config, files)


def _load_text_encoder(
    config: TrainConfig, pinned: Sequence[WeightsSource]
) -> tuple[TextEncoder, tuple[WeightsSource, ...], TrainConfig]:
    """Load the text encoder for a vision model: a BERT-like model, or the text half of an image-text model."""
    name = _strip_scheme(config.text_tower or _DEFAULT_TEXT_ENCODER)
    text_model_config = TrainConfig(backbone=name)
    files = None
    if not clip_name(name):
        files = fetch(name, pinned, check=partial(_check_image_text, text_model_config))

    if files is not None and not _is_image_text(files.config):
        layers = config.text_layers or _DEFAULT_TEXT_LAYERS
        config = dataclasses.replace(config, text_tower=files.source.name, text_layers=layers)
        return HuggingFaceText(files, layers), (files.source,), config

    if config.text_layers is not None:
        raise CzslError(
            "An image-text model's text encoder always runs all its layers. Remove the setting text_layers."
        )
    if files is None:
        text_model = load_named_clip(text_model_config, pinned)
    else:
        text_model = _load_image_text(text_model_config, files)
    config = dataclasses.replace(config, text_tower=_resolve_folder(name))
    return text_model.text, text_model.sources, config


def _check_backbone(config: TrainConfig, config_file: Path) -> None:
    """Refuse an unsupported model by its config file, before its weights are downloaded."""
    _check_image_text(config, config_file)
    if not _is_image_text(config_file) and not _is_timm(config_file):
        read_preprocessing(config.backbone, config_file.parent)  # raises unless it is a vision model


def _check_image_text(config: TrainConfig, config_file: Path) -> None:
    """Refuse an unsupported image-text model. Any other kind of model passes."""
    if not _is_image_text(config_file):
        return
    model_config = json.loads(config_file.read_bytes())
    if config_file.name == CLIP_CONFIG:
        check_clip_config(config.backbone, model_config["model_cfg"])
    else:
        check_image_text_config(config.backbone, model_config)
    check_no_text_settings(config)


def _check_width(config: TrainConfig, backbone: Backbone) -> None:
    """Refuse a `width` other than the text encoder's, where no trained projection can bridge the two."""
    text_width = backbone.text.width
    if config.width in (None, text_width):
        return
    if backbone.aligned:
        raise CzslError(f"This backbone's embeddings have {text_width} dimensions. Remove the setting width.")
    if config.text_tuning == "residual":
        raise CzslError(f"Residual text tuning keeps the encoder's {text_width} dimensions. Remove the setting width.")


def _is_image_text(config_file: Path) -> bool:
    return config_file.name == CLIP_CONFIG or is_image_text_config(json.loads(config_file.read_bytes()))


def _is_timm(config_file: Path) -> bool:
    return "architecture" in json.loads(config_file.read_bytes())


def _hub_id_or_folder(name: str) -> str:
    """Translate "small", a timm name or a name with a scheme into what `fetch` takes."""
    if name == "small":
        name = _SMALL_BACKBONE
    name = timm_hub_id(name) or _strip_scheme(name)
    if "/" not in name and not Path(name).is_dir():
        raise CzslError(
            f"There is no backbone '{name}'. Use small, a hub id ({TrainConfig.backbone}), "
            "an open_clip name with its tag (ViT-B-16:openai), a timm name or a folder."
        )
    return name


def _resolve_folder(name: str) -> str:
    """Make a folder's path absolute, so that the run loads from any working directory. Other names stay as they are."""
    is_model_name = name == "small" or clip_name(name) or timm_hub_id(name)
    if not is_model_name and Path(name).is_dir():
        return str(Path(name).resolve())
    return name


def _strip_scheme(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("local-dir:")
