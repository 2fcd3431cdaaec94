"""Data augmentation: random crops and flips. Colours are left alone, because states are often colours."""

import math

import numpy as np
from PIL import Image

_MIN_CROP_AREA = 0.7
_MAX_ASPECT_CHANGE = 1.15


def random_view(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Crop a photo at random to most of its area, without resizing it, and mirror it half of the time."""
    scale = math.sqrt(random.uniform(_MIN_CROP_AREA, 1))
    stretch = math.sqrt(_MAX_ASPECT_CHANGE ** random.uniform(-1, 1))
    width = _whole_pixels(image.width * scale * stretch, image.width)
    height = _whole_pixels(image.height * scale / stretch, image.height)
    left = int(random.integers(image.width - width + 1))
    top = int(random.integers(image.height - height + 1))
    view = image.crop((left, top, left + width, top + height))
    if random.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return view


def _whole_pixels(length: float, limit: int) -> int:
    """Round a length, and keep it from 1 to `limit`."""
    return min(max(round(length), 1), limit)
