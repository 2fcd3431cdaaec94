"""Finds a pretrained model's files: in a folder, in the Hugging Face cache, or else on the hub."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from czsl_core.errors import CzslError, first_line
from czsl_core.io.files import sha256
from czsl_core.log import log
from czsl_train.run import WeightsSource

CLIP_CONFIG = "open_clip_config.json"
CONFIG = "config.json"
# For each kind of config file, the names of its weights. Both are in order of preference.
_WEIGHTS = {
    CLIP_CONFIG: ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
    CONFIG: ("model.safetensors", "pytorch_model.bin"),
}
# By a key of transformers' config: the files of which the model needs one.
_TOKENIZER = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")
_IMAGE_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_PREPROCESSING_FILES = {
    "text_config": _TOKENIZER,
    "vocab_size": _TOKENIZER,
    "vision_config": _IMAGE_PROCESSOR,
    "num_channels": _IMAGE_PROCESSOR,
}
# How long the hub may take to list a repository.
_ANSWER_SECONDS = 8
# Configs and tokenizers, which are all downloaded.
_SMALL_FILE_SUFFIXES = (".json", ".txt", ".model")


@dataclass(frozen=True)
class ModelFiles:
    """A pretrained model on disk.

    Attributes:
        source: What a run records, to find the same weights again.
        config: The config file, whose name tells which library loads the model.
    """

    source: WeightsSource
    config: Path
    weights: Path

    @property
    def folder(self) -> Path:
        """The folder that holds all the model's files."""
        return self.config.parent


def fetch(
    name: str,
    pinned: Sequence[WeightsSource],
    *,
    only: str | None = None,
    check: Callable[[Path], None] = lambda config: None,
) -> ModelFiles:
    """Locate the files of the folder or hub id `name`, and download them unless they are cached.

    If `name` is among a stored run's `pinned` weights, only that revision and checksum are accepted. `only` names the
    config file to take, since a repository may hold one model for two libraries. `check` is given that file before any
    weights are downloaded or read, and may raise to refuse the model.
    """
    expected = next((source for source in pinned if source.name == name), None)
    if not only and expected:
        only = expected.config_file
    config_names = [only] if only else list(_WEIGHTS)

    if Path(name).is_dir():
        folder = Path(name).resolve()
        name = str(folder)
        revision = None
    elif _is_hub_id(name):
        pinned_revision = expected.revision if expected else None
        cached = _find_cached(name, pinned_revision, config_names)
        folder = cached or _download(name, pinned_revision, config_names, check)
        revision = folder.name
    else:
        raise CzslError(f"There is no model at '{name}'. Give a folder, or a hub id such as owner/model.")

    config = _first_file(folder, config_names)
    weights = _find_weights(config) if config else None
    if config is None or weights is None:
        raise _no_model(name, config_names)
    check(config)

    source = WeightsSource(name, revision, sha256(config, weights), config.name)
    if expected and source.checksum != expected.checksum:
        raise CzslError(
            f"{name} is not the model that this run was trained with: its checksum differs. "
            "Restore the original files, or train again."
        )
    return ModelFiles(expected or source, config, weights)


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith(("/", ".", "~"))


def _first_file(folder: Path, names: Iterable[str]) -> Path | None:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    return None


def _find_weights(config: Path) -> Path | None:
    return _first_file(config.parent, _WEIGHTS[config.name])


def _find_cached(repo: str, revision: str | None, config_names: Sequence[str]) -> Path | None:
    """Find a snapshot in the Hugging Face cache that has a config file, its weights and what prepares its input."""
    with _explain_hub_errors(repo, revision):
        for name in config_names:
            cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
            if not isinstance(cached, str):
                continue
            snapshot = Path(cached).parent
            config = _first_file(snapshot, config_names)
            if config and _find_weights(config) and _has_preprocessing(config):
                return snapshot
    return None


def _has_preprocessing(config: Path) -> bool:
    """Tell whether a model has its tokenizer and image processor, which transformers' `AutoModel` does not download."""
    if config.name != CONFIG:
        return True
    try:
        keys = json.loads(config.read_bytes())
    except ValueError as error:
        raise CzslError(f"{config} is damaged. Delete it, and it is downloaded again.") from error
    needed = [names for key, names in _PREPROCESSING_FILES.items() if key in keys]
    return all(_first_file(config.parent, names) for names in needed)


def _download(repo: str, revision: str | None, config_names: Sequence[str], check: Callable[[Path], None]) -> Path:
    """Download a model into the Hugging Face cache, and return its snapshot's folder."""
    log.info("Downloading %s", repo)
    with _explain_hub_errors(repo, revision):
        # Files are fetched by name, since a mirror may not serve the tree that snapshot_download lists.
        info = huggingface_hub.model_info(repo, revision=revision, timeout=_ANSWER_SECONDS)
        files = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
        config_name = next((name for name in config_names if name in files), None)
        if config_name is None:
            raise _no_model(repo, config_names)
        config = Path(huggingface_hub.hf_hub_download(repo, config_name, revision=revision))
        commit = config.parent.name
        for file in files:
            if file.endswith(_SMALL_FILE_SUFFIXES):
                huggingface_hub.hf_hub_download(repo, file, revision=commit)
    check(config)

    # The weights come last, so that an interrupted download is continued.
    weights_name = next((name for name in _WEIGHTS[config_name] if name in files), None)
    if weights_name:
        with _explain_hub_errors(repo, revision):
            huggingface_hub.hf_hub_download(repo, weights_name, revision=commit)
    return config.parent


def _no_model(name: str, config_names: Sequence[str]) -> CzslError:
    alternatives = ", or ".join(f"{config} with {_WEIGHTS[config][0]}" for config in config_names)
    return CzslError(f"{name} holds no model. It needs {alternatives}.")


@contextlib.contextmanager
def _explain_hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except CzslError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        if revision:
            advice = "This run needs it: connect to the network, or copy it into the Hugging Face cache."
        else:
            advice = "Check the name and the network, or give a local folder instead."
        raise CzslError(f"{repo} could not be downloaded: {first_line(error)}. {advice}") from error
