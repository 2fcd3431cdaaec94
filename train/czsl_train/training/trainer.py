"""The one loop over epochs, for runs, folds and students: batches, backward passes, optimiser steps, validation."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.images.checksum import short_checksums
from czsl_core.images.prefetch import batched
from czsl_core.log import track
from czsl_core.metrics import Metrics
from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_runtime.calibration import HeldOut
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.backbones.base import Features
from czsl_train.config import TrainConfig
from czsl_train.devices import autocast_dtype, choose_device, mixed_precision
from czsl_train.model import Model
from czsl_train.training.channel_pruning import prune_channels
from czsl_train.training.distributed import Distributed
from czsl_train.training.examples import Examples
from czsl_train.training.features import FeatureSource
from czsl_train.training.losses import Objective
from czsl_train.training.signals import deferred_signals

# How many training photos the standardisers are fitted on, at most.
_STATISTICS_PHOTOS = 1024
# With more passes between two validations, a handful of photos is memorised before any epoch can be kept.
_MAX_PASSES_PER_EPOCH = 5


class _Batch(NamedTuple):
    """Indices into the training photos, and a random seed for each photo."""

    rows: list[int]
    seeds: list[int]


# The batches of all processes whose gradients add up to one optimiser step.
_Step = list[_Batch]
# Takes an epoch's number, the mean of each of its losses, and the `time.perf_counter()` at which it began.
AfterEpoch = Callable[[int, dict[str, float], float], None]


class Trainer:
    """Trains and validates a model one epoch at a time, in one process or several.

    An optimiser step sums the gradients of `accumulate` batches from each process. All randomness follows from the
    seed, the epoch and the batch. So resuming is exact, and two processes compute what one would with twice the
    accumulation.

    Every process must call the same methods in the same order, apart from `state`, which does not
    communicate. A trainer is built from a new model on the CPU, and continues from `checkpoint` if it is given one.
    Building it fills the feature cache and runs any teacher, which can take long.
    """

    def __init__(
        self,
        model: Model,
        examples: Examples,
        val: Split,
        distributed: Distributed,
        checkpoint: Mapping[str, Array] | None = None,
    ) -> None:
        config = model.record.config
        self._model = model
        self._config = config
        self._paths = examples.paths
        self._val = val
        self._distributed = distributed

        if not checkpoint and not examples.teacher:  # which starts its students itself
            prune_channels(model, self._paths)
        model.place(choose_device(config.device, distributed.local_rank))
        if config.freeze_text:
            model.freeze_text()
        with distributed.main_process_first():
            self._objective = Objective(model, examples)
        self._features = FeatureSource(model, config)
        self._features.prepare(self._paths, [*val.paths, *examples.background], distributed)
        distributed.barrier()

        groups = _parameter_groups(model, config)
        self._parameters = [parameter for group in groups for parameter in group]
        if config.freeze_text and not self._parameters and not examples.teacher:
            raise CzslError(f"With freeze_text, {config.method} has nothing to train. Remove it, or set adapt.")
        self._optimiser = torch.optim.Adam(
            [{"params": group} for group in groups], weight_decay=config.weight_decay, fused=True
        )
        needs_loss_scaling = autocast_dtype(model.device) == torch.float16
        self._scaler = torch.GradScaler(model.device.type, enabled=needs_loss_scaling)

        # Progress within the current epoch. The totals are this process's part of each loss's mean.
        self._steps_done = 0
        self._loss_totals = defaultdict[str, float](float)
        if checkpoint:
            self._restore(checkpoint)
        else:
            self._fit_standardisers()

    def run(self, numbers: Iterable[int], after_epoch: AfterEpoch) -> bool:
        """Train the epochs with these `numbers`, of which 0 trains nothing. Return False if a signal asked to stop."""
        with deferred_signals() as stop:
            for number in numbers:
                start = time.perf_counter()
                losses = self.train_epoch(number, stop) if number else {}
                if losses is None:
                    return False
                after_epoch(number, losses, start)
            return not any(self._distributed.all_gather(stop.is_set()))

    def train_epoch(self, epoch: int, stop: threading.Event) -> dict[str, float] | None:
        """Train one epoch, counted from 1, or the rest of an interrupted one, and return the mean of each loss.

        Once `stop` is set in any process, all return None before their next step. `state` then holds how far they came.
        """
        self._model.train()
        steps = self._plan_steps(epoch)
        epoch_photos = sum(_count_photos(step) for step in steps)
        remaining_steps = steps[self._steps_done :]
        features = self._load_features(remaining_steps)

        for step in track(remaining_steps, f"Epoch {epoch}", len(remaining_steps)):
            if any(self._distributed.all_gather(stop.is_set())):
                self._move_loss_totals_to_main_process()
                return None
            epochs_done = epoch - 1 + self._steps_done / len(steps)
            self._set_learning_rates(epochs_done / self._config.epochs, (epoch - 1) * len(steps) + self._steps_done)
            for batch in self._own_batches(step):
                torch.manual_seed(batch.seeds[0])
                share_of_step = len(batch.rows) / _count_photos(step)
                losses = self._backward(features, batch.rows, share_of_step, epoch)
                for name, value in losses.items():
                    self._loss_totals[name] += value * len(batch.rows) / epoch_photos
            if self._parameters:
                self._step()
            self._steps_done += 1

        mean_losses = self._sum_loss_totals()
        self._steps_done = 0
        self._loss_totals = defaultdict(float)
        return mean_losses

    def validate(self) -> tuple[Array, Metrics | None]:
        """Return the validation photos' queries [N, Q, D] and closed-world metrics, which are None if N is 0.

        If the best epoch is to be kept, the method first chooses its hyperparameters on these photos.
        """
        if not self._val.paths:
            return self._features.queries(()), None
        model = self._model.eval()
        candidates = union(model.task.seen_pairs, self._val.pairs)
        tune = self._config.keep == "best" and (model.method.tunes_queries or not self._config.freeze_text)
        tune = tune and not model.record.has_teachers_heads
        # Each trial of the tuning recomputes only the side that is being tuned: the image side or the text side.
        if model.method.tunes_queries:
            scorer = model.build_scorer(candidates)
            if tune:
                model.method.tune(lambda: self._metrics(scorer, self.validation_queries()).merit)
            queries = self.validation_queries()
        else:
            queries = self.validation_queries()
            if tune:
                model.method.tune(lambda: self._metrics(model.build_scorer(candidates), queries).merit)
            scorer = model.build_scorer(candidates)
        return queries, self._metrics(scorer, queries)

    def validation_queries(self) -> Array:
        """Embed all validation photos as queries [N, Q, D]. Each process computes a shard."""
        paths = self._val.paths
        shards = np.array_split(np.arange(len(paths)), self._distributed.world_size)
        own_paths = [paths[index] for index in shards[self._distributed.rank]]
        own_queries = self._features.queries(own_paths)
        return np.concatenate(self._distributed.all_gather(own_queries))

    def queries(self, photos: Sequence[Path]) -> Array:
        """Embed some of the training or background photos as queries [n, Q, D]."""
        return self._features.queries(photos)

    @cached_property
    def validation_checksums(self) -> Array:
        """The validation photos' short checksums [N]. A copy of a photo of the teacher's folds has that photo's."""
        task = self._model.task
        return task.learned.identify(self._val.paths) if task.folds else short_checksums(self._val.paths)

    def state(self) -> dict[str, Array]:
        """Take a checkpoint of the weights, the optimiser's moments, and the current epoch's steps and losses."""
        state = {f"weights/{name}": value for name, value in self._model.weights().items()}
        state["steps"] = np.array(self._steps_done)
        for position, (name, total) in enumerate(self._loss_totals.items()):
            state[f"loss/{position:03}/{name}"] = np.array(total)  # the position keeps the losses in order
        for index, moments in self._optimiser.state_dict()["state"].items():
            for name, value in moments.items():
                state[f"adam/{index}/{name}"] = value.cpu().numpy()
        return state

    def _restore(self, state: Mapping[str, Array]) -> None:
        """Continue exactly from what `state` returned, which may have been with another number of processes."""
        weights = {}
        moments = defaultdict[int, dict[str, torch.Tensor]](dict)
        for key, value in sorted(state.items()):
            match key.split("/", 2):
                case ["steps"]:
                    self._steps_done = int(value)
                case ["loss", _, name] if self._distributed.is_main:
                    self._loss_totals[name] = float(value)
                case ["weights", name]:
                    weights[name] = value
                case ["adam", index, name]:
                    moments[int(index)][name] = torch.tensor(value)
        self._model.set_weights(weights)
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})

    @torch.no_grad()
    def _fit_standardisers(self) -> None:
        """Fit the model's standardisers on a sample of the training photos, and give all processes the same weights."""
        if not self._model.record.has_teachers_heads:  # which come with its standardisers
            order = np.random.default_rng(0).permutation(len(self._paths))
            sample = [self._paths[index] for index in order[:_STATISTICS_PHOTOS]]
            self._model.fit_standardisers(self._features.for_evaluation(sample))
        self._model.set_weights(self._distributed.broadcast(self._model.weights()))

    def _plan_steps(self, epoch: int) -> list[_Step]:
        """Shuffle the photos into the epoch's steps."""
        config = self._config
        photo_count = len(self._paths)
        batches_per_step = config.accumulate * self._distributed.world_size
        random = np.random.default_rng([config.seed, epoch])
        steps: list[_Step] = []
        step_count = steps_per_epoch(config, photo_count, self._distributed.world_size)
        while len(steps) < step_count:
            order = random.permutation(photo_count).tolist()
            seeds = random.integers(2**63, size=photo_count).tolist()
            batches = []
            for rows in batched(order, config.batch_size):
                batches.append(_Batch(rows, [seeds[row] for row in rows]))
            steps.extend(batched(batches, batches_per_step))
        return steps[:step_count]

    def _own_batches(self, step: _Step) -> list[_Batch]:
        """Pick this process's batches. In an epoch's last step there may be none."""
        return step[self._distributed.rank :: self._distributed.world_size]

    def _load_features(self, steps: list[_Step]) -> Iterator[Features]:
        """Start a lazy stream of the image features of this process's batches."""
        photos = []
        seeds = []
        for step in steps:
            for batch in self._own_batches(step):
                photos.append([self._paths[row] for row in batch.rows])
                seeds.append(batch.seeds)
        return self._features.for_training(photos, seeds)

    def _backward(self, features: Iterator[Features], rows: list[int], weight: float, epoch: int) -> dict[str, float]:
        """Run the next batch of `features` forward, add its gradients times `weight`, and return its losses."""
        model = self._model
        batch = next(features)
        with mixed_precision(model.device):
            losses = self._objective.losses(model.standardise(batch), rows)
        if not losses:  # none of these photos has a label that the model knows
            return {}
        terms = torch.stack(list(losses.values()))
        values = dict(zip(losses, terms.tolist(), strict=True))
        _check_finite(values, epoch, bool(self._config.folds))
        if self._parameters:  # a student may have only its standardisers to fit
            if not terms.requires_grad:
                raise CzslError(f"No weight that trains affects {' or '.join(losses)}. Change the setting losses.")
            self._scaler.scale(weight * terms.sum()).backward()
        return values

    def _step(self) -> None:
        """Sum the gradients over all processes, and take one optimiser step."""
        # A process that had no batch in this step has no gradients, and has not yet initialised its loss scaler.
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self._scaler.scale(torch.zeros((), device=self._model.device))

        self._distributed.all_reduce(gradients)
        if self._config.max_grad_norm:
            self._scaler.unscale_(self._optimiser)
            torch.nn.utils.clip_grad_norm_(self._parameters, self._config.max_grad_norm)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()

    def _set_learning_rates(self, progress: float, step: int) -> None:
        """Apply the schedule, where `progress` goes from 0 to 1 over the whole of training, and `step` from 0."""
        config = self._config
        factor = min((step + 1) / (config.warmup_steps + 1), 1.0)
        if config.schedule == "cosine":
            factor *= (1 + math.cos(math.pi * progress)) / 2
        rates = (config.learning_rate, config.adapt_learning_rate, config.text_learning_rate or config.learning_rate)
        for group, rate in zip(self._optimiser.param_groups, rates, strict=True):
            assert rate is not None, "the method's defaults fill this in"
            group["lr"] = rate * factor

    def _sum_loss_totals(self) -> dict[str, float]:
        """Add up each loss over all processes."""
        by_process = self._distributed.all_gather(self._loss_totals)
        names = dict.fromkeys(name for totals in by_process for name in totals)
        return {name: sum(totals[name] for totals in by_process) for name in names}

    def _move_loss_totals_to_main_process(self) -> None:
        """Prepare for a checkpoint within an epoch, which only the main process writes."""
        totals = self._sum_loss_totals()
        self._loss_totals = defaultdict(float, totals if self._distributed.is_main else {})

    def _metrics(self, scorer: Scorer, queries: Array) -> Metrics:
        # A student of a run with folds is validated on that run's training photos.
        return (
            HeldOut.of(queries, self._val.labels, self._model.task.folds, self.validation_checksums)
            .sweep(scorer)
            .metrics()
        )


def steps_per_epoch(config: TrainConfig, photo_count: int, process_count: int) -> int:
    """Count an epoch's optimiser steps. A small data set is repeated, towards `min_epoch_steps`."""
    in_one_pass = math.ceil(photo_count / (config.batch_size * config.accumulate * process_count))
    passes = min(math.ceil((config.min_epoch_steps or 1) / in_one_pass), _MAX_PASSES_PER_EPOCH)
    return min(passes * in_one_pass, config.max_epoch_steps or passes * in_one_pass)


def _count_photos(step: _Step) -> int:
    return sum(len(batch.rows) for batch in step)


def _check_finite(losses: Mapping[str, float], epoch: int, has_folds: bool) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            kept = f"The run keeps what it had after epoch {epoch - 1}." if epoch > 1 else "No run was written."
            kept = "No final model was trained." if has_folds else kept
            raise CzslError(f"The {name} loss became {value} in epoch {epoch}. {kept} Lower learning_rate.")


def _parameter_groups(model: Model, config: TrainConfig) -> list[list[torch.nn.Parameter]]:
    """Group the trainable parameters by their rate: `learning_rate`, `adapt_learning_rate`, `text_learning_rate`."""
    text_names = model.text_parameters() if config.text_learning_rate else set()
    trainable = {name: parameter for name, parameter in model.method.named_parameters() if parameter.requires_grad}
    heads = [parameter for name, parameter in trainable.items() if name not in text_names]
    image_encoder = [parameter for parameter in model.tower.parameters() if parameter.requires_grad]
    text = [parameter for name, parameter in trainable.items() if name in text_names]
    return [heads, image_encoder, text]
