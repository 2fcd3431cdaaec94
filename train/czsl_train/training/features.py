"""Photos to the tower's features: from the cache while nothing changes them, and otherwise afresh."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from czsl_core.images.prefetch import batched, prefetch_map_batches
from czsl_core.types import Array
from czsl_train.backbones.base import Features
from czsl_train.config import TrainConfig
from czsl_train.devices import mixed_precision
from czsl_train.model import Model
from czsl_train.training.augmentation import random_view
from czsl_train.training.feature_cache import FeatureCache

_EVALUATION_BATCH = 32
_QUICK_WAY = "Later runs reuse it. For a quick first try, at some cost in accuracy, add --backbone small."


class FeatureSource:
    def __init__(self, model: Model, config: TrainConfig) -> None:
        self._model, self._augment, self._is_frozen = model, config.augment, config.adapt == "none"
        self._cache = FeatureCache(model.backbone, model.example, config.cache_gb, model.device)

    def prepare(self, training: Sequence[Path], others: Sequence[Path], share: tuple[int, int] = (0, 1)) -> None:
        """Cache whatever will be read unchanged. `share` is this process's place among those of its machine."""
        if self._is_frozen:
            setup = self._model.method.setup
            advice = _QUICK_WAY if training and setup.aligned and not setup.distilled else ""
            self._cache.fill([*(() if self._augment else training), *others], share, advice)

    def for_training(self, batches: Sequence[Sequence[Path]], seeds: Sequence[Sequence[int]]) -> Iterator[Features]:
        """`seeds` has one for each photo's augmentation."""
        if self._is_frozen and not self._augment:
            return self._cache.batches(batches)
        return self._afresh(batches, seeds if self._augment else None)

    def for_evaluation(self, photos: Sequence[Path]) -> Iterator[Features]:
        batches = list(batched(photos, _EVALUATION_BATCH))
        return self._cache.batches(batches) if self._is_frozen else self._afresh(batches, None)

    @torch.no_grad()
    def queries(self, photos: Sequence[Path]) -> Array:
        """[N, Q, D], also for no photos."""
        model = self._model.eval()
        empty = Features(*(part.to(model.device) for part in model.example))
        found = [model.heads(features).cpu().numpy() for features in self.for_evaluation(photos)]
        return np.concatenate(found) if found else model.heads(empty).cpu().numpy()[:0]

    def _afresh(self, batches: Sequence[Sequence[Path]], seeds: Sequence[Sequence[int]] | None) -> Iterator[Features]:
        model = self._model

        def load(place: tuple[int, int]) -> Array:
            batch, row = place
            image = model.backbone.preprocessing.decode(batches[batch][row])
            view = image if seeds is None else random_view(image, np.random.default_rng(seeds[batch][row]))
            return model.backbone.preprocessing.apply(view)

        places = [[(number, row) for row in range(len(batch))] for number, batch in enumerate(batches)]
        for pixels in prefetch_map_batches(load, places):
            with mixed_precision(model.device):
                pooled, tokens = model.tower(torch.from_numpy(np.stack(pixels)).to(model.device))
            yield Features(pooled.float(), tokens.float())
