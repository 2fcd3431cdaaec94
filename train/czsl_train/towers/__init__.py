"""From a `--backbone` name to its two towers."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from czsl_core.errors import CzslError, first_line
from czsl_core.images import Framing
from czsl_train.config import TrainConfig
from czsl_train.run import TowerSource
from czsl_train.towers.base import Backbone
from czsl_train.towers.clip import is_clip_name, load_clip_folder, load_named_clip
from czsl_train.towers.hub import CLIP_CONFIG, fetch
from czsl_train.towers.hugging_face import HuggingFaceText, load_hugging_face_vision
from czsl_train.towers.merging import merge_tokens
from czsl_train.towers.timm_vision import load_timm_vision, timm_hub_id

_SMALL = "timm/resnet18.a1_in1k"
# For towers that were not trained with a text tower of their own.
_TEXT_TOWER, _TEXT_LAYERS, _TEMPERATURE = "sentence-transformers/all-MiniLM-L6-v2", 1, 0.05


def load_backbone(config: TrainConfig, pinned: Sequence[TowerSource] = ()) -> tuple[Backbone, TrainConfig]:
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
        raise CzslError(f"This CLIP's vectors are {backbone.text.width} wide. Remove the setting width.")
    backbone.vision.token_grid = config.token_grid
    merge_tokens(backbone.vision, config.merge_before, backbone.framing.size)
    backbone = dataclasses.replace(
        backbone, framing=dataclasses.replace(backbone.framing, fast_decode=config.fast_decode)
    )
    return backbone, dataclasses.replace(
        config,
        backbone=_absolute(config.backbone),
        image_size=backbone.framing.size,
        resize=backbone.framing.resize,
        layers=backbone.vision.layers,
        width=config.width or backbone.text.width,
        temperature=config.temperature or backbone.temperature,
    )


def _absolute(name: str) -> str:
    is_folder = name != "small" and not is_clip_name(name) and not timm_hub_id(name) and Path(name).is_dir()
    return str(Path(name).resolve()) if is_folder else name


def _load(config: TrainConfig, pinned: Sequence[TowerSource]) -> tuple[Backbone, TrainConfig]:
    name = config.backbone
    if is_clip_name(name):
        return load_named_clip(config, pinned), config
    if name == "small":
        name = _SMALL
    name = timm_hub_id(name) or _plain(name)
    if "/" not in name and not Path(name).is_dir():
        raise CzslError(
            f"There is no backbone '{name}'. Use small, an open_clip name with its tag (ViT-B-16:openai), "
            "a timm name, a hub id (facebook/dinov2-small) or a folder."
        )
    files = fetch(name, pinned)
    if files.config.name == CLIP_CONFIG:
        return load_clip_folder(config, files), config
    is_timm = "architecture" in json.loads(files.config.read_bytes())
    vision, size = (load_timm_vision if is_timm else load_hugging_face_vision)(config, files)
    framing, text_name = Framing(size, config.resize or "squash"), _plain(config.text_tower or _TEXT_TOWER)
    text_files = None if is_clip_name(text_name) else fetch(text_name, pinned)
    if text_files is None or text_files.config.name == CLIP_CONFIG:
        whole = TrainConfig(backbone=text_name)
        clip = load_named_clip(whole, pinned) if text_files is None else load_clip_folder(whole, text_files)
        if config.text_layers is not None:
            raise CzslError("The whole of a CLIP's text tower runs. Remove the setting text_layers.")
        backbone = Backbone(vision, clip.text, framing, False, _TEMPERATURE, (files.source, *clip.sources))
        return backbone, dataclasses.replace(config, text_tower=_absolute(text_name))
    text_layers = config.text_layers or _TEXT_LAYERS
    text = HuggingFaceText(text_files, text_layers)
    backbone = Backbone(vision, text, framing, False, _TEMPERATURE, (files.source, text_files.source))
    return backbone, dataclasses.replace(config, text_tower=text_files.source.name, text_layers=text_layers)


def _plain(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("local-dir:")
