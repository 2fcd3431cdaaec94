"""A run behind the runtime's backend interface, in fp32 with its text already encoded."""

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
    name = "torch"
    top_k = GRAPH_TOP_K

    def __init__(self, model: Model, scorer: Scorer) -> None:
        self.model, self._scorer, self._offsets = model, scorer, scorer.offsets()

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        queries = self.model.encode(np.asarray(frames))
        return Outputs(*self._scorer.rank(queries, self.top_k, self._offsets), queries if with_queries else None)

    def set_offsets(self, offsets: Array) -> None:
        self._offsets = offsets

    def close(self) -> None:
        """torch frees the model along with this object."""


def load_run(
    run: Run, world: World, extra_pairs: Array | None = None, device: str = "auto", feasible: bool = False
) -> Session:
    """As a bundle exported for `world` would be, with `extra_pairs` [N, 2] among the candidates."""
    model = Model.load(run)
    model.place(choose_device(device))
    pairs = model.candidates(world)
    scorer, _ = deployed_scorer(
        run, model.build_scorer(pairs if extra_pairs is None else union(pairs, extra_pairs)), feasible
    )
    return Session(run.record.framing, scorer, TorchBackend(model, scorer))


def load_relabelled(run: Run, bundle: Bundle) -> Session:
    """Over the labels of a relabelled bundle, and with its calibration, which may come from other photos."""
    like, added = bundle.scorer, bundle.manifest.added_words
    model = load_with_vocabulary(
        run, run.record.vocabulary.joined(like.vocabulary), added.descriptions if added else None
    )
    model.place(choose_device())
    scorer = build_extended_scorer(model, like.vocabulary, like.pairs)
    scorer = dataclasses.replace(scorer, bias=like.bias, confidence=like.confidence, word_biases=like.word_biases)
    return Session(run.record.framing, scorer, TorchBackend(model, scorer))


def deployed_scorer(run: Run, scorer: Scorer, feasible: bool) -> tuple[Scorer, Calibration]:
    """Make the choices that the run's validation queries are kept for: the feasible pairs, and then the bias."""
    task, validation = run.task(), run.validation()
    if feasible:
        table = feasibility(task.seen_pairs, task.state_similarity, task.object_similarity)
        scorer = keep_feasible(scorer, table, validation.queries, validation.labels)
    return scorer.calibrated(validation.queries, validation.labels)
