"""Trains with folds: their out-of-fold scores choose the epochs, and then the final model trains on every photo.

Shapes: E epochs, T trials of the method's tuning, n photos that a fold holds out, and C = S x O pairs.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from czsl_core.data.dataset import Dataset, Split
from czsl_core.data.folds import plan_folds
from czsl_core.errors import CzslError
from czsl_core.formatting import percent
from czsl_core.log import log
from czsl_core.metrics import BiasSweep, Metrics
from czsl_core.types import Array
from czsl_runtime.calibration import Folds, HeldOut, calibrate
from czsl_train.backbones import load_backbone
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, SUSPECTS, Epoch, Run, RunRecord, Validation, write_run
from czsl_train.training.distributed import Distributed
from czsl_train.training.fit import format_metric, sample_photos
from czsl_train.training.losses import SupervisedLoss
from czsl_train.training.signals import Interrupted, deferred_signals
from czsl_train.training.suspects import find_suspects, suspects_csv
from czsl_train.training.trainer import Trainer

# Photos times pairs. Each is scored twice in every epoch and trial, and this many keep those scores within a few GB.
_MAX_SCORES = 1 << 23
# What a fold leaves behind, by name: `scores` [E, T, n, C], `seconds` [E], and each `loss/NAME` [E].
_FoldResult = dict[str, Array]


def check_size(dataset: Dataset) -> None:
    """Refuse a data set whose out-of-fold scores would not fit in memory."""
    photos = len(dataset.splits["train"].paths)
    pairs = len(dataset.vocabulary.states) * len(dataset.vocabulary.objects)
    if photos * pairs > _MAX_SCORES:
        raise CzslError(
            f"{photos:,} photos of {pairs:,} combinations are too many for --folds, whose limit for their product is "
            f"{_MAX_SCORES:,}. So much data can spare a validation split: leave --folds out."
        )


class CrossValidation:
    """Trains the folds and the final model. Every process does so, and the main one writes.

    `model` is the final model, with its initial weights and on the CPU, and `record` has no epochs yet. All photos of
    `dataset` but its test split are in its training split. The finished folds of `previous` are kept.
    """

    def __init__(
        self,
        folder: Path,
        model: Model,
        record: RunRecord,
        dataset: Dataset,
        previous: Run | None,
        distributed: Distributed,
        device: torch.device,
    ) -> None:
        assert record.config.folds
        self._folder = folder
        self._model = model
        self._record = record
        self._photos = dataset.splits["train"]
        self._distributed = distributed
        self._device = device
        self._plan = plan_folds(dataset, record.config.folds, record.config.seed)
        self._first_epoch = 0 if record.config.zero_shot_start else 1
        self._replaces_old_run = distributed.broadcast(previous is None and RUN_FORMAT.matches(folder))
        self._results = self._restore(previous.resume_state()) if previous else []

    def run(self) -> Epoch:
        """Train the missing folds and the final model, write the run, and return the best epoch out of fold."""
        for fold in range(len(self._results), len(self._plan.is_held_out)):
            self._results.append(self._train_fold(fold))
            self._save_checkpoint()

        metrics = self._pooled_metrics()
        self._record = self._record_with_epochs(metrics)
        best = self._record.best
        if metrics[best.epoch][0].reason:
            log.warning("No pair can be held out while its words stay in training, so unseen accuracy is unknown.")
        log.info("Out of fold, epoch %d does best: %s", best.epoch, format_metric(best))

        trainer = self._train_final_model(best.epoch, metrics)
        queries = trainer.validation_queries()
        if self._distributed.is_main:
            self._write(queries, best.epoch, _best_trial(metrics[best.epoch]))
        self._distributed.barrier()
        return best

    def _train_fold(self, fold: int) -> _FoldResult:
        train, held_out = self._splits(fold)
        unseen_count = len(self._photos.pairs) - len(train.pairs)
        title = f"Fold {fold + 1}/{len(self._plan.is_held_out)}"
        log.info(
            "%s: %d photos of %d pairs, with %d pairs unseen", title, len(train.paths), len(train.pairs), unseen_count
        )
        model = self._fold_model(train)
        trainer = self._trainer(model, train, held_out)

        scores = []
        losses = []
        seconds = []
        with deferred_signals() as stop:
            for number in range(self._first_epoch, self._record.config.epochs + 1):
                start = time.perf_counter()
                if number:
                    losses.append(self._train_epoch(trainer, number, stop))
                scores.append(self._score_trials(model, trainer, fold))
                seconds.append(time.perf_counter() - start)
        model.place(torch.device("cpu"))  # the next model may share its backbone, and is built there
        log.info("%s took %.0f s", title, sum(seconds))

        if len({len(trials) for trials in scores}) > 1:
            raise CzslError("With folds, a method's tune must try the same values each time. Leave --folds out.")
        by_loss = {f"loss/{name}": np.array([epoch[name] for epoch in losses]) for name in losses[0]}
        return {"scores": np.stack(scores), "seconds": np.array(seconds), **by_loss}

    def _train_final_model(self, epochs: int, metrics: Mapping[int, Sequence[Metrics]]) -> Trainer:
        """Train on the folds' schedule, and stop where they did best."""
        model = self._model
        log.info(
            "Training the final model on all %d photos of %d pairs", len(self._photos.paths), len(self._photos.pairs)
        )
        trainer = self._trainer(model, self._photos, self._photos)
        model.method.announce()
        with deferred_signals() as stop:
            for number in range(self._first_epoch, epochs + 1):
                if number:
                    self._train_epoch(trainer, number, stop)
                # It has no validation photos, so each trial is told what it scored out of fold.
                merits = iter([trial.merit for trial in metrics[number]])
                model.eval().method.tune(merits.__next__)
        return trainer

    def _fold_model(self, train: Split) -> Model:
        config = self._record.config
        backbone = self._model.backbone
        if config.adapt != "none":  # fine-tuning changes it
            backbone, _ = load_backbone(config, self._record.towers)
        torch.manual_seed(config.seed)
        return Model(backbone, self._record, dataclasses.replace(self._model.task, seen_pairs=train.pairs))

    def _trainer(self, model: Model, train: Split, val: Split) -> Trainer:
        model.place(self._device)
        trainer = Trainer(model, self._record.config, SupervisedLoss(model, train), val, self._distributed)
        trainer.fit_standardisers()
        return trainer

    def _train_epoch(self, trainer: Trainer, number: int, stop: threading.Event) -> dict[str, float]:
        losses = trainer.train_epoch(number, stop)
        if losses is not None:
            return losses
        if self._replaces_old_run:
            raise Interrupted(f"Stopped before the final model, so {self._folder} still holds the run that it had.")
        if not self._results:
            raise Interrupted("Stopped in the first fold, so no run was written.")
        raise Interrupted(
            f"Stopped, and {self._folder} holds {len(self._results)} of the folds. Add --resume to continue."
        )

    def _score_trials(self, model: Model, trainer: Trainer, fold: int) -> Array:
        """Score a fold's held-out photos [T, n, C] at each value that the method's tuning tries."""
        model.eval()
        all_pairs = model.vocabulary.all_pairs()
        queries: Callable[[], Array] = trainer.validation_queries
        scorer = lambda: model.build_scorer(all_pairs)  # noqa: E731
        # Only the side that is being tuned is computed again.
        if model.method.tunes_queries:
            scorer = cache(scorer)
        else:
            queries = cache(queries)

        trials: list[Array] = []

        def merit() -> float:
            trials.append(scorer().scores(queries()).astype(np.float16))
            return self._sweep(fold, trials[-1]).metrics().merit

        model.method.tune(merit)
        if not trials:
            merit()
        return np.stack(trials)

    def _splits(self, fold: int) -> tuple[Split, Split]:
        """Give a fold's training photos, and those that it holds out."""
        is_held_out = self._plan.is_held_out[fold]
        return self._photos.take(np.flatnonzero(~is_held_out)), self._photos.take(np.flatnonzero(is_held_out))

    def _sweep(self, fold: int, scores: Array) -> BiasSweep:
        """Evaluate a fold's scores [n, C] among the pairs that the model will be deployed with."""
        vocabulary = self._model.vocabulary
        train, held_out = self._splits(fold)
        pairs = self._model.candidates("open")
        sweep = BiasSweep(pairs, vocabulary.locate(pairs, train.pairs) >= 0)
        columns = vocabulary.locate(pairs, vocabulary.all_pairs())
        sweep.add(scores[:, columns], vocabulary.locate(held_out.labels, pairs))
        return sweep

    def _pooled_metrics(self) -> dict[int, list[Metrics]]:
        """Evaluate all folds together, by epoch and trial."""
        epoch_count, trial_count = self._results[0]["scores"].shape[:2]
        metrics: dict[int, list[Metrics]] = {}
        for position, trial in np.ndindex(epoch_count, trial_count):
            sweeps = [self._sweep(fold, result["scores"][position, trial]) for fold, result in enumerate(self._results)]
            metrics.setdefault(self._first_epoch + position, []).append(BiasSweep.joined(sweeps).metrics())
        return metrics

    def _record_with_epochs(self, metrics: Mapping[int, Sequence[Metrics]]) -> RunRecord:
        """Record each epoch's mean losses, its out-of-fold metrics at its best trial, and its total time."""
        loss_names = [name for name in self._results[0] if name.startswith("loss/")]
        epochs = {}
        for number, trials in metrics.items():
            losses = {}
            for name in loss_names if number else ():
                mean = np.mean([result[name][number - 1] for result in self._results])
                losses[name.removeprefix("loss/")] = float(mean)
            seconds = sum(float(result["seconds"][number - self._first_epoch]) for result in self._results)
            epochs[number] = Epoch.of(number, losses, trials[_best_trial(trials)], seconds)
        untrained = epochs.pop(0, None)
        return dataclasses.replace(self._record, history=tuple(epochs.values()), untrained=untrained)

    def _write(self, queries: Array, epoch: int, trial: int) -> None:
        model = self._model
        folds = self._folds(queries, epoch, trial)
        held_out = HeldOut.of(queries, self._photos.labels, folds, folds.photos)
        scorer, calibration = calibrate(model.build_scorer(model.candidates("open")), held_out)
        accuracies = {"seen": calibration.validation.seen, "unseen": calibration.validation.unseen}
        for kind, accuracy in accuracies.items():
            if accuracy is not None:
                log.info("Out of fold, %s%% of the photos of %s pairs are right as deployed", percent(accuracy), kind)

        suspects = find_suspects(scorer, held_out, self._photos.paths)
        message = "%s lists the %d photos that the folds got wrong. Check the labels of the first ones"
        log.info(message, self._folder / SUSPECTS, len(suspects))
        validation = Validation(queries, self._photos.labels, sample_photos(self._photos, self._record), folds.photos)
        task = dataclasses.replace(model.task, folds=folds)
        write_run(self._folder, self._record, model.weights(), task, validation, {}, suspects_csv(suspects))

    def _folds(self, queries: Array, epoch: int, trial: int) -> Folds:
        """Compare the folds' scores with those that the final model gives its `queries` of the same photos."""
        vocabulary = self._model.vocabulary
        shape = (len(vocabulary.states), len(vocabulary.objects))
        final_scores = self._model.build_scorer(vocabulary.all_pairs()).scores(queries)
        is_seen = np.zeros((len(self._results), *shape), dtype=bool)
        changes = []
        for fold, result in enumerate(self._results):
            train, _ = self._splits(fold)
            is_seen[fold, train.pairs[:, 0], train.pairs[:, 1]] = True
            fold_scores = result["scores"][epoch - self._first_epoch, trial]
            changes.append(fold_scores - final_scores[self._plan.is_held_out[fold]])
        return Folds(
            vocabulary=vocabulary,
            photos=self._model.task.training_photos,
            is_reserved=self._plan.is_reserved,
            is_held_out=self._plan.is_held_out,
            is_seen=is_seen,
            score_changes=np.concatenate(changes).astype(np.float16).reshape(-1, *shape),
        )

    def _save_checkpoint(self) -> None:
        """Save the finished folds, unless that would replace an old run by one that has no model yet."""
        if self._replaces_old_run or not self._distributed.is_main:
            return
        state = {"is_held_out": self._plan.is_held_out}
        for fold, result in enumerate(self._results):
            state |= {f"{fold}/{name}": value for name, value in result.items()}
        nothing = np.empty(0, np.float32)
        write_run(self._folder, self._record, {}, self._model.task, Validation(nothing, nothing, nothing), state)

    def _restore(self, state: Mapping[str, Array]) -> list[_FoldResult]:
        if not np.array_equal(state["is_held_out"], self._plan.is_held_out):
            raise CzslError(f"{self._folder} was started with other groups of photos. Resume it with those.")
        results: dict[int, _FoldResult] = {}
        for key, value in state.items():
            fold, _, name = key.partition("/")
            if name:
                results.setdefault(int(fold), {})[name] = value
        return [results[fold] for fold in sorted(results)]


def _best_trial(trials: Sequence[Metrics]) -> int:
    """Pick the first of the best, as a method's tuning does."""
    return int(np.argmax([trial.merit for trial in trials]))
