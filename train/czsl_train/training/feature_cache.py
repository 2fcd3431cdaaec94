"""The feature cache: a frozen image encoder's output for each photo, stored on disk under the photo's checksum."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL
import torch

from czsl_core.errors import CzslError
from czsl_core.images.checksum import photo_checksum
from czsl_core.images.prefetch import batched, prefetch_map_batches
from czsl_core.io.eviction import mark_used
from czsl_core.io.files import read_checked, write_checked
from czsl_core.log import log, log_time_estimate, track
from czsl_core.types import Array
from czsl_train.backbones.base import Backbone, Features
from czsl_train.cache_dir import cache_root, cache_subfolder, make_room
from czsl_train.devices import computing_in

# Part of the key: raise it whenever the same photo, image encoder and preprocessing would give other features.
_CACHE_VERSION = 2
_ENCODER_BATCH = 16
_FP16_BYTES = 2
_CRC_BYTES = 4
PRECISION_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class NotFiniteError(CzslError):
    """Features have overflowed."""


class FeatureCache:
    """Gives the features of photos, from disk where possible.

    Each photo has one file, which holds one fp16 row: its pooled vector and then its tokens. Photos that are not
    cached are computed whenever they are needed, and rounded in the same way.

    The image encoder must be frozen and on `device`, and computes in `precision`. `example` gives only the shapes.
    `limit_gb` is for the files of all backbones together, and 0 turns the cache off.
    """

    def __init__(
        self,
        backbone: Backbone,
        example: Features,
        limit_gb: float,
        device: torch.device,
        precision: torch.dtype = torch.float32,
    ) -> None:
        self.precision = precision
        self._backbone = backbone
        self._device = device
        self._limit_gb = limit_gb
        self._pooled_width = example.pooled.shape[1]
        self._token_shape = example.tokens.shape[1:]
        self._folder = cache_subfolder(_cache_key(backbone, self._token_shape, device, precision))
        self._file_by_photo: dict[Path, Path] = {}

    def fill(self, photos: Sequence[Path], shard: int = 0, shard_count: int = 1, advice: str = "") -> None:
        """Cache as many photos as fit. Only photos that were given here are later looked up on disk.

        Processes that share the work give the same `photos`, and each its own `shard`, from 0. The user is told
        `advice` if this will take long.
        """
        if not self._limit_gb:
            return
        for photo in photos:
            self._file_by_photo[photo] = self._folder / photo_checksum(photo)
            mark_used(self._file_by_photo[photo])
        missing = self._uncached(photos[shard::shard_count])
        if not missing:
            return

        row_width = self._pooled_width + self._token_shape.numel()
        file_bytes = _FP16_BYTES * row_width + _CRC_BYTES
        shared_bytes = file_bytes * shard_count  # every process writes about as many files
        room = make_room(self._limit_gb, len(missing) * shared_bytes) // shared_bytes
        if room < len(missing):
            log.warning(
                "The feature cache in %s has reached its limit of %g GB, so %d photos go through the image encoder "
                "in every epoch. Raise the setting cache_gb, or empty that folder.",
                cache_root(),
                self._limit_gb,
                len(missing) - room,
            )
        if room:
            self._compute_and_write(missing[:room], advice)

    def batches(self, batches: Sequence[Sequence[Path]]) -> Iterator[Features]:
        """Read or compute the features of each batch of photos, as fp32 on the device."""
        for rows in self._rows(batches):
            flat = torch.from_numpy(rows).to(self._device)
            pooled = flat[:, : self._pooled_width].float()
            tokens = flat[:, self._pooled_width :].float()
            yield Features(pooled, tokens.unflatten(1, self._token_shape))

    def _uncached(self, photos: Sequence[Path]) -> list[Path]:
        """List one photo for each file that is missing or damaged. Copies of a photo share a file."""
        photo_by_file = {self._file_by_photo[photo]: photo for photo in photos if self._read(photo) is None}
        return list(photo_by_file.values())

    def _compute_and_write(self, photos: Sequence[Path], advice: str) -> None:
        bits = PRECISION_NAMES[self.precision]
        log.info("Encoding %d photos in %s, and caching their features in %s", len(photos), bits, self._folder)
        batches = list(batched(photos, _ENCODER_BATCH))
        timed_batches = log_time_estimate(self._rows(batches), len(batches), "This pass over the photos", advice)
        rows = (row for batch in timed_batches for row in batch)
        for photo, row in zip(track(photos, "Caching features", len(photos)), rows, strict=True):
            try:
                write_checked(self._file_by_photo[photo], row.tobytes())
            except OSError as error:
                log.warning("%s cannot be written (%s). Continuing without the cache.", self._folder, error.strerror)
                return

    def _rows(self, batches: Sequence[Sequence[Path]]) -> Iterator[Array]:
        """Yield each batch as fp16 rows [B, P + N * C]."""
        for items in prefetch_map_batches(self._row_or_pixels, batches):
            uncached = [index for index, item in enumerate(items) if item.dtype == np.uint8]
            for chunk in batched(uncached, _ENCODER_BATCH):
                pixels = np.stack([items[index] for index in chunk])
                for index, row in zip(chunk, self._compute(pixels), strict=True):
                    items[index] = row
            yield np.stack(items)

    def _row_or_pixels(self, photo: Path) -> Array:
        """Read a photo's fp16 row if it is cached, and otherwise its uint8 pixels. This runs on a worker thread."""
        row = self._read(photo)
        return self._backbone.preprocessing.load(photo) if row is None else row

    def _read(self, photo: Path) -> Array | None:
        if photo not in self._file_by_photo:
            return None
        data = read_checked(self._file_by_photo[photo])
        return None if data is None else np.frombuffer(data, dtype=np.float16)

    def _compute(self, pixels: Array) -> Array:
        """Run the image encoder on at most `_ENCODER_BATCH` photos, and return their rows."""
        # Kernels differ by batch size. With one size, a cache that was filled in two runs holds the same numbers.
        padded = pixels[np.arange(_ENCODER_BATCH) % len(pixels)]
        with torch.no_grad(), computing_in(self.precision, self._device):
            pooled, tokens = self._backbone.vision(torch.from_numpy(padded).to(self._device))
        padded_rows = torch.cat([pooled.half(), tokens.flatten(1).half()], dim=1)
        rows = padded_rows[: len(pixels)]
        if not rows.isfinite().all():
            raise NotFiniteError(
                "The image encoder's features are not finite in fp16. Choose other layers, or another backbone."
            )
        return rows.cpu().numpy()


def _cache_key(backbone: Backbone, token_shape: torch.Size, device: torch.device, precision: torch.dtype) -> str:
    """Describe everything but the photo that its features depend on."""
    encoder = backbone.vision
    weights_checksum = backbone.sources[0].checksum
    preprocessing = (backbone.preprocessing, encoder.mean.tolist(), encoder.inverse_std.tolist(), PIL.__version__)
    architecture = (encoder.layers, len(encoder.blocks()), encoder.merge_before)
    # The device is in the key because a GPU's convolutions round fp32 to TF32.
    key = (_CACHE_VERSION, weights_checksum, preprocessing, architecture, device.type, PRECISION_NAMES[precision])
    return repr((key, token_shape)) + (", nearest positions" if encoder.grid else "")
