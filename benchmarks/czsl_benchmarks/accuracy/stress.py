"""Disturbs photos as a station's light and lens might, to show beforehand what that would cost."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageFilter

from czsl_benchmarks.accuracy.outcomes import Outcomes
from czsl_core.types import Array

# A blur's radius is in pixels of an input with this longer side, so that it is the same for models of any size.
_SIDE = 224


@dataclass(frozen=True)
class Stress:
    """How a model does under one `condition`. `accuracy` is that of its decisions, unsure or not."""

    condition: str
    accuracy: float
    outcomes: Outcomes


def with_gains(pixels: Array, gains: tuple[float, ...]) -> Array:
    """Multiply the red, green and blue of an image [H, W, 3], or all by one gain."""
    return (pixels * np.array(gains, dtype=np.float32)).round().clip(0, 255).astype(np.uint8)


def _blurred(pixels: Array, radius: float) -> Array:
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius * max(pixels.shape) / _SIDE)))


def _noisy(pixels: Array, deviation: float) -> Array:
    noise = np.random.default_rng(zlib.crc32(pixels.tobytes())).normal(0, deviation, pixels.shape)
    return with_gains(pixels + noise, (1,))


# Each takes a preprocessed image.
CONDITIONS: dict[str, Callable[[Array], Array]] = {
    "warm light": partial(with_gains, gains=(1.2, 0.88, 0.8)),
    "green light": partial(with_gains, gains=(0.9, 1.05, 0.9)),
    "cool light": partial(with_gains, gains=(0.85, 1.0, 1.2)),
    "underexposed": partial(with_gains, gains=(0.5,)),
    "overexposed": partial(with_gains, gains=(1.5,)),
    "blur": partial(_blurred, radius=3),
    "noise": partial(_noisy, deviation=12),
}
