"""A finished run as a source of embeddings: a teacher, or a student that is being judged."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from czsl_core.types import Array
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training.distributed import Distributed
from czsl_train.training.features import FeatureSource


class TrainedModel:
    """A run, whose model is loaded when it is first needed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._queries: dict[tuple[Path, ...], Array] = {}

    @cached_property
    def model(self) -> Model:
        """The run's model, on the CPU."""
        return Model.load(self.run)

    def queries(self, photos: Sequence[Path]) -> Array:
        """Embed photos as queries [N, Q, D], once, on a GPU if there is one and the run was not set to the CPU."""
        key = tuple(photos)
        if key not in self._queries:
            config = self.run.record.config
            device_name = "cpu" if config.device == "cpu" else "auto"
            self.model.place(choose_device(device_name, Distributed.from_environment().local_rank))
            features = FeatureSource(self.model, config)
            features.prepare((), photos)
            self._queries[key] = features.queries(photos)
            self.model.place(torch.device("cpu"))  # leaves the GPU's memory to the student
        return self._queries[key]
