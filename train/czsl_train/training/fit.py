"""Trains a model and writes its run. `train`, `distill`, `optimize` and `reproduce` only choose the arguments."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from czsl_core.data.dataset import Split
from czsl_core.data.folds import FoldPlan
from czsl_core.errors import CzslError
from czsl_core.images.appearance import measure_photos
from czsl_core.images.checksum import short_checksums
from czsl_core.log import log
from czsl_core.vocabulary import union
from czsl_runtime.calibration.rejection import INDISTINCT_BACKGROUND, fit_background
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Epoch, Run, RunRecord, Validation, write_run
from czsl_train.training.cross_validation import CrossValidation
from czsl_train.training.distributed import Distributed
from czsl_train.training.examples import Examples
from czsl_train.training.features import FeatureSource
from czsl_train.training.signals import Interrupted
from czsl_train.training.trainer import Trainer


def fit(folder: Path, model: Model, examples: Examples, held_out: Split | FoldPlan, previous: Run | None) -> Epoch:
    """Train a model for the epochs that its record still lacks, and return the one whose weights the run keeps.

    The model's settings say what trains, on which losses, and which epoch is kept. It is validated on the photos
    `held_out`, or out of fold by that plan. Training continues from the checkpoint of `previous`, if any. Every
    process calls this, and the main one writes.
    """
    record = model.record
    distributed = Distributed.from_environment()
    device = choose_device(record.config.device, distributed.local_rank)
    if len(set(distributed.all_gather(len(record.history)))) > 1:
        raise CzslError(f"The machines see different runs in {folder}. Resume from a folder that all share.")
    if record.finished:
        log.info("%s has already finished its %d epochs", folder, len(record.history))
        return record.best
    try:
        if isinstance(held_out, FoldPlan):
            best = CrossValidation(folder, model, examples, held_out, previous, distributed).run()
        elif model.method.trains or examples.teacher:
            _log_start(model, examples, device, distributed)
            best = _ValidatedRun(folder, model, examples, held_out, previous, distributed).run()
        else:
            model.place(device)
            if distributed.is_main:
                record = _write_untrained_run(folder, model, held_out, examples.background)
            best = distributed.broadcast(record).best
    except torch.OutOfMemoryError as error:
        raise CzslError(
            f"{device} ran out of memory. Lower the setting text_chunk, or lower batch_size and raise accumulate."
        ) from error
    if examples.background and distributed.is_main:
        _check_background(Run.open(folder).validation())
    return best


def _check_background(validation: Validation) -> None:
    has_both = len(validation.labels) and len(validation.background_queries)
    if has_both and not fit_background(validation.queries, validation.background_queries):
        log.warning("%s The run does without them.", INDISTINCT_BACKGROUND)


class _ValidatedRun:
    """Validates each epoch of a `Trainer`, and writes the run after it: the record and the best epoch so far."""

    def __init__(
        self, folder: Path, model: Model, examples: Examples, val: Split, previous: Run | None, distributed: Distributed
    ) -> None:
        self._folder = folder
        self._model = model
        self._record = model.record
        self._val = val
        self._background = examples.background
        self._distributed = distributed
        self._replaces_old_run = distributed.broadcast(previous is None and RUN_FORMAT.matches(folder))
        self._trainer = Trainer(model, examples, val, distributed, previous.resume_state() if previous else None)

        config = self._record.config
        self._first_epoch = len(self._record.history) + 1
        if previous:
            self._best_weights = previous.weights()
            self._best_validation = previous.validation()
        else:
            self._best_weights = model.weights()
            pixels = self._record.sample_photos(val, self._trainer.validation_checksums)
            self._best_validation = Validation(np.empty(0, np.float32), val.labels[:0], pixels)
            if config.zero_shot_start and config.keep == "best":  # the zero-shot model competes as epoch 0
                self._first_epoch = 0
        self._appearance = measure_photos(val.paths, self._record.framing)

    def run(self) -> Epoch:
        """Train the remaining epochs, and return the one that is kept."""
        numbers = itertools.takewhile(lambda _: not self._record.finished, itertools.count(self._first_epoch))
        if not self._trainer.run(numbers, self._after_epoch):
            self._stop_early()
        self._distributed.barrier()  # no process returns before the run is written
        return self._record.best

    def _after_epoch(self, number: int, losses: dict[str, float], start: float) -> None:
        """Validate the epoch, record it, and keep its weights if it is the best."""
        queries, metrics = self._trainer.validate()
        epoch = Epoch.of(number, losses, metrics, seconds=time.perf_counter() - start)
        epoch = self._distributed.broadcast(epoch)  # so that all processes agree on the best one

        if number == 0:
            self._record = dataclasses.replace(self._record, untrained=epoch)
        else:
            self._record = dataclasses.replace(self._record, history=(*self._record.history, epoch))
        if self._record.best is epoch:
            self._best_weights = self._model.weights()
            trainer = self._trainer
            self._best_validation = Validation(
                queries,
                self._val.labels,
                self._best_validation.pixels,
                trainer.validation_checksums,
                trainer.queries(self._background),
                self._appearance,
            )

        if number == 0:
            log.info("Before training: validation %s", epoch.describe())
            return
        if number == 1 and metrics and metrics.reason and self._record.config.keep == "best":
            log.warning("In validation %s, so the best epoch is chosen by pair accuracy.", metrics.reason)
        self._save_checkpoint()
        _log_epoch(epoch, self._record)

    def _save_checkpoint(self) -> None:
        if self._distributed.is_main:
            state = self._trainer.state()
            write_run(self._folder, self._record, self._best_weights, self._model.task, self._best_validation, state)

    def _stop_early(self) -> NoReturn:
        """Save the unfinished epoch, unless that would replace an old run by one that has no epoch yet."""
        if self._record.finished:
            raise Interrupted(f"Stopped just as {self._folder} was finished.")
        if self._replaces_old_run and not self._record.history:
            raise Interrupted(f"Stopped in the first epoch, so {self._folder} still holds the run that it had.")
        self._save_checkpoint()
        self._distributed.barrier()
        number = len(self._record.history) + 1
        raise Interrupted(f"Stopped in epoch {number}, and saved {self._folder}. Add --resume to continue.")


def _write_untrained_run(folder: Path, model: Model, val: Split, background: Sequence[Path]) -> RunRecord:
    """Store a model that trains nothing as a run of one epoch. Validation photos serve only to calibrate it."""
    features = FeatureSource(model, model.record.config)
    start = time.perf_counter()
    features.prepare((), [*val.paths, *background])
    queries = features.queries(val.paths)
    metrics = None
    if val.paths:
        scorer = model.build_scorer(union(model.task.seen_pairs, val.pairs))
        metrics = scorer.sweep(queries, val.labels).metrics()
    epoch = Epoch.of(1, losses={}, metrics=metrics, seconds=time.perf_counter() - start)

    record = dataclasses.replace(model.record, history=(epoch,))
    checksums = short_checksums(val.paths)
    pixels = record.sample_photos(val, checksums)
    appearance = measure_photos(val.paths, record.framing)
    validation = Validation(queries, val.labels, pixels, checksums, features.queries(background), appearance)
    write_run(folder, record, model.weights(), model.task, validation, resume_state={})
    return record


def _log_start(model: Model, examples: Examples, device: torch.device, distributed: Distributed) -> None:
    where = f"{distributed.world_size} {device.type} processes" if distributed.world_size > 1 else str(device)
    photos = f"{len(examples.paths)} photos"
    if len(model.task.seen_pairs):
        photos += f" of {len(model.task.seen_pairs)} pairs"
    if examples.unlabelled:
        photos += f", {len(examples.unlabelled)} of them unlabelled"
    log.info("Training on %s: %s", where, photos)
    if examples.teacher is None:
        model.method.announce()


def _log_epoch(epoch: Epoch, record: RunRecord) -> None:
    is_new_best = record.best is epoch and record.config.keep == "best"
    log.info(
        "Epoch %d/%d: loss %.3f, validation %s, %.0f s%s",
        epoch.epoch,
        record.config.epochs,
        sum(epoch.losses.values()),
        epoch.describe(),
        epoch.seconds,
        " (best so far)" if is_new_best else "",
    )
