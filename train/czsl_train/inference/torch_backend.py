"""Runs a trained model in PyTorch behind the runtime's backend interface, in fp32 and with its text already encoded."""

import dataclasses

import numpy as np

from czsl_core.types import Array, World
from czsl_core.vocabulary import union
from czsl_runtime.backends.base import Backend, Frames, Outputs
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Calibration, Scorer
from czsl_runtime.session import Session
from czsl_train.devices import choose_device
from czsl_train.inference.extend_vocabulary import build_extended_scorer, load_with_vocabulary
from czsl_train.inference.feasibility import feasibility, keep_feasible
from czsl_train.model import Model
from czsl_train.run import Run


class TorchBackend(Backend):
    """Embeds photos in PyTorch, and scores them in numpy.

    Args:
        model: A model that is ready for inference, on its device.
        scorer: The scorer of its candidate pairs.
    """

    name = "torch"
    top_k = GRAPH_TOP_K

    def __init__(self, model: Model, scorer: Scorer) -> None:
        self.model = model
        self._scorer = scorer
        self._offsets = scorer.offsets()

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        """Embed and rank one batch."""
        queries = self.model.encode(np.asarray(frames))
        scores, columns = self._scorer.rank(queries, self.top_k, self._offsets)
        return Outputs(scores, columns, queries if with_queries else None)

    def set_offsets(self, offsets: Array) -> None:
        """Replace the offsets that are added to the pairs' scores."""
        self._offsets = offsets

    def close(self) -> None:
        """Do nothing, since torch frees the model along with this object."""


def load_run(
    run: Run, world: World, extra_pairs: Array | None = None, device: str = "auto", feasible: bool = False
) -> Session:
    """Load a run so that it predicts as a bundle exported from it would.

    Args:
        run: The trained run.
        world: "closed" for the pairs of its data set, or "open" for every state with every object.
        extra_pairs: [N, 2] further pairs to choose among.
        device: A torch device, or "auto".
        feasible: Whether to drop implausible pairs.

    Returns:
        A session with a calibrated scorer.

    Raises:
        CzslError: If the run cannot be loaded on that device, or no feasibility threshold can be chosen.
    """
    model = Model.load(run)
    model.place(choose_device(device))
    pairs = model.candidates(world)
    if extra_pairs is not None:
        pairs = union(pairs, extra_pairs)
    scorer, _ = deployed_scorer(run, model.build_scorer(pairs), feasible)
    return Session(run.record.framing, scorer, TorchBackend(model, scorer))


def load_relabelled(run: Run, bundle: Bundle) -> Session:
    """Load a run so that it predicts as a relabelled bundle does.

    Args:
        run: The run that the bundle was exported from.
        bundle: The relabelled bundle.

    Returns:
        A session with the bundle's labels. Its biases and confidence calibration are copied from the bundle, since
        they may have been fitted on other photos than the run's.

    Raises:
        CzslError: If the run cannot be loaded with the bundle's words.
    """
    bundle_scorer = bundle.scorer
    added_words = bundle.manifest.added_words
    descriptions = added_words.descriptions if added_words else None
    vocabulary = run.record.vocabulary.joined(bundle_scorer.vocabulary)
    model = load_with_vocabulary(run, vocabulary, descriptions)
    model.place(choose_device())

    scorer = build_extended_scorer(model, bundle_scorer.vocabulary, bundle_scorer.pairs)
    scorer = dataclasses.replace(
        scorer, bias=bundle_scorer.bias, confidence=bundle_scorer.confidence, word_biases=bundle_scorer.word_biases
    )
    return Session(run.record.framing, scorer, TorchBackend(model, scorer))


def deployed_scorer(run: Run, scorer: Scorer, feasible: bool) -> tuple[Scorer, Calibration]:
    """Fit a scorer on the run's stored validation queries: first the feasible pairs, then the bias and confidence.

    Args:
        run: The trained run.
        scorer: A scorer from `Model.build_scorer`.
        feasible: Whether to drop implausible pairs.

    Returns:
        The calibrated scorer, and the record of its calibration.

    Raises:
        CzslError: If `feasible` is set, and the validation photos lack either seen or unseen pairs.
    """
    task = run.task()
    validation = run.validation()
    if feasible:
        table = feasibility(task.seen_pairs, task.state_similarity, task.object_similarity)
        scorer = keep_feasible(scorer, table, validation.queries, validation.labels)
    return scorer.calibrated(validation.queries, validation.labels)
