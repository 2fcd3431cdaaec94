"""Finds a tower's files: in a folder, in the Hugging Face cache, or else on the hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from czsl_core.errors import CzslError, first_line
from czsl_core.files import sha256
from czsl_core.progress import log
from czsl_train.run import TowerSource

CLIP_CONFIG, CONFIG = "open_clip_config.json", "config.json"
# For each kind of config, its weights in order of preference.
_WEIGHTS = {
    CLIP_CONFIG: ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
    CONFIG: ("model.safetensors", "pytorch_model.bin"),
}
_ANSWER_SECONDS = 8
_SMALL_FILES = ["*.json", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelFiles:
    source: TowerSource
    config: Path
    weights: Path

    @property
    def folder(self) -> Path:
        return self.config.parent


def fetch(name: str, pinned: Sequence[TowerSource]) -> ModelFiles:
    """`name` is a folder or a hub id. If it is among `pinned`, only those very weights are accepted."""
    expected = next((source for source in pinned if source.name == name), None)
    revision = None
    if Path(name).is_dir():
        folder = Path(name).resolve()
        name = str(folder)
    elif name.count("/") == 1 and not name.startswith(("/", ".", "~")):
        folder = _snapshot(name, expected.revision if expected else None)
        revision = folder.name
    else:
        raise CzslError(f"There is no model at '{name}'. Give a folder, or a hub id such as owner/model.")
    found = _find(folder)
    if found is None:
        forms = ", or ".join(f"{config} with {weights[0]}" for config, weights in _WEIGHTS.items())
        raise CzslError(f"{name} holds no model. It needs {forms}.")
    source = TowerSource(name, revision, sha256(*found))
    if expected and source.checksum != expected.checksum:
        raise CzslError(
            f"{name} is not the model that this run was trained with: its checksum differs. "
            "Restore the original files, or train again."
        )
    return ModelFiles(source, *found)


def _find(folder: Path) -> tuple[Path, Path] | None:
    for config, names in _WEIGHTS.items():
        if (folder / config).is_file():
            return next(((folder / config, folder / n) for n in names if (folder / n).is_file()), None)
    return None


def _snapshot(repo: str, revision: str | None) -> Path:
    try:
        for config in _WEIGHTS:
            cached = huggingface_hub.try_to_load_from_cache(repo, config, revision=revision)
            if isinstance(cached, str) and _find(Path(cached).parent):
                return Path(cached).parent
        log.info("Downloading %s", repo)
        huggingface_hub.model_info(repo, revision=revision, timeout=_ANSWER_SECONDS)  # the download would wait for ever
        # The weights come last, so that having them means having everything.
        folder = Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES))
        for weights in _WEIGHTS[CLIP_CONFIG if (folder / CLIP_CONFIG).is_file() else CONFIG]:
            if not _find(folder):
                huggingface_hub.snapshot_download(repo, revision=folder.name, allow_patterns=[weights])
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        advice = (
            "This run needs it: connect to the network, or copy it into the Hugging Face cache."
            if revision
            else "Check the name and the network, give a local folder instead, or use --backbone small."
        )
        raise CzslError(f"{repo} could not be downloaded: {first_line(error)}. {advice}") from error
    return folder
