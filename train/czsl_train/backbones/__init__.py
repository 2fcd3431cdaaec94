"""From a `--backbone` name to its two towers."""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from czsl_core.errors import CzslError, first_line
from czsl_core.images.preprocess import Preprocessing
from czsl_train.backbones.base import Backbone, TextEncoder
from czsl_train.backbones.hf import HuggingFaceText, load_hugging_face_vision, read_preprocessing
from czsl_train.backbones.hf_image_text import check_image_text_config, has_two_towers, load_image_text
from czsl_train.backbones.hub import CLIP_CONFIG, ModelFiles, fetch
from czsl_train.backbones.image_text import refuse_other_text
from czsl_train.backbones.open_clip import check_clip_config, clip_name, load_clip_folder, load_named_clip
from czsl_train.backbones.timm import load_timm_vision, timm_hub_id
from czsl_train.backbones.token_merging import merge_tokens
from czsl_train.config import TrainConfig
from czsl_train.run import WeightsSource

_SMALL = "timm/resnet18.a1_in1k"
# For towers that were not trained with a text tower of their own.
_TEXT_TOWER, _TEXT_LAYERS, _TEMPERATURE = "sentence-transformers/all-MiniLM-L6-v2", 1, 0.05


def load_backbone(config: TrainConfig, pinned: Sequence[WeightsSource] = ()) -> tuple[Backbone, TrainConfig]:
    """The towers, and `config` with the backbone's choices filled in. `pinned` are a run's own weights."""
    try:
        backbone, config = _load(config, pinned)
    except CzslError:
        raise
    except Exception as error:  # three libraries, each with its own errors for a damaged model
        raise CzslError(
            f"The backbone {config.backbone} cannot be loaded: {first_line(error)}. "
            "Check its files, and the image size."
        ) from error
    if backbone.aligned and config.width not in (None, backbone.text.width):
        raise CzslError(f"This backbone's embeddings are {backbone.text.width} wide. Remove the setting width.")
    if config.text_tuning == "residual" and config.width not in (None, backbone.text.width):
        raise CzslError(f"Offsets are as wide as the text tower, {backbone.text.width}. Remove the setting width.")
    backbone.vision.token_grid = config.token_grid
    merge_tokens(backbone.vision, config.merge_before, backbone.preprocessing.size)
    backbone = dataclasses.replace(
        backbone, preprocessing=dataclasses.replace(backbone.preprocessing, fast_decode=config.fast_decode)
    )
    return backbone, dataclasses.replace(
        config,
        backbone=_absolute(config.backbone),
        image_size=backbone.preprocessing.size,
        resize=backbone.preprocessing.resize,
        layers=backbone.vision.layers,
        width=config.width or backbone.text.width,
        temperature=config.temperature or backbone.temperature,
    )


def _absolute(name: str) -> str:
    is_folder = name != "small" and not clip_name(name) and not timm_hub_id(name) and Path(name).is_dir()
    return str(Path(name).resolve()) if is_folder else name


def _load(config: TrainConfig, pinned: Sequence[WeightsSource]) -> tuple[Backbone, TrainConfig]:
    name = config.backbone
    if clip_name(name):
        return load_named_clip(config, pinned), config
    if name == "small":
        name = _SMALL
    name = timm_hub_id(name) or _plain(name)
    if "/" not in name and not Path(name).is_dir():
        raise CzslError(
            f"There is no backbone '{name}'. Use small, a hub id ({TrainConfig.backbone}), "
            "an open_clip name with its tag (ViT-B-16:openai), a timm name or a folder."
        )
    files = fetch(name, pinned, check=partial(_check_backbone, config))
    if _is_image_text(files.config):
        return _load_image_text(config, files), config
    vision, size = (load_timm_vision if _is_timm(files.config) else load_hugging_face_vision)(config, files)
    text, text_sources, config = _load_text_tower(config, pinned)
    preprocessing = Preprocessing(size, config.resize or "squash")
    return Backbone(vision, text, preprocessing, False, _TEMPERATURE, (files.source, *text_sources)), config


def _load_text_tower(
    config: TrainConfig, pinned: Sequence[WeightsSource]
) -> tuple[TextEncoder, tuple[WeightsSource, ...], TrainConfig]:
    """For a vision tower that has none of its own."""
    name = _plain(config.text_tower or _TEXT_TOWER)
    whole = TrainConfig(backbone=name)
    files = None if clip_name(name) else fetch(name, pinned, check=partial(_check_image_text, whole))
    if files is not None and not _is_image_text(files.config):
        layers = config.text_layers or _TEXT_LAYERS
        config = dataclasses.replace(config, text_tower=files.source.name, text_layers=layers)
        return HuggingFaceText(files, layers), (files.source,), config
    if config.text_layers is not None:
        raise CzslError("The whole of an image-text model's text tower runs. Remove the setting text_layers.")
    model = load_named_clip(whole, pinned) if files is None else _load_image_text(whole, files)
    return model.text, model.sources, dataclasses.replace(config, text_tower=_absolute(name))


def _load_image_text(config: TrainConfig, files: ModelFiles) -> Backbone:
    return (load_clip_folder if files.config.name == CLIP_CONFIG else load_image_text)(config, files)


def _check_backbone(config: TrainConfig, file: Path) -> None:
    """Refuse what cannot be supported, from the model's config `file`."""
    _check_image_text(config, file)
    if not _is_image_text(file) and not _is_timm(file):
        read_preprocessing(config.backbone, file.parent)


def _check_image_text(config: TrainConfig, file: Path) -> None:
    if not _is_image_text(file):
        return
    stored = json.loads(file.read_bytes())
    if file.name == CLIP_CONFIG:
        check_clip_config(config.backbone, stored["model_cfg"])
    else:
        check_image_text_config(config.backbone, stored)
    refuse_other_text(config)


def _is_image_text(file: Path) -> bool:
    return file.name == CLIP_CONFIG or has_two_towers(json.loads(file.read_bytes()))


def _is_timm(file: Path) -> bool:
    return "architecture" in json.loads(file.read_bytes())


def _plain(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("local-dir:")
