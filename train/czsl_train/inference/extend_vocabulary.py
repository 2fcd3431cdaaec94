"""Gives a trained model words that it was not trained on."""

import dataclasses

import numpy as np
import torch

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_core.vocabulary import Descriptions, Vocabulary
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.backbones import load_backbone
from czsl_train.label_text import with_descriptions
from czsl_train.methods.offsets import WordOffsets
from czsl_train.model import Model
from czsl_train.run import Run


def load_with_vocabulary(run: Run, vocabulary: Vocabulary, descriptions: Descriptions | None = None) -> Model:
    """`vocabulary` starts with the run's own names. The others keep the vectors that the text tower gives them.

    `descriptions` are those of the new names.
    """
    if vocabulary == run.record.vocabulary:
        return Model.load(run)
    config = with_descriptions(run.record.config, descriptions or Descriptions())
    record, task = dataclasses.replace(run.record, vocabulary=vocabulary, config=config), run.task()
    task = dataclasses.replace(
        task,
        state_similarity=_padded(task.state_similarity, len(vocabulary.states)),
        object_similarity=_padded(task.object_similarity, len(vocabulary.objects)),
    )
    with torch.random.fork_rng(devices=[]):
        model = Model(load_backbone(record.config, record.towers)[0], record, task)
    weights = model.weights()
    offsets = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, WordOffsets)}
    for name, trained in run.weights().items():
        if trained.shape == weights[name].shape:
            weights[name] = trained
        elif name in offsets or weights[name][len(trained) :].any():
            weights[name][: len(trained)] = trained
        else:
            raise CzslError(f"{record.config.method} reads no words, so it cannot take new ones. Train it with them.")
    return model.for_inference(weights)


def build_extended_scorer(model: Model, vocabulary: Vocabulary, pairs: Array) -> Scorer:
    """A scorer of `pairs` [C, 2] that has just the names of `vocabulary`, all of which the model must have."""
    scorer = model.build_scorer(model.vocabulary.translated(pairs, vocabulary))
    matrices = dict(scorer.matrices)
    if scorer.fusion.primitives:
        matrices["states"] = matrices["states"][[model.vocabulary.find("state", n) for n in vocabulary.states]]
        matrices["objects"] = matrices["objects"][[model.vocabulary.find("object", n) for n in vocabulary.objects]]
    return dataclasses.replace(scorer, vocabulary=vocabulary, pairs=pairs, matrices=matrices)


def _padded(similarity: Array, count: int) -> Array:
    padded = np.eye(count, dtype=similarity.dtype)
    padded[: len(similarity), : len(similarity)] = similarity
    return padded
