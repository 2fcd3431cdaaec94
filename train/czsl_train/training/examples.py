"""What a model learns from, and one batch of it as the loss terms see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from czsl_core.data.dataset import Split
from czsl_core.types import Array
from czsl_train.backbones.base import Features
from czsl_train.model import Model
from czsl_train.training.trained_model import TrainedModel

_MIXUP_PROBABILITY = 0.75
# Under a half, so that a photo keeps its own label.
_MAX_MIXUP_WEIGHT = 0.4


@dataclass(frozen=True, eq=False)
class Examples:
    """The training photos, with labels and without, and any run that teaches on all of them.

    The `background` photos are only embedded, for the run to reject their like.
    """

    labelled: Split
    unlabelled: Sequence[Path] = ()
    teacher: TrainedModel | None = None
    background: Sequence[Path] = ()

    @cached_property
    def paths(self) -> tuple[Path, ...]:
        """All photos, the labelled ones first."""
        return (*self.labelled.paths, *self.unlabelled)


class Batch:
    """The standardised `features` of the photos at `rows` of `Examples.paths`.

    With the setting `mixup`, most photos move part of the way to another of the batch, so that the model also learns
    between them.
    """

    def __init__(self, model: Model, features: Features, rows: list[int]) -> None:
        self._model = model
        self.rows = np.array(rows)
        self._mixing: tuple[Tensor, Tensor] | None = None
        if model.record.config.mixup:
            partners = torch.randperm(len(rows), device=model.device)
            weights = _MAX_MIXUP_WEIGHT * torch.rand(len(rows), device=model.device)
            is_mixed = torch.rand(len(rows), device=model.device) < _MIXUP_PROBABILITY
            self._mixing = (partners, torch.where(is_mixed, weights, 0.0))
        self.features = Features(self._mixed(features.pooled), self._mixed(features.tokens))

    @cached_property
    def queries(self) -> Tensor:
        """The model's queries [B, Q, D]."""
        return self._model.method.queries(self.features).float()

    def targets(self, of_all_photos: Array) -> Tensor:
        """Take this batch's rows of an array [N, ...], mixed as its features are."""
        return self._mixed(torch.from_numpy(of_all_photos[self.rows]).to(self._model.device))

    def _mixed(self, values: Tensor) -> Tensor:
        if self._mixing is None:
            return values
        partners, weights = self._mixing
        return values.lerp(values[partners], weights.to(values.dtype).view(-1, *[1] * (values.ndim - 1)))
