"""Gives a trained model words that it was not trained on."""

import dataclasses

import numpy as np
import torch

from czsl_core.errors import CzslError
from czsl_core.vocabulary import Array, Vocabulary
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.towers import load_backbone


def load_widened(run: Run, vocabulary: Vocabulary) -> Model:
    """`vocabulary` starts with the run's own names. The others keep the vectors that the text tower gives them."""
    record, task = dataclasses.replace(run.record, vocabulary=vocabulary), run.task()
    task = dataclasses.replace(
        task,
        state_similarity=_padded(task.state_similarity, len(vocabulary.states)),
        object_similarity=_padded(task.object_similarity, len(vocabulary.objects)),
    )
    with torch.random.fork_rng(devices=[]):
        model = Model(load_backbone(record.config, record.towers)[0], record, task)
    weights = model.weights()
    for name, trained in run.weights().items():
        if trained.shape == weights[name].shape:
            weights[name] = trained
        elif weights[name][len(trained) :].any():
            weights[name][: len(trained)] = trained
        else:
            raise CzslError(f"{record.config.method} reads no words, so it cannot take new ones. Train it with them.")
    return model.settled(weights)


def _padded(similarity: Array, count: int) -> Array:
    padded = np.eye(count, dtype=similarity.dtype)
    padded[: len(similarity), : len(similarity)] = similarity
    return padded
