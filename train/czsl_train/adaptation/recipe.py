"""The defaults with which `adapt = lora-all` trains the image encoder on small images."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from czsl_core.images.decoding import decode
from czsl_train.config import TrainConfig

# Shared with the students that are validated on labelled photos.
LORA_SETTINGS: dict[str, Any] = {
    "adapt": "lora-all",
    "lora_rank": 16,
    "adapt_learning_rate": 7e-4,
    "warmup_steps": 20,
    "max_grad_norm": 5.0,
}
_IMAGE_SIZE = 112
_BATCH_SIZE = 32
# Epochs are added until training shows it this many photos, or has the usual number of them.
_PHOTOS_SHOWN = 20_000
_SAMPLE_PHOTOS = 32
_MAX_ASPECT_RATIO = 3.0


def adaptation_defaults(settings: Mapping[str, Any], photos: Sequence[Path], bit_depth: int | None) -> dict[str, Any]:
    """Choose the settings that the user's own `settings` leave open, for these training `photos`. There may be none."""
    if settings.get("adapt") != "lora-all" or not photos:
        return {}
    epochs = min(math.ceil(_PHOTOS_SHOWN / len(photos)), TrainConfig.epochs)
    defaults = LORA_SETTINGS | {"epochs": epochs, "batch_size": _BATCH_SIZE}
    if not settings.keys() & {"backbone", "image_size", "merge_before"}:
        defaults |= {"image_size": _IMAGE_SIZE, "aspect_ratio": typical_aspect_ratio(photos, bit_depth)}
    return {name: value for name, value in defaults.items() if name not in settings}


def typical_aspect_ratio(photos: Sequence[Path], bit_depth: int | None) -> float:
    """Find the median width over height of a sample of the photos, within limits."""
    sample = sorted(photos)[:: math.ceil(len(photos) / _SAMPLE_PHOTOS)]
    sizes = (decode(photo, _IMAGE_SIZE, bit_depth=bit_depth).size for photo in sample)
    ratio = statistics.median(width / height for width, height in sizes)
    return round(min(max(ratio, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO), 2)
