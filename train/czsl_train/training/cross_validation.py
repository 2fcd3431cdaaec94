"""Trains with folds: their out-of-fold scores choose the epochs, and then the final model trains on every photo.

Shapes: T trials of the method's tuning, n photos that a fold holds out, and C = S x O pairs.
"""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from czsl_core.data.dataset import Split
from czsl_core.data.folds import FoldPlan
from czsl_core.errors import CzslError
from czsl_core.formatting import percent
from czsl_core.images.appearance import measure_photos
from czsl_core.log import log
from czsl_core.metrics import BiasSweep, Metrics
from czsl_core.types import Array
from czsl_runtime.calibration import Folds, HeldOut, calibrate
from czsl_runtime.calibration.distance import distance_slack, relative_distances
from czsl_train.backbones import load_backbone
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, SUSPECTS, UNFINISHED, Epoch, Run, RunRecord, Validation, write_run
from czsl_train.training.distributed import Distributed
from czsl_train.training.examples import Examples
from czsl_train.training.signals import Interrupted
from czsl_train.training.suspects import find_suspects, suspects_csv
from czsl_train.training.trainer import Trainer

_DISTANCE_PHOTOS = 1000
# What a stage has after each epoch so far, by name: its `seconds`, and in a fold `scores` [T, n, C] and `loss/NAME`.
# After its last, a fold has `distances` [n] too.
_Progress = defaultdict[str, list[Any]]


class CrossValidation:
    """Trains the folds and the final model. Every process does so, and the main one writes.

    `model` is the final model, with its initial weights and on the CPU. Each fold trains a copy from scratch, so
    that no weight of it has seen a photo that it holds out. The K folds are the stages from 0, and the final model
    is stage K.
    """

    def __init__(
        self,
        folder: Path,
        model: Model,
        examples: Examples,
        plan: FoldPlan,
        previous: Run | None,
        distributed: Distributed,
    ) -> None:
        self._folder = folder
        self._model = model
        self._record = model.record
        self._examples = examples
        self._photos = examples.labelled
        self._plan = plan
        self._distributed = distributed
        config = self._record.config
        self._first_epoch = 0 if config.zero_shot_start and config.keep == "best" else 1
        # An old run stays whole until the final model replaces it.
        unfinished = folder / UNFINISHED if previous is None and RUN_FORMAT.matches(folder) else folder
        self._checkpoint_folder = distributed.broadcast(previous.folder if previous else unfinished)

        self._results: list[_Progress] = [defaultdict(list) for _ in plan.is_held_out]
        self._stages: list[_Progress] = [*self._results, defaultdict(list)]
        # What the trainer of the stage that was last saved continues from.
        self._checkpoints = defaultdict[int, dict[str, Array]](dict)
        if previous:
            self._restore(previous.resume_state())

    def run(self) -> Epoch:
        """Train what is missing of the folds and the final model, write the run, and return the epoch that is kept."""
        for fold in range(len(self._results)):
            if self._remaining_epochs(fold, self._record.config.epochs):
                self._train_fold(fold)

        metrics = self._pooled_metrics()
        record = self._record_with_epochs(metrics)
        best = record.best
        if metrics[best.epoch][0].reason:
            log.warning("No pair can be held out while its words stay in training, so unseen accuracy is unknown.")
        log.info("On the photos that the folds held out, the %s epoch is %d", record.config.keep, best.epoch)

        trainer = self._train_final_model(best.epoch, metrics)
        queries = trainer.validation_queries()
        if self._distributed.is_main:
            self._write(record, queries, trainer.queries(self._examples.background), _best_trial(metrics[best.epoch]))
        self._distributed.barrier()
        return best

    def _train_fold(self, fold: int) -> None:
        train, held_out = self._splits(fold)
        unseen_count = len(self._photos.pairs) - len(train.pairs)
        title = f"Fold {fold + 1}/{len(self._results)}"
        log.info(
            "%s: %d photos of %d pairs, with %d pairs unseen", title, len(train.paths), len(train.pairs), unseen_count
        )
        model = self._fold_model(train)
        examples = dataclasses.replace(self._examples, labelled=train, background=())
        trainer = Trainer(model, examples, held_out, self._distributed, self._checkpoints.pop(fold, None))
        result = self._results[fold]

        def score(number: int, losses: dict[str, float]) -> None:
            result["scores"].append(self._score_trials(model, trainer, fold))
            if len(result["scores"][-1]) != len(result["scores"][0]):
                raise CzslError("With folds, a method's tune must try the same values each time. Add --holdout pairs.")
            for name, value in losses.items():
                result[f"loss/{name}"].append(value)
            if number == model.record.config.epochs and model.record.config.reject_distant:
                sample = train.take(np.arange(0, len(train.paths), math.ceil(len(train.paths) / _DISTANCE_PHOTOS)))
                trained = HeldOut.of(trainer.queries(sample.paths), sample.labels)
                result["distances"].append(relative_distances(trained, trainer.validation_queries()))

        self._run_stage(fold, trainer, self._record.config.epochs, score)
        model.place(torch.device("cpu"))  # the next model may share its backbone, and is built there
        log.info("%s took %.0f s", title, sum(result["seconds"]))

    def _train_final_model(self, epochs: int, metrics: Mapping[int, Sequence[Metrics]]) -> Trainer:
        """Train on the folds' schedule, and stop where they did best."""
        model = self._model
        stage = len(self._results)
        log.info(
            "Training the final model on all %d photos of %d pairs", len(self._photos.paths), len(self._photos.pairs)
        )
        trainer = Trainer(model, self._examples, self._photos, self._distributed, self._checkpoints.pop(stage, None))
        model.method.announce()

        def tune(number: int, losses: dict[str, float]) -> None:
            # It has no validation photos, so each trial is told what it scored out of fold.
            merits = iter([trial.merit for trial in metrics[number]])
            model.eval().method.tune(merits.__next__)

        self._run_stage(stage, trainer, epochs, tune)
        return trainer

    def _fold_model(self, train: Split) -> Model:
        config = self._record.config
        backbone = self._model.backbone
        if config.adapt != "none":  # fine-tuning changes it
            backbone, _ = load_backbone(config, self._record.towers)
        torch.manual_seed(config.seed)
        return Model(backbone, self._record, dataclasses.replace(self._model.task, seen_pairs=train.pairs))

    def _remaining_epochs(self, stage: int, last: int) -> range:
        return range(self._first_epoch + len(self._stages[stage]["seconds"]), last + 1)

    def _run_stage(
        self, stage: int, trainer: Trainer, last: int, finish_epoch: Callable[[int, dict[str, float]], None]
    ) -> None:
        """Train a stage up to the epoch `last`, and save it after each fold, or each epoch that runs the encoder."""
        config = self._record.config
        is_cached = config.adapt == "none" and not config.augment

        def after_epoch(number: int, losses: dict[str, float], start: float) -> None:
            finish_epoch(number, losses)
            self._stages[stage]["seconds"].append(time.perf_counter() - start)
            if not is_cached or (number == last and stage < len(self._results)):
                self._save_checkpoint(stage, trainer)

        if trainer.run(self._remaining_epochs(stage, last), after_epoch):
            return
        self._save_checkpoint(stage, trainer)
        self._distributed.barrier()
        where = f"fold {stage + 1}" if stage < len(self._results) else "the final model"
        raise Interrupted(f"Stopped in {where}, and saved {self._folder}. Add --resume to continue.")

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
        scores = self._results[0]["scores"]
        metrics: dict[int, list[Metrics]] = {}
        for position, trial in np.ndindex(len(scores), len(scores[0])):
            sweeps = [self._sweep(fold, result["scores"][position][trial]) for fold, result in enumerate(self._results)]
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

    def _write(self, record: RunRecord, queries: Array, background_queries: Array, trial: int) -> None:
        model = self._model
        folds = self._folds(queries, record.best.epoch, trial)
        held_out = HeldOut.of(queries, self._photos.labels, folds, folds.photos)
        scorer, calibration = calibrate(model.build_scorer(model.candidates("open")), held_out)
        accuracies = {
            "pairs that it trained on": calibration.validation.seen,
            "new pairs": calibration.validation.unseen,
        }
        for kind, accuracy in accuracies.items():
            if accuracy is not None:
                log.info("It is right for %s%% of the held-out photos of %s", percent(accuracy), kind)

        suspects = find_suspects(scorer, held_out, self._photos.paths)
        message = "%s lists the %d photos that the folds got wrong. Check the labels of the first ones"
        log.info(message, self._folder / SUSPECTS, len(suspects))
        pixels = record.sample_photos(self._photos, folds.photos)
        appearance = measure_photos(self._photos.paths, record.framing)
        validation = Validation(queries, self._photos.labels, pixels, folds.photos, background_queries, appearance)
        task = dataclasses.replace(model.task, folds=folds)
        write_run(self._folder, record, model.weights(), task, validation, {}, suspects_csv(suspects))

    def _folds(self, queries: Array, epoch: int, trial: int) -> Folds:
        """Compare the folds' scores with those that the final model gives its `queries` of the same photos."""
        vocabulary = self._model.vocabulary
        shape = (len(vocabulary.states), len(vocabulary.objects))
        scorer = self._model.build_scorer(vocabulary.all_pairs())
        is_seen = np.zeros((len(self._results), *shape), dtype=bool)
        changes = []
        distances = []
        shows_seen_pair = []
        for fold, result in enumerate(self._results):
            train, held_out = self._splits(fold)
            is_seen[fold, train.pairs[:, 0], train.pairs[:, 1]] = True
            for values in result["distances"]:
                distances += values.tolist()
                shows_seen_pair += is_seen[fold][tuple(held_out.labels.T)].tolist()
            fold_scores = result["scores"][epoch - self._first_epoch][trial]
            changes.append(fold_scores - scorer.scores(queries[self._plan.is_held_out[fold]]))
        return Folds(
            vocabulary=vocabulary,
            photos=self._model.task.training_photos,
            is_reserved=self._plan.is_reserved,
            is_held_out=self._plan.is_held_out,
            is_seen=is_seen,
            score_changes=np.concatenate(changes).astype(np.float16).reshape(-1, *shape),
            distance_slack=distance_slack(np.array(distances), np.array(shows_seen_pair, dtype=bool)),
        )

    def _save_checkpoint(self, stage: int, trainer: Trainer) -> None:
        """Save every stage's progress."""
        if not self._distributed.is_main:
            return
        state = {"is_held_out": self._plan.is_held_out}
        for index, progress in enumerate(self._stages):
            state |= {f"{index}/{name}": np.array(values) for name, values in progress.items()}
        state |= {f"trainer/{stage}/{name}": value for name, value in trainer.state().items()}
        nothing = np.empty(0, np.float32)
        write_run(
            self._checkpoint_folder, self._record, {}, self._model.task, Validation(nothing, nothing, nothing), state
        )

    def _restore(self, state: Mapping[str, Array]) -> None:
        if not np.array_equal(state["is_held_out"], self._plan.is_held_out):
            raise CzslError(f"{self._folder} was started with other groups of photos. Resume it with those.")
        for key, value in state.items():
            match key.split("/"):
                case ["trainer", stage, *name]:
                    self._checkpoints[int(stage)]["/".join(name)] = value
                case [stage, *name] if name:
                    self._stages[int(stage)]["/".join(name)] = list(value)


def _best_trial(trials: Sequence[Metrics]) -> int:
    """Pick the first of the best, as a method's tuning does."""
    return int(np.argmax([trial.merit for trial in trials]))
