"""Shrinks a large image to nearly Pillow's pixels, with vector instructions and without copying it.

Of OpenCV's fast resizes, only halving antialiases. So OpenCV halves the image, and BLAS applies Pillow's filter to
what is left, as a product with a band matrix along each axis.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from czsl_core.errors import require_opencv
from czsl_core.images.filters import Interpolation, filter_reach, filter_weights
from czsl_core.images.pixels import swap_red_and_blue
from czsl_core.types import Array

# Halving aliases, so it leaves the filter this much to shrink: on each axis, and in the geometric mean of the two.
MIN_SCALE = 2
_MIN_MEAN_SCALE = 2.4
# The output pixels of one product. More would multiply more zeros, and fewer would take more calls.
_BAND = 8
# Up to these sizes, OpenBLAS and OpenCV wake no threads of their own, which would compete with the model's.
_SERIAL_PRODUCTS = 1 << 18
_SERIAL_PIXELS = 1 << 16
# OpenCV rounds halves up, which brightens the mean of four pixels by this much on average.
_HALVING_BIAS = 1 / 8
# Correcting the bias of more halvings would darken a flat image by a level.
_MAX_HALVINGS = 3


@dataclass(frozen=True)
class Axis:
    """One axis of a resize: its lengths before and after, and the positions that are kept afterwards."""

    length: int
    new_length: int
    kept: range

    @property
    def scale(self) -> float:
        """How many times it shrinks."""
        return self.length / self.new_length


class _Band(NamedTuple):
    """The `weights` [outputs, inputs] of a few neighbouring output pixels."""

    outputs: slice
    inputs: slice
    weights: Array


def shrink(image: Array, rows: Axis, columns: Axis, interpolation: Interpolation) -> Array:
    """Resize a uint8 image [height, width, 3] to [kept rows, kept columns, 3], reading only the part that is kept.

    Both axes must shrink at least `MIN_SCALE` times. The image may be a view, such as a box in a frame.
    """
    if image.strides[2] < 0:  # OpenCV would copy a view such as frame[..., ::-1]
        return swap_red_and_blue(shrink(image[..., ::-1], rows, columns, interpolation))
    cv2 = require_opencv()
    halvings = _count_halvings(rows.scale, columns.scale)
    used_rows, vertical = _plan(rows, halvings, interpolation)
    used_columns, horizontal = _plan(columns, halvings, interpolation)

    image = image[used_rows, used_columns]
    for _ in range(halvings):
        image = _halve(cv2, image)
    image = _filter_rows(cv2, image, vertical, offset=-halvings * _HALVING_BIAS)
    return cv2.transpose(_filter_rows(cv2, cv2.transpose(image), horizontal, offset=0))


def _count_halvings(*scales: float) -> int:
    room = min(min(scales) / MIN_SCALE, math.sqrt(math.prod(scales)) / _MIN_MEAN_SCALE)
    return min(max(int(math.log2(room)), 0), _MAX_HALVINGS)


def _halve(cv2: Any, image: Array) -> Array:
    """Average each 2 x 2 block of an image whose sides are even."""
    height = image.shape[0] // 2
    width = image.shape[1] // 2
    half = np.empty((height, width, 3), dtype=np.uint8)
    step = max(_SERIAL_PIXELS // width, 1)
    for top in range(0, height, step):
        strip = half[top : top + step]
        cv2.resize(image[2 * top : 2 * (top + step)], (width, len(strip)), strip, interpolation=cv2.INTER_AREA)
    return half


def _filter_rows(cv2: Any, image: Array, bands: list[_Band], offset: float) -> Array:
    """Shrink an image's height, and add `offset`. Only one band at a time is in float, so that it stays in cache."""
    values = image.reshape(len(image), -1)
    width = values.shape[1]
    filtered = np.empty((bands[-1].outputs.stop, width), dtype=np.uint8)
    for outputs, inputs, weights in bands:
        sums = np.empty((len(weights), width), dtype=np.float32)
        step = max(_SERIAL_PRODUCTS // weights.size, 1)
        for left in range(0, width, step):
            part = slice(left, left + step)
            np.matmul(weights, values[inputs, part].astype(np.float32), out=sums[:, part])
        cv2.addWeighted(sums, 1, sums, 0, offset, filtered[outputs], cv2.CV_8U)  # rounds and clips in one pass
    return filtered.reshape(len(filtered), -1, 3)


@functools.lru_cache(maxsize=16)
def _plan(axis: Axis, halvings: int, interpolation: Interpolation) -> tuple[slice, list[_Band]]:
    """Find the part of an axis that is read, and the bands that filter that part once it has been halved."""
    factor = 2**halvings
    scale = axis.scale / factor
    length = axis.length // factor  # halving drops an odd last pixel
    count = len(axis.kept)

    # All bands are computed at once, as [bands, outputs, inputs], since each box of a frame needs its own.
    firsts = np.array(axis.kept[::_BAND])
    outputs = np.minimum(firsts[:, None] + np.arange(_BAND), axis.kept[-1])
    centres = (outputs + 0.5) * scale
    reach = filter_reach(scale, interpolation)
    window = min(int(_BAND * scale) + 2 * reach, length)
    starts = (centres[:, 0].astype(int) - reach).clip(0, length - window)
    inputs = starts[:, None, None] + np.arange(-1, window + 1)
    offsets = (inputs + 0.5 - centres[..., None]).astype(np.float32)
    weights = _sharpened(filter_weights(offsets, scale, interpolation), factor)
    weights /= weights.sum(axis=2, keepdims=True)

    bands = []
    for top, start, matrix in zip(range(0, count, _BAND), (starts - starts[0]).tolist(), weights, strict=True):
        bottom = min(top + _BAND, count)
        bands.append(_Band(slice(top, bottom), slice(start, start + window), matrix[: bottom - top]))
    return slice(starts[0] * factor, (starts[-1] + window) * factor), bands


def _sharpened(weights: Array, factor: int) -> Array:
    """Undo the blur of averaging `factor` pixels, to second order. This drops the weights at both ends."""
    variance = (1 - factor**-2) / 12
    curvature = np.diff(weights, n=2)
    return weights[..., 1:-1] - variance / 2 * curvature
