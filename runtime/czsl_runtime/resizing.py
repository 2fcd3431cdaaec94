"""The inputs of the resizer graph, with which a GPU resizes an image as Pillow does.

An antialiased resize is two matrix products, one along each axis. The matrices hold the filter's weights, and also do
any cropping or padding. They are inputs, so that one graph serves a whole frame and any smaller image in its corner.
"""

import re
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.images.filters import Interpolation, filter_reach, filter_weights
from czsl_core.images.preprocess import Preprocessing
from czsl_core.limits import MAX_FRAME_SIDE
from czsl_core.types import Array


@dataclass(frozen=True)
class FrameSize:
    """The size of a camera's frames, in pixels. Each side is from 1 to `MAX_FRAME_SIDE`."""

    width: int
    height: int

    def __post_init__(self) -> None:
        if not all(1 <= side <= MAX_FRAME_SIDE for side in (self.width, self.height)):
            raise CzslError(f"A frame's sides must be from 1 to {MAX_FRAME_SIDE}, not {self}.")

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def parse(cls, text: str) -> "FrameSize":
        """Read a width and a height, such as `1920x1080`."""
        match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", text)
        if match is None:
            raise CzslError(f"A frame size is a width and a height, such as 1920x1080, not '{text}'.")
        return cls(int(match[1]), int(match[2]))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of an RGB frame's array."""
        return self.height, self.width, 3


def resizer_inputs(
    preprocessing: Preprocessing, frame: FrameSize, image: FrameSize | None = None, bgr: bool = False
) -> dict[str, Array]:
    """Compute the resizer's inputs `horizontal` [W, S] and `vertical` [S, H], and the order of its `channels` [3].

    They resize to S x S pixels as `preprocessing` does. `frame` is the graph's input size, W x H. `image` is the size
    of the image in that input's top left corner, which by default fills it.
    """
    image = image or frame
    layout = preprocessing.layout(image.width, image.height)
    outputs = np.arange(preprocessing.size)
    horizontal = np.zeros((frame.width, preprocessing.size), dtype=np.float32)
    vertical = np.zeros((preprocessing.size, frame.height), dtype=np.float32)
    _fill_weights(horizontal.T, layout.left + outputs, image.width, layout.width, preprocessing.interpolation)
    _fill_weights(vertical, layout.top + outputs, image.height, layout.height, preprocessing.interpolation)
    channels = np.array([2, 1, 0] if bgr else [0, 1, 2], dtype=np.int32)
    return {"horizontal": horizontal, "vertical": vertical, "channels": channels}


def _fill_weights(matrix: Array, positions: Array, length: int, new_length: int, interpolation: Interpolation) -> None:
    """Fill one row of `matrix` for each of some positions along an axis. A position outside the image is padding."""
    scale = length / new_length
    reach = filter_reach(scale, interpolation)
    centres = (positions[:, None] + 0.5) * scale
    sources = np.floor(centres).astype(int) + np.arange(-reach, reach + 1)

    is_inside = (positions >= 0) & (positions < new_length)
    is_used = is_inside[:, None] & (sources >= 0) & (sources < length)
    weights = is_used * filter_weights(sources + 0.5 - centres, scale, interpolation)
    weights[is_inside] /= weights[is_inside].sum(axis=1, keepdims=True)
    rows, _ = is_used.nonzero()
    matrix[rows, sources[is_used]] = weights[is_used]
