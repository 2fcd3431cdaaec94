"""Sets training up, from the start or from a run, and writes the run after every epoch."""

import dataclasses
import time
from pathlib import Path

import numpy as np
import torch

from czsl_core.dataset import Dataset, Split
from czsl_core.errors import CzslError
from czsl_core.files import StrPath
from czsl_core.images import Framing
from czsl_core.progress import log
from czsl_core.readers import load_dataset
from czsl_core.vocabulary import Array, union
from czsl_train.config import TrainConfig
from czsl_train.devices import choose_device
from czsl_train.features import FeatureSource
from czsl_train.loop import Trainer
from czsl_train.methods.base import Method
from czsl_train.methods.registry import find_method, read_code
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Epoch, Run, RunRecord, Task, Validation, write_run
from czsl_train.team import Team
from czsl_train.towers import load_backbone
from czsl_train.words import word_similarities

# These say where and how fast, and not what is learned.
_FREE_ON_RESUME = ("device", "cache_gb", "text_chunk")


def train_run(data: StrPath, out: StrPath, config: TrainConfig | None, resume: bool, force: bool) -> Epoch:
    folder, team = Path(out), Team.from_environment()
    previous = Run.open(folder) if resume and RUN_FORMAT.matches(folder) else None
    if previous is None:
        RUN_FORMAT.check_target(folder, force)
    # `updated` also checks the types of a config made in Python.
    config = (config or (previous.record.config if previous else TrainConfig())).updated({})
    code = previous.record.method_code if previous else read_code(config.method)
    if previous and code and Path(config.method.rpartition(":")[0]).is_file() and read_code(config.method) != code:
        raise CzslError(f"{folder} was started with other code for {config.method}. Restore it, or train a new run.")
    method, device = find_method(config.method, code), choose_device(config.device, team.local_rank)
    dataset = load_dataset(data, pairs_suffice=not method.trains)
    if method.trains:
        dataset.split("train"), dataset.split("val")  # before any download, see that the photos are there

    team.join(device)
    with team.one_first():
        model, record = _prepare(dataset, config, method, code, previous)
    if len(set(team.gather(len(record.history)))) > 1:
        raise CzslError(f"The machines see different runs in {folder}. Resume from a folder that all share.")
    if record.finished:
        log.info("%s has already finished its %d epochs", folder, record.config.epochs)
        return record.best
    try:
        model.place(device)
        if method.trains:
            return _train(folder, model, record, dataset, previous, team)
        if team.rank == 0:
            record = _store_untrained(folder, model, record, dataset)
        return team.from_first(record).best
    except torch.OutOfMemoryError as error:
        raise CzslError(
            f"{device} ran out of memory. Lower the setting text_chunk, or lower batch_size and raise accumulate."
        ) from error


def _train(folder: Path, model: Model, record: RunRecord, dataset: Dataset, previous: Run | None, team: Team) -> Epoch:
    config, train, val = record.config, dataset.splits["train"], dataset.splits["val"]
    where = f"{team.size} {model.device.type} processes" if team.size > 1 else model.device
    log.info("Training on %s: %d photos of %d pairs", where, len(train.paths), len(train.pairs))
    model.method.announce()
    trainer = Trainer(model, config, train, val, team)
    if previous:
        trainer.restore(previous.resume_state())
        weights, validation = previous.weights(), previous.validation()
        pixels = validation.pixels
    else:
        trainer.fit_standardisers()
        pixels = _sample_photos(val, record.framing, config.keep_photos)

    for number in range(len(record.history) + 1, config.epochs + 1):
        start = time.perf_counter()
        losses = trainer.train_epoch(number)
        queries, metrics = trainer.validate()
        epoch = team.from_first(Epoch.of(number, losses, metrics, time.perf_counter() - start))
        record = dataclasses.replace(record, history=(*record.history, epoch))
        if record.best is epoch:
            weights, validation = model.weights(), Validation(queries, val.labels, pixels)
        if metrics.reason and number == 1:
            log.warning("In validation %s, so the best epoch is chosen by pair accuracy.", metrics.reason)
        if team.rank == 0:
            write_run(folder, record, weights, model.task, validation, trainer.state())
        _log_epoch(epoch, record)
    team.wait()
    return record.best


def _store_untrained(folder: Path, model: Model, record: RunRecord, dataset: Dataset) -> RunRecord:
    """Validation photos, if there are any, serve only to calibrate the bias."""
    val = dataset.split("val") if dataset.splits["val"].paths else dataset.splits["val"]
    features, start, metrics = FeatureSource(model, record.config), time.perf_counter(), None
    features.prepare((), val.paths)
    queries = features.queries(val.paths)
    if val.paths:
        metrics = model.freeze(union(model.task.seen_pairs, val.pairs)).sweep(queries, val.labels).metrics()
    record = dataclasses.replace(record, history=(Epoch.of(1, {}, metrics, time.perf_counter() - start),))
    validation = Validation(queries, val.labels, _sample_photos(val, record.framing, record.config.keep_photos))
    write_run(folder, record, model.weights(), model.task, validation, {})
    return record


def _prepare(
    dataset: Dataset, config: TrainConfig, method: type[Method], code: str | None, previous: Run | None
) -> tuple[Model, RunRecord]:
    backbone, config = load_backbone(config, previous.record.towers if previous else ())
    filled = {name: value for name, value in method.defaults(backbone.aligned).items() if getattr(config, name) is None}
    config = config.updated(filled if method.trains else {**filled, "epochs": 1})
    record = RunRecord(config, dataset.vocabulary, backbone.framing, backbone.sources, code, dataset.fingerprint(), ())
    if previous:
        _check_same(record, previous)
        record, task = dataclasses.replace(record, history=previous.record.history), previous.task()
    else:
        known = union(*(split.pairs for split in dataset.splits.values()))
        similarities = word_similarities(str(config.word_vectors), dataset.vocabulary, backbone.text)
        task = Task(dataset.splits["train"].pairs, known, *similarities)
    torch.manual_seed(config.seed)
    return Model(backbone, record, task), record


def _check_same(record: RunRecord, previous: Run) -> None:
    if record.data_fingerprint != previous.record.data_fingerprint:
        raise CzslError(f"{previous.folder} was trained on other photos or labels. Resume it with those.")
    for name, value in vars(record.config).items():
        before = getattr(previous.record.config, name)
        if value != before and name not in _FREE_ON_RESUME:
            raise CzslError(
                f"{previous.folder} was started with {name} = {before}, not {value}. "
                "Resume it with the same settings, or train a new run."
            )


def _sample_photos(split: Split, framing: Framing, count: int) -> Array:
    chosen = np.random.default_rng(0).permutation(len(split.paths))[:count]
    pixels = np.array([framing.load(split.paths[i]) for i in chosen], dtype=np.uint8)
    return pixels.reshape(-1, framing.size, framing.size, 3)


def _log_epoch(epoch: Epoch, record: RunRecord) -> None:
    measure, value = ("accuracy", epoch.merit) if epoch.auc is None else ("AUC", epoch.auc)
    log.info(
        "Epoch %d/%d: loss %.3f, validation %s %.1f, %.0f s%s",
        *(epoch.epoch, record.config.epochs, sum(epoch.losses.values()), measure, 100 * value, epoch.seconds),
        " (best so far)" if record.best is epoch else "",
    )
