"""Takes a model through its epochs, and writes the run after each."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.formatting import percent
from czsl_core.images.preprocess import Preprocessing
from czsl_core.log import log
from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Epoch, Run, RunRecord, Validation, write_run
from czsl_train.training.distributed import Distributed
from czsl_train.training.features import FeatureSource
from czsl_train.training.losses import Objective
from czsl_train.training.signals import Interrupted, deferred_signals
from czsl_train.training.trainer import Trainer

# These say where and how fast, and not what is learned.
_FREE_ON_RESUME = ("device", "cache_gb", "text_chunk")


def run_epochs(
    folder: Path,
    model: Model,
    record: RunRecord,
    objective: Callable[[], Objective] | None,
    val: Split,
    previous: Run | None,
    team: Distributed,
    device: torch.device,
) -> Epoch:
    """Return the best epoch. `objective` is made once the model is on its device. Without one, nothing is trained."""
    if len(set(team.gather(len(record.history)))) > 1:
        raise CzslError(f"The machines see different runs in {folder}. Resume from a folder that all share.")
    if record.finished:
        log.info("%s has already finished its %d epochs", folder, record.config.epochs)
        return record.best
    try:
        model.place(device)
        if objective is not None:
            return _train(folder, model, record, objective(), val, previous, team)
        if team.rank == 0:
            record = _store_untrained(folder, model, record, val)
        return team.broadcast(record).best
    except torch.OutOfMemoryError as error:
        raise CzslError(
            f"{device} ran out of memory. Lower the setting text_chunk, or lower batch_size and raise accumulate."
        ) from error


def check_resumable(record: RunRecord, previous: Run) -> RunRecord:
    """`record` with the history of the run that it continues."""
    if record.teacher != previous.record.teacher:
        how = "train" if previous.record.teacher is None else "distill, with the same teacher and unlabelled photos"
        raise CzslError(f"{previous.folder} was started in another way. Resume it with {how}.")
    if record.data_fingerprint != previous.record.data_fingerprint:
        raise CzslError(f"{previous.folder} was trained on other photos or labels. Resume it with those.")
    for name, value in vars(record.config).items():
        before = getattr(previous.record.config, name)
        if value != before and name not in _FREE_ON_RESUME:
            raise CzslError(
                f"{previous.folder} was started with {name} = {before}, not {value}. "
                "Resume it with the same settings, or train a new run."
            )
    return dataclasses.replace(record, history=previous.record.history, untrained=previous.record.untrained)


def _train(
    folder: Path,
    model: Model,
    record: RunRecord,
    objective: Objective,
    val: Split,
    previous: Run | None,
    team: Distributed,
) -> Epoch:
    config, is_replacing = record.config, team.broadcast(previous is None and RUN_FORMAT.matches(folder))
    where = f"{team.size} {model.device.type} processes" if team.size > 1 else model.device
    log.info("Training on %s: %d photos of %d pairs", where, len(objective.paths), len(model.task.seen_pairs))
    if record.teacher is None:
        model.method.announce()
    trainer = Trainer(model, config, objective, val, team)
    if previous:
        trainer.restore(previous.resume_state())
        weights, validation = previous.weights(), previous.validation()
    else:
        trainer.fit_standardisers()
        pixels = _sample_photos(val, record.framing, config.keep_photos)
        weights, validation = model.weights(), Validation(np.empty(0, np.float32), val.labels[:0], pixels)
        if config.zero_shot_start and record.teacher is None:
            start = time.perf_counter()
            queries, metrics = trainer.validate(tune=True)
            untrained = team.broadcast(Epoch.of(0, {}, metrics, time.perf_counter() - start))
            record = dataclasses.replace(record, untrained=untrained)
            weights, validation = model.weights(), Validation(queries, val.labels, pixels)
            log.info("Before training: validation %s", _merit(untrained))

    def save() -> None:
        if team.rank == 0:
            write_run(folder, record, weights, model.task, validation, trainer.state())

    with deferred_signals() as stop:
        for number in range(len(record.history) + 1, config.epochs + 1):
            start = time.perf_counter()
            losses = trainer.train_epoch(number, stop)
            if losses is None and not record.history and is_replacing:
                raise Interrupted(f"Stopped in the first epoch, so {folder} still holds the run that it had.")
            if losses is None:
                save()
                team.wait()
                raise Interrupted(f"Stopped in epoch {number}, and saved {folder}. Add --resume to go on.")
            queries, metrics = trainer.validate(tune=record.teacher is None)
            epoch = team.broadcast(Epoch.of(number, losses, metrics, time.perf_counter() - start))
            record = dataclasses.replace(record, history=(*record.history, epoch))
            if record.best is epoch:
                weights, validation = model.weights(), Validation(queries, val.labels, validation.pixels)
            if metrics.reason and number == 1:
                log.warning("In validation %s, so the best epoch is chosen by pair accuracy.", metrics.reason)
            save()
            _log_epoch(epoch, record)
        if any(team.gather(stop.is_set())):
            raise Interrupted(f"Stopped just as {folder} was finished.")
    team.wait()
    return record.best


def _store_untrained(folder: Path, model: Model, record: RunRecord, val: Split) -> RunRecord:
    """Validation photos, if there are any, serve only to calibrate the bias."""
    features, start, metrics = FeatureSource(model, record.config), time.perf_counter(), None
    features.prepare((), val.paths)
    queries = features.queries(val.paths)
    if val.paths:
        metrics = model.build_scorer(union(model.task.seen_pairs, val.pairs)).sweep(queries, val.labels).metrics()
    record = dataclasses.replace(record, history=(Epoch.of(1, {}, metrics, time.perf_counter() - start),))
    validation = Validation(queries, val.labels, _sample_photos(val, record.framing, record.config.keep_photos))
    write_run(folder, record, model.weights(), model.task, validation, {})
    return record


def _sample_photos(split: Split, preprocessing: Preprocessing, count: int) -> Array:
    chosen = np.random.default_rng(0).permutation(len(split.paths))[:count]
    pixels = np.array([preprocessing.load(split.paths[i]) for i in chosen], dtype=np.uint8)
    return pixels.reshape(-1, preprocessing.size, preprocessing.size, 3)


def _log_epoch(epoch: Epoch, record: RunRecord) -> None:
    log.info(
        "Epoch %d/%d: loss %.3f, validation %s, %.0f s%s",
        *(epoch.epoch, record.config.epochs, sum(epoch.losses.values()), _merit(epoch), epoch.seconds),
        " (best so far)" if record.best is epoch and record.teacher is None else "",
    )


def _merit(epoch: Epoch) -> str:
    return f"accuracy {percent(epoch.merit)}" if epoch.auc is None else f"AUC {percent(epoch.auc)}"
