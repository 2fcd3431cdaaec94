"""Cuts a detector's boxes out of a frame."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from czsl_core.errors import CzslError
from czsl_core.images.preprocess import ImageSource, check_array, decode
from czsl_core.types import Array

_FORM = "Give each as left, top, right, bottom, in pixels."


def crop_boxes(image: ImageSource, boxes: ArrayLike) -> list[Image.Image | Array]:
    """`boxes` [N, 4] lie in the upright image, and are cut off at its edges. An array's crops are views of it."""
    if isinstance(image, np.ndarray):
        height, width = check_array(image).shape[:2]
        return [image[top:bottom, left:right] for left, top, right, bottom in _within(boxes, width, height)]
    whole = decode(image)  # at full size, since a box may be small
    return [whole.crop((left, top, right, bottom)) for left, top, right, bottom in _within(boxes, *whole.size)]


def _within(boxes: ArrayLike, width: int, height: int) -> list[list[int]]:
    try:
        given = np.asarray(boxes, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CzslError(f"The boxes are not an array of numbers on the CPU. {_FORM}") from error
    if not given.size:
        return []
    if given.ndim != 2 or given.shape[1] != 4:
        raise CzslError(f"The boxes must be [N, 4], not {list(given.shape)}. {_FORM}")
    if given[:, 2:].max() < 2 <= min(width, height):
        raise CzslError(f"The boxes look like shares of the image's sides. {_FORM}")
    edges = given.clip(0, [width, height] * 2)
    if not (is_whole := (edges[:, 2:] > edges[:, :2]).all(axis=1)).all():
        index = int(is_whole.argmin())
        raise CzslError(f"Box {index}, {given[index].tolist()}, holds nothing of the {width} x {height} image. {_FORM}")
    return np.column_stack([np.floor(edges[:, :2]), np.ceil(edges[:, 2:])]).astype(int).tolist()
