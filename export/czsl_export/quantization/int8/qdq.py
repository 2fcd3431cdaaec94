"""The Q/DQ pair that rounds one value of a graph."""

import numpy as np
import onnx_ir as ir

from czsl_export.graph.ir_utils import add_constant, like
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme


def round_value(
    graph: ir.Graph,
    value: ir.Value,
    step: QuantizationParameters,
    grid: QuantizationScheme,
    before: ir.Node,
    number: int,
) -> ir.Value:
    assert value.dtype is not None
    scale = add_constant(graph, "scale", np.array(step.scale, dtype=value.dtype.numpy()))
    zero = add_constant(graph, "zero", np.array(step.zero, dtype=np.int8 if grid.symmetric else np.uint8))
    integers, result = like(value, f"integers{number}", zero.dtype), like(value, f"rounded{number}")
    graph.insert_before(before, ir.node("QuantizeLinear", [value, scale, zero], outputs=[integers]))
    graph.insert_before(before, ir.node("DequantizeLinear", [integers, scale, zero], outputs=[result]))
    return result
