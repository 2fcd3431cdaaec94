"""Crops a detector's bounding boxes out of an image."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from czsl_core.errors import CzslError
from czsl_core.images.decoding import ImageSource, check_array
from czsl_core.images.preprocess import Preprocessing
from czsl_core.types import Array

_BOX_FORMAT = "Give each as left, top, right, bottom, in pixels."


def crop_boxes(
    image: ImageSource, boxes: ArrayLike, preprocessing: Preprocessing
) -> tuple[list[Image.Image | Array], list[list[int]]]:
    """Crop each box, clipped to the image and rounded outwards to whole pixels, and return those edges too.

    `boxes` is [N, 4], as left, top, right, bottom, in pixels of the image after its EXIF rotation. The crops are views
    if the image is an array, and otherwise PIL images.
    """
    if isinstance(image, np.ndarray):
        height, width = check_array(image).shape[:2]
        edges = pixel_edges(boxes, width, height)
        return [image[top:bottom, left:right] for left, top, right, bottom in edges], edges
    decoded = preprocessing.decode(image, full_size=True)  # since a box may be small
    edges = pixel_edges(boxes, decoded.width, decoded.height)
    return [decoded.crop((left, top, right, bottom)) for left, top, right, bottom in edges], edges


def pixel_edges(boxes: ArrayLike, width: int, height: int) -> list[list[int]]:
    """Validate `boxes` [N, 4] of left, top, right and bottom pixels, clip them to an image, and round them outwards."""
    corners: Any = getattr(boxes, "xyxy", boxes)  # as in supervision's Detections and Ultralytics' Boxes
    try:
        given = np.asarray(corners.tolist() if hasattr(corners, "tolist") else corners, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CzslError(f"The boxes are not an array of numbers. {_BOX_FORMAT}") from error
    if not given.size:
        return []
    if given.ndim != 2 or given.shape[1] != 4:
        raise CzslError(f"The boxes must be [N, 4], not {list(given.shape)}. {_BOX_FORMAT}")
    looks_normalized = given[:, 2:].max() < 2 and min(width, height) >= 2
    if looks_normalized:
        raise CzslError(f"The boxes look normalized, as shares of the image's sides. {_BOX_FORMAT}")

    clipped = given.clip(0, [width, height, width, height])
    top_left = clipped[:, :2]
    bottom_right = clipped[:, 2:]
    has_area = (bottom_right > top_left).all(axis=1)
    if not has_area.all():
        index = int(has_area.argmin())
        raise CzslError(
            f"Box {index}, {given[index].tolist()}, holds nothing of the {width} x {height} image. {_BOX_FORMAT}"
        )
    return np.column_stack([np.floor(top_left), np.ceil(bottom_right)]).astype(int).tolist()
