"""Quantizes the heads' large matrices for a CPU.

A head multiplies one vector of each image by each matrix, so its time goes to reading the weights. Each vector is
scaled by its own peak, so nothing is ever clipped, and an image's result does not depend on its batch.
"""

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import MICROSOFT_DOMAIN, Layer, constant_array, find_layers, insert_node, replace_value
from czsl_export.quantization.int8.scheme import QuantizationScheme

# With fewer weights, the extra nodes would cost more than they save.
_MIN_WEIGHTS = 1 << 17
# A vector from -1 to 1 becomes uint8.
_UNIT_SCALE = np.array(1 / 127, dtype=np.float32)
_ZERO_POINT = np.array(128, dtype=np.uint8)
_LEAST_PEAK = np.array(1e-20, dtype=np.float32)


def find_head_layers(encoder: EncoderGraph) -> list[Layer]:
    """Find the fp32 heads' linear layers that are large enough to be worth quantizing.

    A weight is [in, out], or a stack [G, in, out] that multiplies an input [G, B, in].
    """
    in_backbone = set(encoder.backbone_nodes)
    nodes = [node for node in encoder.model.graph if node not in in_backbone]
    layers = [layer for layer in find_layers(nodes) if layer.is_linear]
    for node in nodes:
        weight = constant_array(node.inputs[1]) if node.op_type == "MatMul" else None
        if weight is not None and weight.ndim == 3:
            layer = Layer(node, weight)
            shape = layer.input.shape
            if shape is not None and len(shape) == 3 and shape[0] == len(weight):
                layers.append(layer)
    return [layer for layer in layers if layer.weight.size >= _MIN_WEIGHTS and layer.weight.dtype == np.float32]


def quantize_head_layer(model: ir.Model, layer: Layer, mean_input: Array, scheme: QuantizationScheme) -> None:
    """Replace one of `find_head_layers` with a CPU's integer kernels. The old node stays in the model, unused.

    `mean_input` [..., in] is averaged over the calibration photos.
    """
    node = layer.node
    # The mean bypasses the integers. Each channel is then weighted by its effect, which undoes a folded standardiser.
    if layer.weight.ndim == 3:
        mean = mean_input.reshape(len(layer.weight), 1, -1)
    else:
        mean = mean_input.reshape(-1, len(layer.weight)).mean(axis=0)
    row_norms = np.linalg.norm(layer.weight, axis=-1, keepdims=True)
    weight = layer.weight / np.where(row_norms > 0, row_norms, 1)
    bias = mean @ layer.weight
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        bias = bias + constant_array(node.inputs[2])

    centred = insert_node(node, "Sub", [layer.input, mean])
    weighted = insert_node(node, "Mul", [centred, row_norms.reshape(mean.shape)])
    peaks = insert_node(node, "ReduceMax", [insert_node(node, "Abs", [weighted]), np.array([-1], dtype=np.int64)])
    peaks = insert_node(node, "Add", [peaks, _LEAST_PEAK])
    unit = insert_node(node, "Div", [weighted, peaks])
    integers = insert_node(node, "QuantizeLinear", [unit, _UNIT_SCALE, _ZERO_POINT])

    def multiply(vectors: ir.Value, matrix: Array) -> ir.Value:
        quantized, scales = scheme.quantize_weights(matrix, axis=1)
        inputs: list[ir.Value | Array] = [vectors, quantized, _UNIT_SCALE, scales.ravel(), _ZERO_POINT]
        return insert_node(node, "MatMulIntegerToFloat", inputs, domain=MICROSOFT_DOMAIN)

    if weight.ndim == 2:
        product = multiply(integers, weight)
    else:
        # ONNX Runtime packs a single matrix ahead of time, but a stack on every call.
        split = ir.node("Split", [integers], {"axis": 0, "num_outputs": len(weight)}, num_outputs=len(weight))
        model.graph.insert_before(node, split)
        products = [multiply(vectors, matrix) for vectors, matrix in zip(split.outputs, weight, strict=True)]
        product = insert_node(node, "Concat", products, {"axis": 0})

    rescaled = insert_node(node, "Mul", [product, peaks])
    replace_value(node.outputs[0], insert_node(node, "Add", [rescaled, bias]))
    model.opset_imports[MICROSOFT_DOMAIN] = 1
