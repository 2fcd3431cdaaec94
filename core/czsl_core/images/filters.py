"""The weights of Pillow's antialiased filters, for the resizes that Pillow does not compute."""

from typing import Literal

import numpy as np

from czsl_core.types import Array

Interpolation = Literal["bicubic", "bilinear"]

# How many pixels each filter reaches to either side, when it does not shrink.
_SUPPORT = {"bilinear": 1, "bicubic": 2}


def filter_reach(scale: float, interpolation: Interpolation) -> int:
    """Count the pixels that a filter reads to either side, when it shrinks an axis `scale` times."""
    return int(np.ceil(_SUPPORT[interpolation] * max(scale, 1)))


def filter_weights(offsets: Array, scale: float, interpolation: Interpolation) -> Array:
    """Evaluate the triangle filter, or Keys' cubic with a = -0.5, for an axis that shrinks `scale` times.

    `offsets` are from the centre of an output pixel to those of input pixels, measured in input pixels. The weights are
    not normalized.
    """
    distance = np.abs(offsets) / max(scale, 1)  # widening the filter is what antialiases
    if interpolation == "bilinear":
        return (1 - distance).clip(min=0)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = -0.5 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, far) * (distance < 2)
