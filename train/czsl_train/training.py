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
from czsl_train.loop import Trainer
from czsl_train.methods import find_method
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Epoch, Run, RunRecord, Task, Validation, write_run
from czsl_train.towers import load_backbone
from czsl_train.words import word_similarities

# These say where and how fast, and not what is learned.
_FREE_ON_RESUME = ("device", "cache_gb")


def train_run(data: StrPath, out: StrPath, config: TrainConfig | None, resume: bool, force: bool) -> Epoch:
    folder, dataset = Path(out), load_dataset(data)
    previous = Run.open(folder) if resume and RUN_FORMAT.matches(folder) else None
    if previous is None:
        RUN_FORMAT.check_target(folder, force)
        if resume:
            log.info("%s holds no run yet, so training starts from the beginning", folder)
    train, val = dataset.split("train"), dataset.split("val")
    model, record = _prepare(dataset, config or (previous.record.config if previous else TrainConfig()), previous)
    config = record.config
    if record.finished:
        log.info("%s has already finished its %d epochs", folder, config.epochs)
        return record.best

    model.place(choose_device(config.device))
    log.info("Training on %s: %d photos of %d pairs", model.device, len(train.paths), len(train.pairs))
    model.method.announce()
    trainer = Trainer(model, config, train, val)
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
        seconds = time.perf_counter() - start
        epoch = Epoch(number, losses, metrics.auc, metrics.exact_auc, metrics.best_hm, metrics.pair_accuracy, seconds)
        record = dataclasses.replace(record, history=(*record.history, epoch))
        if record.best is epoch:
            weights, validation = model.weights(), Validation(queries, val.labels, pixels)
        if metrics.reason and number == 1:
            log.warning("In validation %s, so the best epoch is chosen by pair accuracy.", metrics.reason)
        write_run(folder, record, weights, model.task, validation, trainer.state())
        _log_epoch(epoch, record)
    return record.best


def _prepare(dataset: Dataset, config: TrainConfig, previous: Run | None) -> tuple[Model, RunRecord]:
    config = config.updated({})  # checks the types of a config made in Python
    find_method(config.method)
    choose_device(config.device)
    backbone, config = load_backbone(config, previous.record.towers if previous else ())
    record = RunRecord(config, dataset.vocabulary, backbone.framing, backbone.sources, dataset.fingerprint(), ())
    if previous:
        _check_same(record, previous)
        record, task = dataclasses.replace(record, history=previous.record.history), previous.task()
    else:
        known = union(*(split.pairs for split in dataset.splits.values()))
        similarities = word_similarities(config.word_vectors, dataset.vocabulary, backbone.text)
        task = Task(dataset.splits["train"].pairs, known, *similarities)
    torch.manual_seed(config.seed)
    return Model(backbone, config, dataset.vocabulary, task), record


def _check_same(record: RunRecord, previous: Run) -> None:
    if record.data_fingerprint != previous.record.data_fingerprint:
        raise CzslError(f"{previous.folder} was trained on other photos or labels. Resume it with those.")
    for name, value in vars(record.config).items():
        before = getattr(previous.record.config, name)
        if value != before and name not in _FREE_ON_RESUME:
            raise CzslError(
                f"{previous.folder} was started with {name} = {before}, not {value}. "
                "Resume it without that setting, or train a new run."
            )


def _sample_photos(split: Split, framing: Framing, count: int) -> Array:
    chosen = np.random.default_rng(0).permutation(len(split.paths))[:count]
    pixels = np.array([framing.load(split.paths[i]) for i in chosen], dtype=np.uint8)
    return pixels.reshape(-1, framing.size, framing.size, 3)


def _log_epoch(epoch: Epoch, record: RunRecord) -> None:
    measure, value = ("accuracy", epoch.pair_accuracy) if epoch.auc is None else ("AUC", epoch.auc)
    log.info(
        "Epoch %d/%d: loss %.3f, validation %s %.1f, %.0f s%s",
        *(epoch.epoch, record.config.epochs, sum(epoch.losses.values()), measure, 100 * value, epoch.seconds),
        " (best so far)" if record.best is epoch else "",
    )
