"""Sets training up, from the start or from a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from czsl_core.data import load_for_training
from czsl_core.data.dataset import Dataset
from czsl_core.data.splitting import Holdout
from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_core.vocabulary import union
from czsl_train.backbones import load_backbone
from czsl_train.backbones.text_cache import TextEmbeddings
from czsl_train.config import TrainConfig, default_config
from czsl_train.devices import choose_device
from czsl_train.label_text import check_descriptions, descriptions_in, phrases_of, with_descriptions
from czsl_train.methods.base import Method
from czsl_train.methods.registry import find_method, read_code
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Epoch, Run, RunRecord, Task, short_checksums
from czsl_train.training.distributed import Distributed
from czsl_train.training.fit import check_resumable, run_epochs
from czsl_train.training.losses import Supervised
from czsl_train.word_vectors import word_similarities


def train_run(
    data: StrPath, out: StrPath, config: TrainConfig | None, holdout: Holdout | None, resume: bool, force: bool
) -> Epoch:
    folder, team = Path(out), Distributed.from_environment()
    previous = Run.to_resume(folder) if resume else None
    if previous is None:
        RUN_FORMAT.check_target(folder, force)
    # `updated` also checks the types of a config made in Python.
    config = (config or (previous.record.config if previous else default_config(data))).updated({})
    code = previous.record.method_code if previous else read_code(config.method)
    if previous and code and Path(config.method.rpartition(":")[0]).is_file() and read_code(config.method) != code:
        raise CzslError(f"{folder} was started with other code for {config.method}. Restore it, or train a new run.")
    method, device = find_method(config.method, code), choose_device(config.device, team.local_rank)
    dataset = load_for_training(data, holdout, config.seed, pairs_suffice=not method.trains)
    config = with_descriptions(config, dataset.descriptions)
    check_descriptions(dataset.vocabulary, descriptions_in(config))
    if method.trains:
        dataset.split("train"), dataset.split("val")  # before any download, see that the photos are there
        _warn_of_faults(dataset)

    team.join(device)
    with team.main_process_first():
        model, record = _prepare(dataset, config, method, code, previous)
    objective = (lambda: Supervised(model, dataset.splits["train"])) if method.trains else None
    val = dataset.split("val") if dataset.splits["val"].paths else dataset.splits["val"]
    return run_epochs(folder, model, record, objective, val, previous, team, device)


def _warn_of_faults(dataset: Dataset) -> None:
    """Those that show without reading a photo."""
    if untrained := [name for _, name in dataset.untrained_names()]:
        log.warning("No training photo has %s, so little can be learned of it.", ", ".join(map(repr, untrained[:10])))
    paths = [path for split in dataset.splits.values() for path in split.paths]
    if repeats := len(paths) - len(set(paths)):
        log.warning("%d photos are listed again with another label or split. czsl-export check names them.", repeats)


def _prepare(
    dataset: Dataset, config: TrainConfig, method: type[Method], code: str | None, previous: Run | None
) -> tuple[Model, RunRecord]:
    if previous:  # its own choices stand, whatever the defaults have become since
        config = config.updated(_for_unset(config, vars(previous.record.config)))
        backbone, config = load_backbone(config, previous.record.towers)
    else:
        backbone, loaded = load_backbone(config)
        defaults = Method.defaults(backbone.aligned) | method.defaults(backbone.aligned)
        config = loaded.updated(_for_unset(config, defaults))
        backbone.vision.token_grid = config.token_grid
    if not method.trains:
        config = config.updated({"epochs": 1})
    record = RunRecord(
        config, dataset.vocabulary, backbone.preprocessing, backbone.sources, code, dataset.fingerprint(), ()
    )
    if previous:
        record, task = check_resumable(record, previous), previous.task()
    else:
        known = union(*(split.pairs for split in dataset.splits.values()))
        phrases, embeddings = phrases_of(dataset.vocabulary, config), TextEmbeddings(backbone, config)
        similarities = word_similarities(str(config.word_vectors), phrases, embeddings)
        train = dataset.splits["train"]
        task = Task(train.pairs, known, *similarities, short_checksums(train.paths if method.trains else ()))
    torch.manual_seed(config.seed)
    return Model(backbone, record, task), record


def _for_unset(config: TrainConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose settings are None."""
    return {name: value for name, value in values.items() if getattr(config, name) is None}
