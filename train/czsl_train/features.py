"""Photos to the tower's features: from the cache while nothing changes them, and otherwise afresh."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from czsl_core.loading import batched, map_ahead
from czsl_core.vocabulary import Array
from czsl_train.augmentation import random_view
from czsl_train.config import TrainConfig
from czsl_train.devices import mixed_precision
from czsl_train.model import Model
from czsl_train.tokens import TokenCache
from czsl_train.towers.base import Features

_EVALUATION_BATCH = 32


class FeatureSource:
    def __init__(self, model: Model, config: TrainConfig) -> None:
        self._model, self._augment, self._is_frozen = model, config.augment, config.adapt == "none"
        self._cache = TokenCache(model.backbone, model.example, config.cache_gb, model.device)

    def prepare(self, training: Sequence[Path], others: Sequence[Path], share: tuple[int, int] = (0, 1)) -> None:
        """Cache whatever will be read unchanged. `share` is this process's place among those of its machine."""
        if self._is_frozen:
            self._cache.fill([*(() if self._augment else training), *others], share)

    def for_training(self, photos: Sequence[Path], size: int, seeds: Sequence[int]) -> Iterator[Features]:
        """`seeds` has one for each photo's augmentation."""
        if self._is_frozen and not self._augment:
            return self._cache.batches(photos, size)
        return self._afresh(photos, size, seeds if self._augment else None)

    def for_evaluation(self, photos: Sequence[Path]) -> Iterator[Features]:
        if self._is_frozen:
            return self._cache.batches(photos, _EVALUATION_BATCH)
        return self._afresh(photos, _EVALUATION_BATCH, None)

    @torch.no_grad()
    def queries(self, photos: Sequence[Path]) -> Array:
        """[N, Q, D], also for no photos."""
        model = self._model.eval()
        empty = Features(*(part.to(model.device) for part in model.example))
        found = [model.heads(features).cpu().numpy() for features in self.for_evaluation(photos)]
        return np.concatenate(found) if found else model.heads(empty).cpu().numpy()[:0]

    def _afresh(self, photos: Sequence[Path], size: int, seeds: Sequence[int] | None) -> Iterator[Features]:
        model = self._model

        def load(index: int) -> Array:
            image = model.backbone.framing.decode(photos[index])
            view = image if seeds is None else random_view(image, np.random.default_rng(seeds[index]))
            return model.backbone.framing.frame(view)

        for pixels in batched(map_ahead(load, range(len(photos)), ahead=size), size):
            with mixed_precision(model.device):
                pooled, tokens = model.tower(torch.from_numpy(np.stack(pixels)).to(model.device))
            yield Features(pooled.float(), tokens.float())
