"""A run behind the runtime's backend interface, in fp32 with its text already encoded."""

import numpy as np

from czsl_core.vocabulary import Array, World, union
from czsl_runtime.backends.base import GRAPH_TOP_K, Backend, Frames, Outputs
from czsl_runtime.feasibility import feasibility, keep_feasible
from czsl_runtime.predictor import LoadedModel
from czsl_runtime.scoring import Calibration, Scorer
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.run import Run


class Eager(Backend):
    name = "torch"
    top_k = GRAPH_TOP_K

    def __init__(self, model: Model, scorer: Scorer) -> None:
        self.model, self._scorer = model, scorer

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        queries = self.model.encode(np.asarray(frames))
        return Outputs(*self._scorer.rank(queries, self.top_k), queries if with_queries else None)

    def close(self) -> None:
        """torch frees the model along with this object."""


def load_run(
    run: Run, world: World, extra_pairs: Array | None = None, device: str = "auto", feasible: bool = False
) -> LoadedModel:
    """As a bundle exported for `world` would be, with `extra_pairs` [N, 2] among the candidates."""
    model = Model.load(run)
    model.place(choose_device(device))
    pairs = model.candidates(world)
    scorer, _ = deployed_scorer(
        run, model.freeze(pairs if extra_pairs is None else union(pairs, extra_pairs)), feasible
    )
    return LoadedModel(run.record.framing, scorer, Eager(model, scorer))


def deployed_scorer(run: Run, scorer: Scorer, feasible: bool) -> tuple[Scorer, Calibration]:
    """Make the choices that the run's validation queries are kept for: the feasible pairs, and then the bias."""
    task, validation = run.task(), run.validation()
    if feasible:
        table = feasibility(task.seen_pairs, task.state_similarity, task.object_similarity)
        scorer = keep_feasible(scorer, table, validation.queries, validation.labels)
    return scorer.calibrated(validation.queries, validation.labels)
