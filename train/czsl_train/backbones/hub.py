"""Finds a tower's files: in a folder, in the Hugging Face cache, or else on the hub."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from czsl_core.errors import CzslError, first_line
from czsl_core.io.files import sha256
from czsl_core.log import log
from czsl_train.run import WeightsSource

CLIP_CONFIG, CONFIG = "open_clip_config.json", "config.json"
# For each kind of config, its weights in order of preference.
_WEIGHTS = {
    CLIP_CONFIG: ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
    CONFIG: ("model.safetensors", "pytorch_model.bin"),
}
_ANSWER_SECONDS = 8
_SMALL_FILES = (".json", ".txt", ".model")


@dataclass(frozen=True)
class ModelFiles:
    source: WeightsSource
    config: Path
    weights: Path

    @property
    def folder(self) -> Path:
        return self.config.parent


def fetch(
    name: str,
    pinned: Sequence[WeightsSource],
    *,
    only: str | None = None,
    check: Callable[[Path], None] = lambda config: None,
) -> ModelFiles:
    """`name` is a folder or a hub id. If it is among `pinned`, only those very weights are accepted.

    A repository may hold one model for two libraries, and `only` names the config file of the one to take.
    `check` is given the config file before any weights are downloaded or read, and may refuse the model.
    """
    expected = next((source for source in pinned if source.name == name), None)
    only = only or (expected.config_file if expected else None)
    configs = [only] if only else list(_WEIGHTS)
    revision = None
    if Path(name).is_dir():
        folder = Path(name).resolve()
        name = str(folder)
    elif name.count("/") == 1 and not name.startswith(("/", ".", "~")):
        folder = _snapshot(name, expected.revision if expected else None, configs, check)
        revision = folder.name
    else:
        raise CzslError(f"There is no model at '{name}'. Give a folder, or a hub id such as owner/model.")
    config = _find_config(folder, configs)
    weights = config and _find_weights(config)
    if config is None or weights is None:
        raise _no_model(name, configs)
    check(config)
    source = WeightsSource(name, revision, sha256(config, weights), config.name)
    if expected and source.checksum != expected.checksum:
        raise CzslError(
            f"{name} is not the model that this run was trained with: its checksum differs. "
            "Restore the original files, or train again."
        )
    return ModelFiles(expected or source, config, weights)


def _find_config(folder: Path, configs: Sequence[str]) -> Path | None:
    return next((folder / name for name in configs if (folder / name).is_file()), None)


def _find_weights(config: Path) -> Path | None:
    return next(filter(Path.is_file, map(config.with_name, _WEIGHTS[config.name])), None)


def _snapshot(repo: str, revision: str | None, configs: Sequence[str], check: Callable[[Path], None]) -> Path:
    with _downloading(repo, revision):
        for name in configs:
            cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
            config = _find_config(Path(cached).parent, configs) if isinstance(cached, str) else None
            if config and _find_weights(config):
                return config.parent
        log.info("Downloading %s", repo)
        # Files are fetched by name, since a mirror may not serve the tree that snapshot_download lists.
        info = huggingface_hub.model_info(repo, revision=revision, timeout=_ANSWER_SECONDS)
        files = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
        config_name = next((name for name in configs if name in files), None)
        if config_name is None:
            raise _no_model(repo, configs)
        config = Path(huggingface_hub.hf_hub_download(repo, config_name, revision=revision))
        commit = config.parent.name
        for file in files:
            if file.endswith(_SMALL_FILES):
                huggingface_hub.hf_hub_download(repo, file, revision=commit)
    check(config)
    # The weights come last, so that having them means having everything.
    if weights := next((file for file in _WEIGHTS[config_name] if file in files), None):
        with _downloading(repo, revision):
            huggingface_hub.hf_hub_download(repo, weights, revision=commit)
    return config.parent


def _no_model(name: str, configs: Sequence[str]) -> CzslError:
    forms = ", or ".join(f"{file} with {_WEIGHTS[file][0]}" for file in configs)
    return CzslError(f"{name} holds no model. It needs {forms}.")


@contextlib.contextmanager
def _downloading(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except CzslError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        advice = (
            "This run needs it: connect to the network, or copy it into the Hugging Face cache."
            if revision
            else "Check the name and the network, give a local folder instead, or use --backbone small."
        )
        raise CzslError(f"{repo} could not be downloaded: {first_line(error)}. {advice}") from error
