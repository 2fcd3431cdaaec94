"""Tells which photos a run or a bundle may be calibrated and judged on, whether or not it was trained with folds."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np

from czsl_core.data import load_dataset, load_for_folds
from czsl_core.data.dataset import Dataset, Split
from czsl_core.errors import CzslError
from czsl_core.images.checksum import short_checksums
from czsl_core.types import Array, StrPath
from czsl_runtime.calibration.held_out import Folds, HeldOut


class StoredModel(ABC):
    """The base class of runs and bundles."""

    @abstractmethod
    def folds(self) -> Folds | None:
        """Read the out-of-fold scores of the training photos, if the run had folds."""

    def held_out(self, photos: Split, queries: Array) -> HeldOut:
        """Join labelled photos with their `queries` [N, Q, D] from this model, or from one that was made from it."""
        return HeldOut.of_photos(photos, queries, self._folds)

    def is_out_of_fold(self, photos: Split) -> bool:
        """Tell whether any of the photos was trained on, and so is scored by a fold that held it out."""
        return self._folds is not None and bool(np.isin(short_checksums(photos.paths), self._folds.photos).any())

    def is_memorised(self, photos: Split) -> Array:
        """Mark the photos [N] that a model with folds learned from, and has no out-of-fold scores of."""
        if self._folds is None:
            return np.zeros(len(photos.paths), dtype=bool)
        never_held_out = self._folds.photos[~self._folds.is_held_out.any(axis=0)]
        return np.isin(short_checksums(photos.paths), never_held_out)

    def load_data(self, data: StrPath) -> Dataset:
        """Load a data set whose validation photos a faster form of this model can be calibrated and judged on.

        With folds, the photos that they reserve are the validation split.
        """
        if self._folds is None:
            return load_dataset(data)
        dataset = load_for_folds(data)
        photos = dataset.split("train")
        is_reserved = np.isin(short_checksums(photos.paths), self._folds.photos[self._folds.is_reserved])
        if not is_reserved.any():
            raise CzslError(f"{data} lacks the photos that the run was cross-validated on. Give the data that it had.")
        splits = {"train": photos.take(np.flatnonzero(~is_reserved)), "val": photos.take(np.flatnonzero(is_reserved))}
        return replace(dataset, splits={**dataset.splits, **splits})

    @cached_property
    def _folds(self) -> Folds | None:
        return self.folds()
