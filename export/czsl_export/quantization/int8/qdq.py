"""Inserts QDQ nodes: QuantizeLinear and DequantizeLinear for an activation, and only the latter for weights."""

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.ir_utils import add_constant, value_like
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme


def insert_qdq(
    graph: ir.Graph,
    value: ir.Value,
    parameters: QuantizationParameters,
    scheme: QuantizationScheme,
    before: ir.Node,
    number: int,
) -> ir.Value:
    """Quantize an activation, and return it dequantized again, without rewiring its consumers.

    `number` makes the new values' names unique.
    """
    assert value.dtype is not None
    integer_type = np.int8 if scheme.symmetric else np.uint8
    scale = add_constant(graph, "scale", np.array(parameters.scale, dtype=value.dtype.numpy()))
    zero_point = add_constant(graph, "zero", np.array(parameters.zero_point, dtype=integer_type))
    quantized = value_like(value, f"integers{number}", zero_point.dtype)
    dequantized = value_like(value, f"rounded{number}")
    graph.insert_before(before, ir.node("QuantizeLinear", [value, scale, zero_point], outputs=[quantized]))
    graph.insert_before(before, ir.node("DequantizeLinear", [quantized, scale, zero_point], outputs=[dequantized]))
    return dequantized


def insert_quantized_constant(
    graph: ir.Graph, node: ir.Node, index: int, quantized: Array, scales: Array, axis: int, dtype: ir.DataType
) -> None:
    """Replace a node's weights or bias with integers and a DequantizeLinear, whose zero points are 0.

    `scales` [C] are for the output channels, which lie along `axis`. `dtype` is the node's float type.
    """
    zero_points = np.zeros(len(scales), dtype=quantized.dtype)
    inputs = [add_constant(graph, "weights", array) for array in (quantized, scales, zero_points)]
    dequantized = value_like(inputs[0], "real", dtype)
    graph.insert_before(node, ir.node("DequantizeLinear", inputs, {"axis": axis}, outputs=[dequantized]))
    node.replace_input_with(index, dequantized)
