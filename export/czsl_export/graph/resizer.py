"""Adds Pillow's antialiased resize to an ONNX graph, for runtimes that take whole frames. TensorRT has no such Resize.

Resizing an axis is a product with a matrix that is nearly all zeros. So each band of its rows is multiplied with only
the pixels that it reads.
"""

import numpy as np
from onnx import TensorProto

from czsl_core.images.filters import Interpolation, filter_weights
from czsl_core.images.preprocess import Preprocessing
from czsl_core.types import Array
from czsl_export.graph.builder import GraphBuilder
from czsl_runtime.frame_size import FrameSize

# Output pixels in a band. Fewer waste less arithmetic, and copy more of the pixels that neighbouring bands share.
_BAND = 16


def add_resize(op: GraphBuilder, preprocessing: Preprocessing, frame: FrameSize) -> str:
    """Add the nodes that resize uint8 `frames` [B, H, W, 3] to float32 [B, h, w, 3], in whole numbers up to 255."""
    height, width = preprocessing.shape
    layout = preprocessing.layout(frame.width, frame.height)
    vertical = _matrix(layout.top + np.arange(height), frame.height, layout.height, preprocessing.interpolation)
    horizontal = _matrix(layout.left + np.arange(width), frame.width, layout.width, preprocessing.interpolation)

    short = _resize_rows(op, op("Cast", "frames", to=TensorProto.FLOAT), vertical, frame.width)
    turned = _resize_rows(op, op("Transpose", short, perm=[0, 2, 1, 3]), horizontal, height)
    return op("Transpose", turned, perm=[0, 2, 1, 3])


def _matrix(positions: Array, length: int, new_length: int, interpolation: Interpolation) -> Array:
    """Weigh an axis's pixels for each of some `positions` after its resize. A position outside the image is padding."""
    scale = length / new_length
    weights = filter_weights(np.arange(length) + 0.5 - (positions[:, None] + 0.5) * scale, scale, interpolation)
    is_inside = (positions >= 0) & (positions < new_length)
    weights[is_inside] /= weights[is_inside].sum(axis=1, keepdims=True)
    return (weights * is_inside[:, None]).astype(np.float32)


def _resize_rows(op: GraphBuilder, images: str, matrix: Array, width: int) -> str:
    """Multiply `images` [B, L, width, 3] by `matrix` [S, L], and round to whole levels as Pillow does."""
    size, length = matrix.shape
    bands = np.pad(matrix, ((0, -size % _BAND), (0, 0))).reshape(-1, _BAND, length)
    is_read = np.count_nonzero(bands, axis=1) > 0
    starts = is_read.argmax(axis=1)
    ends = np.where(is_read.any(axis=1), length - is_read[:, ::-1].argmax(axis=1), 0)
    span = int((ends - starts).max())
    rows = np.minimum(starts, length - span)[:, None] + np.arange(span)

    windows = op("Gather", op("Reshape", images, [-1, length, 3 * width]), rows.astype(np.int32), axis=1)
    blended = op("MatMul", np.take_along_axis(bands, rows[:, None], axis=2), windows)
    resized = op("Slice", op("Reshape", blended, [-1, len(bands) * _BAND, width, 3]), [0], [size], [1])
    rounded = op("Floor", op("Add", resized, np.array(0.5, np.float32)))
    return op("Clip", rounded, np.array(0, np.float32), np.array(255, np.float32))
