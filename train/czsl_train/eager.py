"""A run behind the runtime's backend interface, in fp32 with its text already encoded."""

import numpy as np

from czsl_core.vocabulary import Array, World, union
from czsl_runtime.backends.base import Backend, Frames, Outputs
from czsl_runtime.predictor import LoadedModel
from czsl_runtime.scoring import Scorer
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.run import Run


class Eager(Backend):
    name = "torch"
    top_k = 16

    def __init__(self, model: Model, scorer: Scorer) -> None:
        self.model, self._scorer = model, scorer

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        queries = self.model.encode(np.asarray(frames))
        return Outputs(*self._scorer.rank(queries, self.top_k), queries if with_queries else None)

    def close(self) -> None:
        """torch frees the model along with this object."""


def load_run(run: Run, world: World, extra_pairs: Array | None = None, device: str = "auto") -> LoadedModel:
    """As a bundle exported for `world` would be, with `extra_pairs` [N, 2] among the candidates."""
    model, validation = Model.load(run), run.validation()
    model.place(choose_device(device))
    pairs = model.candidates(world)
    scorer = model.freeze(pairs if extra_pairs is None else union(pairs, extra_pairs))
    scorer, _ = scorer.calibrated(validation.queries, validation.labels)
    return LoadedModel(run.record.framing, scorer, Eager(model, scorer))
