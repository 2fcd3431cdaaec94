"""Simplifies the traced graph: leaner translations of two torch operators, and constant folding."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from czsl_core.types import Array
from czsl_export.graph.ir_utils import constant_array, find_bias, find_layers, only_consumer, set_weight, update_bias

op: Any = opset18  # its annotations are for compiled scripts, and this is traced


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Write attention as two products and a softmax. torch's own form also copies the keys twice, and scales them."""
    if attn_mask is not None or dropout_p or is_causal or enable_gqa or len(key.shape) != 4:
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    scale = scale or 1 / math.sqrt(query.shape[-1])
    # Scaled before the product, which could overflow in fp16.
    scaled_query = op.Mul(query, _scalar(scale, like=query))
    scores = op.MatMul(scaled_query, op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """Write GELU in the order of operations that runtimes recognise and fuse."""
    if approximate == "none":
        # x * (erf(x / sqrt(2)) + 1) * 0.5
        erf = op.Erf(op.Div(x, _scalar(math.sqrt(2), like=x)))
        gate = op.Add(erf, _scalar(1.0, like=x))
        return op.Mul(op.Mul(x, gate), _scalar(0.5, like=x))

    # x * 0.5 * (tanh(x * sqrt(2 / pi) * (0.044715 * x * x + 1)) + 1)
    quadratic = op.Mul(op.Mul(x, _scalar(0.044715, like=x)), x)
    polynomial = op.Add(quadratic, _scalar(1.0, like=x))
    scaled = op.Mul(x, _scalar(math.sqrt(2 / math.pi), like=x))
    tanh = op.Tanh(op.Mul(scaled, polynomial))
    half = op.Mul(x, _scalar(0.5, like=x))
    return op.Mul(half, op.Add(tanh, _scalar(1.0, like=x)))


def _scalar(number: float, like: Any) -> Any:
    return op.Constant(value=ir.tensor(number, dtype=like.dtype))


# The exporter's `custom_translation_table`.
TRANSLATIONS = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.gelu.default: _gelu,
}


def fold_weights(graph: ir.Graph) -> None:
    """Constant-fold the Split and Transpose nodes of weights, so that each layer has its own initializer to convert.

    The folded nodes stay in the graph, unused.
    """
    for node in list(graph):
        if node.op_type not in ("Split", "Transpose") or len(node.inputs) != 1:
            continue
        weight = constant_array(node.inputs[0])
        if weight is None:
            continue
        for value, array in zip(node.outputs, _evaluate(node, weight), strict=True):
            tensor = ir.tensor(np.ascontiguousarray(array), name=f"{value.name}_folded")
            folded = ir.Value(name=tensor.name, type=value.type, shape=ir.Shape(array.shape), const_value=tensor)
            graph.register_initializer(folded)
            value.replace_all_uses_with(folded)


def fold_layer_scales(graph: ir.Graph) -> None:
    """Fold LayerScale, a constant factor for each channel as in DINOv2, into the linear layer before it.

    The folded nodes stay in the graph, unused.
    """
    for layer in find_layers(graph):
        if layer.node.op_type != "MatMul":
            continue
        last_node, bias = find_bias(layer)
        multiply = only_consumer(last_node, "Mul")
        if multiply is None:
            continue
        unscaled = last_node.outputs[0]
        scaled = multiply.outputs[0]
        if unscaled.is_graph_output() or scaled.is_graph_output():
            continue
        factors = constant_array(multiply.inputs[1])
        if factors is None or factors.shape != layer.weight.shape[1:]:
            continue

        set_weight(graph, layer, layer.weight * factors)
        if bias is not None:
            update_bias(graph, layer, scale=factors)
        scaled.replace_all_uses_with(unscaled)


def take_shapes_after_cast(graph: ir.Graph) -> None:
    """Read the batch size from the float pixels, since TensorRT documents uint8 only as the input of a cast."""
    (pixels,) = graph.inputs
    cast = next(node for node in pixels.consumers() if node.op_type == "Cast")
    for node in pixels.consumers():
        if node.op_type == "Shape":
            node.replace_input_with(0, cast.outputs[0])
    graph.sort()


def _evaluate(node: ir.Node, weight: Array) -> list[Array]:
    """Compute the outputs of a Transpose, or of a Split into equal parts."""
    if node.op_type == "Transpose":
        return [weight.transpose(node.attributes.get_ints("perm"))]
    axis = node.attributes.get_int("axis", 0)
    length = weight.shape[axis]
    part_length = math.ceil(length / len(node.outputs))
    return np.split(weight, range(part_length, length, part_length), axis)
