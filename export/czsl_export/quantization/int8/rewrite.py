"""Rewrites a calibrated graph to int8: with QDQ nodes, and for a CPU's linear layers with its integer kernels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl_export.graph.ir_utils import (
    MICROSOFT_DOMAIN,
    Layer,
    add_constant,
    constant_array,
    find_bias,
    input_producer,
    insert_node,
    replace_value,
)
from czsl_export.quantization.int8.calibration import Int8Calibration
from czsl_export.quantization.int8.fuse_attention import fuse_attention
from czsl_export.quantization.int8.qdq import insert_qdq, insert_quantized_constant
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme

# Half of int32's range.
_MAX_QUANTIZED_BIAS = 2**30


def quantize_graph(model: ir.Model, calibration: Int8Calibration) -> None:
    """Quantize, in place, the activations and the weights that `calibrate_int8` chose in this model."""
    graph = model.graph
    scheme = calibration.scheme
    _quantize_activations(graph, calibration)
    for layer in calibration.layers:
        if layer.is_linear and not scheme.symmetric:
            _replace_with_integer_matmul(graph, layer, scheme, two_pass=layer in calibration.two_pass_layers)
            model.opset_imports[MICROSOFT_DOMAIN] = 1
        else:
            _quantize_weights(graph, layer, scheme, input_scale=calibration.inputs[layer.node, 0].scale)
    RemoveUnusedNodesPass()(model)
    fuse_attention(graph)
    RemoveUnusedNodesPass()(model)


def _quantize_activations(graph: ir.Graph, calibration: Int8Calibration) -> None:
    """Insert QDQ nodes. Consumers that read a value with the same scale and zero point share one pair."""
    dequantized: dict[tuple[ir.Value, QuantizationParameters], ir.Value] = {}
    for node in list(graph):  # in order, so that a value is quantized before its first consumer
        for index, value in enumerate(node.inputs):
            parameters = calibration.inputs.get((node, index))
            if value is None or parameters is None:
                continue
            if (value, parameters) not in dequantized:
                dequantized[value, parameters] = insert_qdq(
                    graph, value, parameters, calibration.scheme, before=node, number=len(dequantized)
                )
            node.replace_input_with(index, dequantized[value, parameters])


def _quantize_weights(graph: ir.Graph, layer: Layer, scheme: QuantizationScheme, input_scale: float) -> None:
    """Store a layer's weights as int8, and on a CPU its bias as int32."""
    node = layer.node
    dtype = layer.input.dtype
    assert dtype is not None
    output_axis = 1 if layer.is_linear and not layer.is_transposed else 0
    weights, scales = scheme.quantize_weights(layer.stored_weight, output_axis, dtype.numpy().type)
    bias = constant_array(node.inputs[2]) if len(node.inputs) > 2 else None

    # ONNX Runtime's integer convolution needs an integer bias, which TensorRT refuses.
    if scheme.symmetric or bias is None:
        insert_quantized_constant(graph, node, 1, weights, scales.ravel(), output_axis, dtype)
        return

    # A nearly dead channel's scale is so small that its bias would overflow.
    min_scales = np.abs(bias).reshape(scales.shape) / input_scale / _MAX_QUANTIZED_BIAS
    safe_scales = np.maximum(scales, min_scales)
    weights = np.rint(weights * (scales / safe_scales)).astype(np.int8)
    weight_scales = safe_scales.astype(np.float32).ravel()
    insert_quantized_constant(graph, node, 1, weights, weight_scales, output_axis, dtype)

    bias_scales = weight_scales * np.float32(input_scale)
    quantized_bias = np.rint(bias / bias_scales).astype(np.int32)
    insert_quantized_constant(graph, node, 2, quantized_bias, bias_scales, axis=0, dtype=dtype)


def _replace_with_integer_matmul(graph: ir.Graph, layer: Layer, scheme: QuantizationScheme, two_pass: bool) -> None:
    """Write MatMulIntegerToFloat outright, because whether ONNX Runtime fuses QDQ into it depends on its release."""
    dequantize = layer.input.producer()
    assert dequantize is not None
    weights, scales = scheme.quantize_weights(layer.weight, axis=1)
    weights_value = add_constant(graph, "weights", weights)
    scales_value = add_constant(graph, "scales", scales.ravel())
    last_node, bias = find_bias(layer)

    def multiply(quantized: Sequence[ir.Value | None], bias: ir.Value | None = None) -> ir.Value:
        integers, scale, zero_point = quantized
        inputs = [integers, weights_value, scale, scales_value, zero_point]
        if bias is not None:
            weight_zero_point = None
            inputs += [weight_zero_point, bias]
        return insert_node(layer.node, "MatMulIntegerToFloat", inputs, domain=MICROSOFT_DOMAIN)

    new_output = multiply(dequantize.inputs, bias)
    if two_pass:
        remainder = multiply(_quantize_remainder(graph, dequantize, before=layer.node))
        new_output = insert_node(layer.node, "Add", [new_output, remainder])

    replace_value(last_node.outputs[0], new_output)


def _quantize_remainder(graph: ir.Graph, dequantize: ir.Node, before: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Quantize what a QDQ pair rounds away, which is within half a step. Return its integers, scale and zero point."""
    quantize = input_producer(dequantize, 0, "QuantizeLinear")
    assert quantize is not None
    step = np.asarray(constant_array(quantize.inputs[1]))
    scale = add_constant(graph, "scale", np.array(step / 254, dtype=np.float32))
    zero_point = add_constant(graph, "zero", np.array(128, dtype=np.uint8))
    remainder = insert_node(before, "Sub", [quantize.inputs[0], dequantize.outputs[0]])
    return insert_node(before, "QuantizeLinear", [remainder, scale, zero_point]), scale, zero_point
