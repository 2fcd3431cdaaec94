"""Shortens a schedule to fit a time limit beforehand, so that the learning rate still decays to zero."""

import math
import time

import torch

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_train.config import TrainConfig
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.training.distributed import Distributed
from czsl_train.training.examples import Examples
from czsl_train.training.features import FeatureSource
from czsl_train.training.trainer import steps_per_epoch

_TIMED_BATCHES = 4
# With fewer, a smaller encoder has not yet recovered from the change.
_MIN_STEPS = 50
# As shares of the encoder's forward and backward pass: the heads and the optimiser, and a pass without gradients.
_OVERHEAD = 0.1
_VALIDATION_COST = 0.45


class OutOfTime(CzslError):
    """Too little time is left to train."""

    def __str__(self) -> str:
        return "The time limit was reached."


def schedule_until(deadline: float, model: Model, examples: Examples, val_count: int) -> TrainConfig:
    """Time a fine-tuned encoder, and cut its epochs and their steps to end by `deadline`, a `time.monotonic()`."""
    config = model.record.config
    distributed = Distributed.from_environment()
    photo_seconds = _seconds_per_photo(model, examples, choose_device(config.device, distributed.local_rank))
    photo_seconds, seconds = distributed.broadcast((photo_seconds, deadline - time.monotonic()))
    step_seconds = (1 + _OVERHEAD) * photo_seconds * config.batch_size * config.accumulate
    validation_seconds = _VALIDATION_COST * photo_seconds * val_count / distributed.world_size
    whole_steps = steps_per_epoch(config, len(examples.paths), distributed.world_size)

    seconds -= validation_seconds  # of epoch 0
    epochs = min(max(math.ceil(seconds / (whole_steps * step_seconds + validation_seconds)), 1), config.epochs)
    steps = min(math.floor((seconds / epochs - validation_seconds) / step_seconds), whole_steps)
    if epochs * steps < min(_MIN_STEPS, config.epochs * whole_steps):
        raise OutOfTime
    minutes = epochs * (steps * step_seconds + validation_seconds) / 60
    log.info("Planning %d x %d steps, which will take about %d min", epochs, steps, math.ceil(minutes))
    return config.updated({"epochs": epochs, "max_epoch_steps": steps if steps < whole_steps else None})


def _seconds_per_photo(model: Model, examples: Examples, device: torch.device) -> float:
    """Time the encoder's forward and backward pass, and leave the model as it was."""
    model.place(device)
    features = FeatureSource(model.train(), model.record.config)
    features.prepare(examples.paths, ())
    photos = examples.paths[: model.record.config.batch_size]
    ends = []
    for batch in features.for_training([photos] * _TIMED_BATCHES, [range(len(photos))] * _TIMED_BATCHES):
        loss = batch.pooled.sum() + batch.tokens.sum()
        loss.backward()
        loss.item()  # waits for a GPU
        ends.append(time.perf_counter())
    model.zero_grad()
    model.place(torch.device("cpu"))
    return (ends[-1] - ends[0]) / (_TIMED_BATCHES - 1) / len(photos)  # the first batch warms up
