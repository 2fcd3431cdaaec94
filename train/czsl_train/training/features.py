"""Supplies the image encoder's features of photos: from the cache if they cannot change, and otherwise computed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from czsl_core.images.prefetch import batched, prefetch_map_batches
from czsl_core.types import Array
from czsl_train.backbones.base import Features
from czsl_train.config import TrainConfig
from czsl_train.devices import autocast_dtype, computing_in
from czsl_train.model import Model
from czsl_train.training.augmentation import random_view
from czsl_train.training.distributed import Distributed
from czsl_train.training.feature_cache import FeatureCache
from czsl_train.training.precision import choose_precision

_EVALUATION_BATCH = 32
# How many values of a fine-tuned encoder's features are kept, so that a method's tuning need not run it again.
_MAX_KEPT_VALUES = 1 << 27
# On a CPU, flash attention's backward pass in bf16 is slower than the plain one, which small images have room for.
_MAX_PLAIN_PIXELS = 160 * 160
_SLOW_PASS_ADVICE = "Later runs reuse it. For a quick first try, at some cost in accuracy, add --backbone small."
_SINGLE_PROCESS = Distributed()


class FeatureSource:
    """Turns photos into the image features of a model that is already on its device.

    Fine-tuning the image encoder rules out the cache for all photos, and augmentation for the training photos.
    """

    def __init__(self, model: Model, config: TrainConfig) -> None:
        self._model = model
        self._augment = config.augment
        self._is_frozen = config.adapt == "none"
        self._may_use_16_bits = config.feature_precision != "fp32"
        cache_gb = config.cache_gb if self._is_frozen else 0
        self._open_cache = partial(FeatureCache, model.backbone, model.example, cache_gb, model.device)
        self._cache = self._open_cache()
        self._kept: dict[tuple[Path, ...], list[Features]] = {}

    def prepare(
        self, training: Sequence[Path], others: Sequence[Path], distributed: Distributed = _SINGLE_PROCESS
    ) -> None:
        """Choose the encoder's precision, and fill the cache with the photos whose features will not change.

        `others` are photos that will only be evaluated. The processes of each machine share the work.
        """
        if self._may_use_16_bits:
            precision = choose_precision([*training, *others], self._model.device, self._encode_sample)
            self._cache = self._open_cache(precision)
        photos = others if self._augment else [*training, *others]
        setup = self._model.method.setup
        advice = _SLOW_PASS_ADVICE if training and setup.aligned and not setup.distilled else ""
        self._cache.fill(photos, distributed.local_rank, distributed.local_world_size, advice)

    def for_training(self, batches: Sequence[Sequence[Path]], seeds: Sequence[Sequence[int]]) -> Iterator[Features]:
        """Stream the features of training batches, which carry gradients if the image encoder is fine-tuned.

        `seeds` has the layout of `batches`, and decides each photo's augmentation if that is turned on.
        """
        self._kept = {}
        if self._augment:
            return self._compute(batches, seeds)
        if self._is_frozen:
            return self._cache.batches(batches)
        return self._compute(batches)

    def for_evaluation(self, photos: Sequence[Path]) -> Iterator[Features]:
        """Stream the features of photos, in batches and in order, without augmentation."""
        batches = list(batched(photos, _EVALUATION_BATCH))
        if self._is_frozen:
            return self._cache.batches(batches)
        if len(photos) * self._model.example.tokens.numel() > _MAX_KEPT_VALUES:
            return self._compute(batches)
        if tuple(photos) not in self._kept:
            self._kept = {tuple(photos): list(self._compute(batches))}
        return iter(self._kept[tuple(photos)])

    @torch.no_grad()
    def queries(self, photos: Sequence[Path]) -> Array:
        """Embed N photos as queries [N, Q, D], where N may be 0. This puts the model in evaluation mode."""
        model = self._model.eval()
        if not photos:  # only a forward pass tells Q and D
            example = Features(model.example.pooled.to(model.device), model.example.tokens.to(model.device))
            return model.heads(example).cpu().numpy()[:0]
        batches = [model.heads(features).cpu().numpy() for features in self.for_evaluation(photos)]
        return np.concatenate(batches)

    def _compute(
        self, batches: Sequence[Sequence[Path]], seeds: Sequence[Sequence[int]] | None = None
    ) -> Iterator[Features]:
        """Run the image encoder on each batch, while the next one is decoded. Photos are augmented if given seeds."""
        model = self._model
        preprocessing = model.backbone.preprocessing

        def load_pixels(position: tuple[int, int]) -> Array:
            batch, row = position
            image = preprocessing.decode(batches[batch][row])
            if seeds is not None:
                image = random_view(image, np.random.default_rng(seeds[batch][row]))
            return preprocessing.apply(image)

        positions = []
        for batch, photos in enumerate(batches):
            positions.append([(batch, row) for row in range(len(photos))])
        for images in prefetch_map_batches(load_pixels, positions):
            pixels = torch.from_numpy(np.stack(images)).to(model.device)
            with self._arithmetic():
                pooled, tokens = model.tower(pixels)
            yield Features(pooled.float(), tokens.float())

    def _encode_sample(self, photos: Sequence[Path], precision: torch.dtype) -> Features:
        self._cache = self._open_cache(precision)
        self._cache.fill(photos)
        with torch.no_grad():
            (features,) = self._cache.batches([photos]) if self._is_frozen else self._compute([photos])
        return features

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """Enter the precision that `prepare` chose, or while the encoder learns on a GPU, the one for gradients."""
        model = self._model
        is_learning = not self._is_frozen and torch.is_grad_enabled() and model.training
        dtype = (autocast_dtype(model.device) if is_learning else None) or self._cache.precision
        is_cpu_bf16 = model.device.type == "cpu" and dtype == torch.bfloat16
        with ExitStack() as contexts:

            def start_rounding(*_: object) -> None:
                contexts.enter_context(computing_in(dtype, model.device))

            if is_cpu_bf16 and not (self._is_frozen or is_learning):
                # On small images, most of bf16's error arises up to the end of the first block.
                contexts.enter_context(model.tower.blocks()[0].register_forward_hook(start_rounding))
            else:
                start_rounding()
            if is_cpu_bf16 and is_learning and math.prod(model.backbone.preprocessing.shape) <= _MAX_PLAIN_PIXELS:
                contexts.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield
