"""Builds the resizer's ONNX graph: from a camera's frames to the encoder's input, by two matrix products.

TensorRT has no antialiased Resize. `czsl_runtime.resizing` computes the matrices.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from czsl_core.images.preprocess import Preprocessing
from czsl_export.graph.builder import GraphBuilder, Operand
from czsl_runtime.resizing import FrameSize, resizer_inputs


def resizer_graph(preprocessing: Preprocessing, frame: FrameSize) -> onnx.ModelProto:
    """Build the graph from `frames` [B, H, W, 3] and the `resizer_inputs` to `pixels` [B, S, S, 3], both uint8.

    `frame` is the size of the largest image, W x H.
    """
    size = preprocessing.size
    arrays = resizer_inputs(preprocessing, frame)
    op = GraphBuilder()
    resized = add_resize(op, {name: name for name in arrays}, frame, size)
    op.output(op("Cast", resized, to=TensorProto.UINT8), "pixels")

    frames = helper.make_tensor_value_info("frames", TensorProto.UINT8, ["batch", *frame.shape])
    pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", size, size, 3])
    return op.model("resizer", frames, arrays, [pixels])


def add_resize(op: GraphBuilder, inputs: Mapping[str, Operand], frame: FrameSize, size: int) -> str:
    """Add the nodes that resize the value `frames` to float32 [B, size, size, 3], in whole numbers from 0 to 255.

    `inputs` are the `resizer_inputs`, as constants or as names. As in Pillow, each of the two passes is rounded.
    """
    planar_rows = op("Transpose", op("Cast", "frames", to=TensorProto.FLOAT), perm=[0, 1, 3, 2])
    narrow = op("MatMul", op("Reshape", planar_rows, [-1, 3 * frame.height, frame.width]), inputs["horizontal"])
    rows = op("Reshape", _round_to_levels(op, narrow), [-1, frame.height, 3 * size])
    square = op("Reshape", op("MatMul", inputs["vertical"], rows), [-1, size, 3, size])
    rgb = op("Gather", square, inputs["channels"], axis=2)
    return _round_to_levels(op, op("Transpose", rgb, perm=[0, 1, 3, 2]))


def _round_to_levels(op: GraphBuilder, values: str) -> str:
    rounded = op("Floor", op("Add", values, np.array(0.5, np.float32)))
    return op("Clip", rounded, np.array(0, np.float32), np.array(255, np.float32))
