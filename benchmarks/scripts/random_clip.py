"""An open_clip model with random weights, for measurements that must need no download."""

import json
from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors.torch import save_file


def save_untrained_clip(folder: Path, config: dict[str, Any]) -> Path:
    """Write a model of the open_clip architecture `config` as a folder that `--backbone` takes, and return `folder`.

    It seeds torch's global generator, so the random weights are the same every time.
    """
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    architecture = open_clip.CustomTextCLIP if config.get("custom_text") else open_clip.CLIP
    arguments = {key: value for key, value in config.items() if key != "custom_text"}
    model = architecture(**arguments)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder
