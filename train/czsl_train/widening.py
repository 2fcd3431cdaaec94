"""Gives a trained model words that it was not trained on."""

import dataclasses

import numpy as np
import torch

from czsl_core.errors import CzslError
from czsl_core.vocabulary import Array, Descriptions, Vocabulary
from czsl_runtime.scoring import Scorer
from czsl_train.model import Model
from czsl_train.offsets import WordOffsets
from czsl_train.phrases import phrases_of, with_descriptions
from czsl_train.run import Run
from czsl_train.towers import load_backbone


def untrained_twins(vocabulary: Vocabulary) -> Vocabulary:
    """A second name for each, which no label has."""
    return Vocabulary(*(tuple(f"\0{name}" for name in names) for names in (vocabulary.states, vocabulary.objects)))


def load_widened(
    run: Run, vocabulary: Vocabulary, descriptions: Descriptions | None = None, with_twins: bool = False
) -> Model:
    """`vocabulary` starts with the run's own names. The others keep the vectors that the text tower gives them.

    `descriptions` are those of the new names. `with_twins` adds the `untrained_twins` of the run's, which the text
    tower reads as it read those before training.
    """
    record, task = run.record, run.task()
    if vocabulary == record.vocabulary:
        return Model.load(run)
    config = with_descriptions(record.config, descriptions or Descriptions())
    if with_twins:
        twins, phrases = untrained_twins(record.vocabulary), phrases_of(record.vocabulary, config)
        alike = Descriptions(
            dict(zip(twins.states, phrases.states, strict=True)), dict(zip(twins.objects, phrases.objects, strict=True))
        )
        vocabulary, config = vocabulary.joined(twins), with_descriptions(config, alike)
    record = dataclasses.replace(record, vocabulary=vocabulary, config=config)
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
    return model.settled(weights)


def freeze_as(model: Model, vocabulary: Vocabulary, pairs: Array) -> Scorer:
    """A scorer of `pairs` [C, 2] that has just the names of `vocabulary`, all of which the model must have."""
    scorer = model.freeze(model.vocabulary.translated(pairs, vocabulary))
    matrices = dict(scorer.matrices)
    if scorer.fusion.primitives:
        matrices["states"] = matrices["states"][[model.vocabulary.find("state", n) for n in vocabulary.states]]
        matrices["objects"] = matrices["objects"][[model.vocabulary.find("object", n) for n in vocabulary.objects]]
    return dataclasses.replace(scorer, vocabulary=vocabulary, pairs=pairs, matrices=matrices)


def _padded(similarity: Array, count: int) -> Array:
    padded = np.eye(count, dtype=similarity.dtype)
    padded[: len(similarity), : len(similarity)] = similarity
    return padded
