"""A frozen tower's output for each photo, cached on disk by content."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL
import torch

from czsl_core.errors import CzslError
from czsl_core.images.prefetch import batched, prefetch_map_batches
from czsl_core.io.files import read_checked, sha256, write_checked
from czsl_core.log import log, log_time_estimate, track
from czsl_core.types import Array
from czsl_train.backbones.base import Backbone, Features
from czsl_train.cache_dir import cache_room, cache_root, cache_subfolder
from czsl_train.devices import mixed_precision

# Part of the key: raise it whenever the same photo, tower and preprocessing would give other tokens.
_RECIPE = 1
_TOWER_BATCH = 16


class FeatureCache:
    """Holds one fp16 file for each photo, until all towers' files together reach `limit_gb`.

    Photos past the limit are computed whenever they are needed, and rounded alike.
    """

    def __init__(self, backbone: Backbone, shapes: Features, limit_gb: float, device: torch.device) -> None:
        self._backbone, self._device, self._limit_gb = backbone, device, limit_gb
        self._pooled_size, self._token_shape = shapes.pooled.shape[1], shapes.tokens.shape[1:]
        self._file_size = 2 * (self._pooled_size + self._token_shape.numel()) + 4
        # The device is in the key because a GPU computes tokens in half precision.
        tower = backbone.vision
        work = (tower.layers, len(tower.blocks()), tower.merge_before)
        pixels = (backbone.preprocessing, tower.mean.tolist(), tower.inverse_std.tolist(), PIL.__version__)
        key = (_RECIPE, backbone.sources[0].checksum, pixels, work, device.type)
        # Existing caches spell the class so, and would otherwise fill the limit without being read.
        self._folder = cache_subfolder(repr((key, self._token_shape)).replace("Preprocessing(", "Framing("))
        self._files: dict[Path, Path] = {}

    def fill(self, photos: Sequence[Path], share: tuple[int, int] = (0, 1), advice: str = "") -> None:
        """Cache as many of `photos` as fit. With `share` (i, n), this is the i-th of n processes that do so.

        `advice` is given if that will take long.
        """
        if not self._limit_gb:
            return
        self._files.update((photo, self._folder / sha256(photo)) for photo in photos)
        missing = list({self._files[p]: p for p in photos[share[0] :: share[1]] if self._read(p) is None}.values())
        room = cache_room(self._limit_gb) // (self._file_size * share[1]) if missing else 0
        if room < len(missing):
            log.warning(
                "The token cache in %s has reached its limit of %g GB, so %d photos go through the tower "
                "in every epoch. Raise the setting cache_gb, or empty that folder.",
                *(cache_root(), self._limit_gb, len(missing) - room),
            )
        if missing := missing[:room]:
            log.info("Caching the tokens of %d photos in %s", len(missing), self._folder)
            batches = list(batched(missing, _TOWER_BATCH))
            timed = log_time_estimate(self._rows(batches), len(batches), "This pass over the photos", advice)
            rows = (row for batch in timed for row in batch)
            for photo, row in zip(track(missing, "Caching tokens", len(missing)), rows, strict=True):
                try:
                    write_checked(self._files[photo], row.tobytes())
                except OSError as error:
                    log.warning("%s cannot be written (%s). Going on uncached.", self._folder, error.strerror)
                    return

    def batches(self, batches: Sequence[Sequence[Path]]) -> Iterator[Features]:
        for rows in self._rows(batches):
            flat = torch.from_numpy(rows).to(self._device)
            pooled, tokens = flat[:, : self._pooled_size], flat[:, self._pooled_size :]
            yield Features(pooled.float(), tokens.float().unflatten(1, self._token_shape))

    def _rows(self, batches: Sequence[Sequence[Path]]) -> Iterator[Array]:
        """Batches of fp16 rows, each a photo's pooled vector and then its tokens."""
        for batch in prefetch_map_batches(self._row_or_pixels, batches):
            uncached = [i for i, item in enumerate(batch) if item.dtype == np.uint8]
            for chunk in batched(uncached, _TOWER_BATCH):
                for i, row in zip(chunk, self._compute(np.stack([batch[i] for i in chunk])), strict=True):
                    batch[i] = row
            yield np.stack(batch)

    def _row_or_pixels(self, photo: Path) -> Array:
        row = self._read(photo)
        return self._backbone.preprocessing.load(photo) if row is None else row

    def _read(self, photo: Path) -> Array | None:
        data = read_checked(self._files[photo]) if photo in self._files else None
        return None if data is None else np.frombuffer(data, dtype=np.float16)

    def _compute(self, pixels: Array) -> Array:
        # Kernels differ by batch size. With one size, a cache that was filled in two goes holds the same numbers.
        padded = pixels[np.arange(_TOWER_BATCH) % len(pixels)]
        with torch.no_grad(), mixed_precision(self._device):
            pooled, tokens = self._backbone.vision(torch.from_numpy(padded).to(self._device))
        rows = torch.cat([pooled.half(), tokens.flatten(1).half()], dim=1)[: len(pixels)]
        if not rows.isfinite().all():
            raise CzslError("The tower's tokens are not finite in fp16. Choose other layers, or another backbone.")
        return rows.cpu().numpy()
