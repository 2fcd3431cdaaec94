"""Tells which photos a run or a bundle may be calibrated and judged on, whether or not it was trained with folds."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from czsl_core.data import load_dataset, load_for_folds
from czsl_core.data.dataset import Dataset, Split
from czsl_core.errors import CzslError
from czsl_core.images.known_photos import KnownPhotos
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_runtime.calibration.held_out import Folds, HeldOut

PHOTOS = "photos.safetensors"


class StoredModel(ABC):
    """The base class of runs and bundles."""

    @abstractmethod
    def folds(self) -> Folds | None:
        """Read the out-of-fold scores of the training photos, if the run had folds."""

    @abstractmethod
    def learned(self) -> KnownPhotos:
        """Read what is kept of the photos that the model learned from."""

    def held_out(self, photos: Split, queries: Array) -> HeldOut:
        """Join labelled photos with their `queries` [N, Q, D] from this model, or from one that was made from it."""
        return HeldOut.of(queries, photos.labels, self._folds, self._identify(photos) if self._folds else None)

    def is_out_of_fold(self, photos: Split) -> bool:
        """Tell whether any of the photos was trained on, and so is scored by a fold that held it out."""
        return self._folds is not None and bool(np.isin(self._identify(photos), self._folds.photos).any())

    def is_memorised(self, photos: Split) -> Array:
        """Mark the photos [N] that the model learned from, and has no out-of-fold scores of."""
        memorised = self._learned.checksums
        if self._folds:
            memorised = np.setdiff1d(memorised, self._folds.photos[self._folds.is_held_out.any(axis=0)])
        return np.isin(self._identify(photos), memorised)

    def checked(self, photos: Split, name: str) -> Split:
        """Leave out of the split `name` the photos that `is_memorised` marks, unless it is the training split."""
        if name == "train" or not photos.paths:
            return photos
        is_left_out = self.is_memorised(photos)
        if is_left_out.all():
            raise CzslError(
                "The model learned from these photos and has no out-of-fold scores of them. "
                "Give others, or the data with the split that it was trained on."
            )
        if not is_left_out.any():
            return photos
        log.warning("%d photos are left out, because the model learned from them or their copies.", is_left_out.sum())
        return photos.take(np.flatnonzero(~is_left_out))

    def load_data(self, data: StrPath) -> Dataset:
        """Load a data set whose validation photos a faster form of this model can be calibrated and judged on.

        With folds, the photos that they reserve are the validation split.
        """
        if self._folds is None:
            return load_dataset(data)
        dataset = load_for_folds(data)
        photos = dataset.split("train")
        is_reserved = np.isin(self._identify(photos), self._folds.photos[self._folds.is_reserved])
        if not is_reserved.any():
            raise CzslError(f"{data} lacks the photos that the run was cross-validated on. Give the data that it had.")
        splits = {"train": photos.take(np.flatnonzero(~is_reserved)), "val": photos.take(np.flatnonzero(is_reserved))}
        return replace(dataset, splits={**dataset.splits, **splits})

    def _identify(self, photos: Split) -> Array:
        new = [path for path in photos.paths if path not in self._identities]
        self._identities.update(zip(new, self._learned.identify(new).tolist(), strict=True))
        return np.array([self._identities[path] for path in photos.paths], dtype=np.int64)

    @cached_property
    def _identities(self) -> dict[Path, int]:
        return {}

    @cached_property
    def _learned(self) -> KnownPhotos:
        return self.learned()

    @cached_property
    def _folds(self) -> Folds | None:
        return self.folds()
