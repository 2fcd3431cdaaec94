"""Extends a trained model's vocabulary with states and objects that it was not trained on."""

import dataclasses
from collections.abc import Mapping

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
    """Load a run for inference, on the CPU, with a vocabulary of its own states and objects followed by new ones.

    New words keep the text encoder's own embeddings, of their `descriptions` if they have any.
    """
    if vocabulary == run.record.vocabulary:
        return Model.load(run)
    config = with_descriptions(run.record.config, descriptions or Descriptions())
    record = dataclasses.replace(run.record, vocabulary=vocabulary, config=config)
    task = run.task()
    task = dataclasses.replace(
        task,
        state_similarity=_pad_similarity(task.state_similarity, len(vocabulary.states)),
        object_similarity=_pad_similarity(task.object_similarity, len(vocabulary.objects)),
    )
    with torch.random.fork_rng(devices=[]):  # initialising the model must not use up the caller's random numbers
        backbone, _ = load_backbone(config, record.towers)
        model = Model(backbone, record, task)
    return model.for_inference(_extend_weights(run.weights(), model))


def build_extended_scorer(model: Model, vocabulary: Vocabulary, pairs: Array) -> Scorer:
    """Build an uncalibrated scorer for a `vocabulary` that may be a subset of the model's, in any order.

    The candidate `pairs` [C, 2] are indices into `vocabulary`.
    """
    scorer = model.build_scorer(model.vocabulary.translated(pairs, vocabulary))
    matrices = dict(scorer.matrices)
    if scorer.fusion.primitives:
        state_rows = [model.vocabulary.find("state", name) for name in vocabulary.states]
        object_rows = [model.vocabulary.find("object", name) for name in vocabulary.objects]
        matrices["states"] = matrices["states"][state_rows]
        matrices["objects"] = matrices["objects"][object_rows]
    return dataclasses.replace(scorer, vocabulary=vocabulary, pairs=pairs, matrices=matrices)


def _extend_weights(trained_weights: Mapping[str, Array], model: Model) -> dict[str, Array]:
    """Combine the trained weights with the rows that `model` was initialised with for its new words."""
    model.match_widths(trained_weights)
    weights = model.weights()
    offset_names = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, WordOffsets)}
    for name, trained in trained_weights.items():
        if trained.shape == weights[name].shape:
            weights[name] = trained
            continue
        # Offsets are meant to start at zero. Any other rows of zeros were not initialised from the text encoder.
        new_rows = weights[name][len(trained) :]
        if name not in offset_names and not new_rows.any():
            method = model.method.setup.config.method
            raise CzslError(f"{method} reads no words, so it cannot take new ones. Train it with them.")
        weights[name][: len(trained)] = trained
    return weights


def _pad_similarity(similarity: Array, count: int) -> Array:
    """Grow a matrix of word cosines to [count, count], with each new word similar only to itself."""
    trained_count = len(similarity)
    padded = np.eye(count, dtype=similarity.dtype)
    padded[:trained_count, :trained_count] = similarity
    return padded
