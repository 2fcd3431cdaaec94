"""Runs a trained model in PyTorch behind the runtime's backend interface, in fp32 and with its text already encoded."""

import dataclasses

import numpy as np

from czsl_core.options import Deployment
from czsl_core.types import Array
from czsl_export.inference.deployment import appearance_of, deployed_scorer
from czsl_export.inference.extend_vocabulary import build_extended_scorer, load_with_vocabulary
from czsl_runtime.backends.base import Backend, Frames, Outputs
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import calibrate
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.session import Session
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Run


class TorchBackend(Backend):
    """Embeds photos in PyTorch, and scores them in numpy. The model must be ready for inference, and on its device."""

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


def load_run(run: Run, deployment: Deployment, device: str = "auto") -> Session:
    """Load a run so that it predicts as a bundle exported from it with `deployment` would."""
    model = Model.load(run)
    model.place(choose_device(device))
    scorer, calibration = deployed_scorer(run, model, deployment)
    backend = TorchBackend(model, scorer)
    session = Session(run.record.framing, scorer, backend, RUN_FORMAT.identify(run.folder), "pair", appearance_of(run))
    return session.deciding(calibration.goal.decide)


def load_like(run: Run, bundle: Bundle) -> Session:
    """Load a run with the pairs of a bundle that was exported from it, and calibrate it for the same goal.

    The bundle must not have been relabelled. The session has learned no background.
    """
    model = Model.load(run)
    model.place(choose_device())
    scorer = model.build_scorer(bundle.scorer.pairs)
    scorer = dataclasses.replace(scorer, feasibility=bundle.scorer.feasibility, listed=bundle.scorer.listed)
    scorer, _ = calibrate(scorer, run.calibration_photos(), bundle.manifest.calibration.goal)
    return Session(run.record.framing, scorer, TorchBackend(model, scorer))


def load_relabelled(run: Run, bundle: Bundle) -> Session:
    """Load a run so that it predicts as a relabelled bundle of it does.

    The biases and the confidence calibration are copied from the bundle, since they may have been fitted on other
    photos than the run's.
    """
    bundle_scorer = bundle.scorer
    added_words = bundle.manifest.added_words
    descriptions = added_words.descriptions if added_words else None
    vocabulary = run.record.vocabulary.joined(bundle_scorer.vocabulary)
    model = load_with_vocabulary(run, vocabulary, descriptions)
    model.place(choose_device())

    scorer = build_extended_scorer(model, bundle_scorer.vocabulary, bundle_scorer.pairs)
    scorer = bundle.manifest.calibration.applied_to(dataclasses.replace(scorer, word_biases=bundle_scorer.word_biases))
    return Session(run.record.framing, scorer, TorchBackend(model, scorer))
