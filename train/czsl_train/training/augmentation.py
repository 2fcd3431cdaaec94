"""Random views of a training photo. Colours are left alone, because states are often colours."""

import math

import numpy as np
from PIL import Image

_SMALLEST_AREA, _MOST_STRETCH = 0.7, 1.15


def random_view(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """A crop of most of the image, mirrored half of the time."""
    side = math.sqrt(random.uniform(_SMALLEST_AREA, 1))
    stretch = math.sqrt(_MOST_STRETCH ** random.uniform(-1, 1))
    width = min(max(round(image.width * side * stretch), 1), image.width)
    height = min(max(round(image.height * side / stretch), 1), image.height)
    left, top = int(random.integers(image.width - width + 1)), int(random.integers(image.height - height + 1))
    view = image.crop((left, top, left + width, top + height))
    return view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else view
