"""The loop over epochs: trains, validates, keeps the best weights, and writes a checkpoint after each epoch."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.formatting import percent
from czsl_core.images.checksum import short_checksums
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


def fit_model(
    folder: Path,
    model: Model,
    record: RunRecord,
    make_objective: Callable[[], Objective] | None,
    val: Split,
    previous: Run | None,
    distributed: Distributed,
    device: torch.device,
) -> Epoch:
    """Train a model for the epochs that `record` still lacks, and return the one whose weights the run keeps.

    Every process calls this, and the main one writes. Training continues from the checkpoint of `previous`, if any.
    `make_objective` is called once the model is on its device. If it is None, the model is stored untrained.
    """
    epochs_done = distributed.all_gather(len(record.history))
    if len(set(epochs_done)) > 1:
        raise CzslError(f"The machines see different runs in {folder}. Resume from a folder that all share.")
    if record.finished:
        log.info("%s has already finished its %d epochs", folder, len(record.history))
        return record.best
    with explain_out_of_memory(device):
        model.place(device)
        if make_objective is None:
            if distributed.is_main:
                record = _write_untrained_run(folder, model, record, val)
            return distributed.broadcast(record).best
        loop = _EpochLoop(folder, model, record, make_objective(), val, previous, distributed)
        return loop.run()


@contextlib.contextmanager
def explain_out_of_memory(device: torch.device) -> Iterator[None]:
    """Turn torch's error into a `CzslError` that names the settings to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CzslError(
            f"{device} ran out of memory. Lower the setting text_chunk, or lower batch_size and raise accumulate."
        ) from error


class _EpochLoop:
    """Drives a `Trainer`, and holds what the run's folder is written from: the record and the best epoch so far."""

    def __init__(
        self,
        folder: Path,
        model: Model,
        record: RunRecord,
        objective: Objective,
        val: Split,
        previous: Run | None,
        distributed: Distributed,
    ) -> None:
        self._folder = folder
        self._model = model
        self._record = record
        self._val = val
        self._distributed = distributed
        self._is_student = record.teacher is not None
        self._replaces_old_run = distributed.broadcast(previous is None and RUN_FORMAT.matches(folder))

        _log_start(model, objective, distributed)
        if not self._is_student:
            model.method.announce()
        self._trainer = Trainer(model, record.config, objective, val, distributed)

        if previous:
            self._trainer.restore(previous.resume_state())
            self._best_weights = previous.weights()
            self._best_validation = previous.validation()
        else:
            self._start_new_run()

    def run(self) -> Epoch:
        """Train the remaining epochs, and return the best one."""
        with deferred_signals() as stop:
            while not self._record.finished:
                number = len(self._record.history) + 1
                start = time.perf_counter()
                losses = self._trainer.train_epoch(number, stop)
                if losses is None:
                    self._stop_early(number)
                epoch = self._validate(number, losses, start)
                self._save_checkpoint()
                _log_epoch(epoch, self._record)
            if any(self._distributed.all_gather(stop.is_set())):
                raise Interrupted(f"Stopped just as {self._folder} was finished.")
        self._distributed.barrier()  # no process returns before the run is written
        return self._record.best

    def _start_new_run(self) -> None:
        """Fit the standardisers, and let a zero-shot start compete for the best epoch as epoch 0."""
        self._trainer.fit_standardisers()
        self._best_weights = self._model.weights()
        self._best_validation = Validation(
            queries=np.empty(0, np.float32), labels=self._val.labels[:0], pixels=sample_photos(self._val, self._record)
        )
        if self._record.config.zero_shot_start and not self._is_student:
            untrained = self._validate(0, losses={}, start=time.perf_counter())
            log.info("Before training: validation %s", format_metric(untrained))

    def _validate(self, number: int, losses: dict[str, float], start: float) -> Epoch:
        """Validate the epoch that began at time `start`, record it, and keep its weights if it is the best."""
        queries, metrics = self._trainer.validate(tune=not self._is_student)
        epoch = Epoch.of(number, losses, metrics, seconds=time.perf_counter() - start)
        epoch = self._distributed.broadcast(epoch)  # so that all processes agree on the best one

        if number == 0:
            self._record = dataclasses.replace(self._record, untrained=epoch)
        else:
            self._record = dataclasses.replace(self._record, history=(*self._record.history, epoch))
        if self._record.best is epoch:
            self._best_weights = self._model.weights()
            checksums = short_checksums(self._val.paths)
            self._best_validation = Validation(queries, self._val.labels, self._best_validation.pixels, checksums)

        if number == 1 and metrics and metrics.reason:
            log.warning("In validation %s, so the best epoch is chosen by pair accuracy.", metrics.reason)
        return epoch

    def _save_checkpoint(self) -> None:
        if self._distributed.is_main:
            state = self._trainer.state()
            write_run(self._folder, self._record, self._best_weights, self._model.task, self._best_validation, state)

    def _stop_early(self, number: int) -> NoReturn:
        """Save the unfinished epoch, unless that would replace an old run by one that has no epoch yet."""
        if self._replaces_old_run and not self._record.history:
            raise Interrupted(f"Stopped in the first epoch, so {self._folder} still holds the run that it had.")
        self._save_checkpoint()
        self._distributed.barrier()
        raise Interrupted(f"Stopped in epoch {number}, and saved {self._folder}. Add --resume to continue.")


def _write_untrained_run(folder: Path, model: Model, record: RunRecord, val: Split) -> RunRecord:
    """Store a model that trains nothing as a run of one epoch. Validation photos serve only to calibrate it."""
    features = FeatureSource(model, record.config)
    start = time.perf_counter()
    features.prepare((), val.paths)
    queries = features.queries(val.paths)
    metrics = None
    if val.paths:
        scorer = model.build_scorer(union(model.task.seen_pairs, val.pairs))
        metrics = scorer.sweep(queries, val.labels).metrics()
    epoch = Epoch.of(1, losses={}, metrics=metrics, seconds=time.perf_counter() - start)

    record = dataclasses.replace(record, history=(epoch,))
    validation = Validation(queries, val.labels, sample_photos(val, record))
    write_run(folder, record, model.weights(), model.task, validation, resume_state={})
    return record


def sample_photos(split: Split, record: RunRecord) -> Array:
    """Preprocess the few photos [n, H, W, 3] that the run keeps for export."""
    preprocessing = record.framing
    order = np.random.default_rng(0).permutation(len(split.paths))
    chosen = [split.paths[index] for index in order[: record.config.keep_photos]]
    pixels = np.array([preprocessing.load(path) for path in chosen], dtype=np.uint8)
    return pixels.reshape(-1, preprocessing.size, preprocessing.size, 3)  # four axes even with no photos


def _log_start(model: Model, objective: Objective, distributed: Distributed) -> None:
    where = str(model.device)
    if distributed.world_size > 1:
        where = f"{distributed.world_size} {model.device.type} processes"
    pair_count = len(model.task.seen_pairs)
    log.info(
        "Training on %s: %d photos%s", where, len(objective.paths), f" of {pair_count} pairs" if pair_count else ""
    )


def _log_epoch(epoch: Epoch, record: RunRecord) -> None:
    is_new_best = record.best is epoch and record.teacher is None
    log.info(
        "Epoch %d/%d: loss %.3f, validation %s, %.0f s%s",
        epoch.epoch,
        record.config.epochs,
        sum(epoch.losses.values()),
        format_metric(epoch),
        epoch.seconds,
        " (best so far)" if is_new_best else "",
    )


def format_metric(epoch: Epoch) -> str:
    """Name the metric that chooses among epochs, with its value."""
    if epoch.pair_accuracy is None:
        return "skipped for lack of labels"
    if epoch.auc is None:
        return f"accuracy {percent(epoch.merit)}"
    return f"AUC {percent(epoch.auc)}"
