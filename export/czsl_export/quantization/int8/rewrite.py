"""Writes a plan into the graph: as Q/DQ pairs, and for a CPU's linear layers as its integer product."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl_export.graph.ir_utils import MICROSOFT, Layer, add_constant, constant, like, with_bias
from czsl_export.quantization.int8.calibration import Plan
from czsl_export.quantization.int8.fuse_attention import fuse_attention
from czsl_export.quantization.int8.qdq import round_value
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme


def apply_plan(model: ir.Model, plan: Plan) -> None:
    graph, grid = model.graph, plan.grid
    rounded: dict[tuple[ir.Value, QuantizationParameters], ir.Value] = {}
    for node in list(graph):  # in order, so that a value is rounded before its first reader
        for index, value in enumerate(node.inputs):
            if value is not None and (step := plan.inputs.get((node, index))):
                if (value, step) not in rounded:
                    rounded[value, step] = round_value(graph, value, step, grid, node, len(rounded))
                node.replace_input_with(index, rounded[value, step])
    for layer in plan.layers:
        if layer.is_linear and not grid.symmetric:
            _to_integer_product(graph, layer, grid)
            model.opset_imports[MICROSOFT] = 1
        else:
            _round_weights(graph, layer, grid, plan.inputs[layer.node, 0])
    RemoveUnusedNodesPass()(model)
    fuse_attention(graph)
    RemoveUnusedNodesPass()(model)


def _round_weights(graph: ir.Graph, layer: Layer, grid: QuantizationScheme, step: QuantizationParameters) -> None:
    node, dtype = layer.node, layer.source.dtype
    assert dtype is not None
    axis = int(layer.is_linear and not layer.is_transposed)
    integers, scales = grid.weights(layer.weight.T if layer.is_transposed else layer.weight, axis, dtype.numpy().type)
    stored = {1: (integers, scales.ravel(), axis)}
    # ONNX Runtime's integer convolution needs an integer bias, which TensorRT refuses.
    if not grid.symmetric and len(node.inputs) > 2 and (bias := constant(node.inputs[2])) is not None:
        # A nearly dead channel's scale is so small that its bias would overflow.
        least = np.abs(bias).reshape(scales.shape) / step.scale / 2**30
        integers = np.rint(integers * (scales / np.maximum(scales, least))).astype(np.int8)
        scales = np.maximum(scales, least).astype(np.float32).ravel()
        bias_scales = scales * np.float32(step.scale)
        stored = {1: (integers, scales, axis), 2: (np.rint(bias / bias_scales).astype(np.int32), bias_scales, 0)}
    for index, (values, steps, channel_axis) in stored.items():
        arrays = (values, steps, np.zeros(len(steps), dtype=values.dtype))
        inputs = [add_constant(graph, "weights", array) for array in arrays]
        restore = ir.node("DequantizeLinear", inputs, {"axis": channel_axis}, outputs=[like(inputs[0], "real", dtype)])
        graph.insert_before(node, restore)
        node.replace_input_with(index, restore.outputs[0])


def _to_integer_product(graph: ir.Graph, layer: Layer, grid: QuantizationScheme) -> None:
    """Named outright, because whether ONNX Runtime fuses Q/DQ into it depends on its release."""
    node, restore = layer.node, layer.source.producer()
    assert restore is not None
    integers, scale, zero = restore.inputs
    weights, scales = grid.weights(layer.weight, axis=1)
    last, bias = with_bias(node, scales.size)
    inputs = [integers, add_constant(graph, "weights", weights), scale, add_constant(graph, "scales", scales.ravel())]
    inputs += [zero, *([] if bias is None else [None, bias])]
    product = ir.node("MatMulIntegerToFloat", inputs, domain=MICROSOFT, outputs=[like(last.outputs[0], "int8")])
    graph.insert_before(node, product)
    old, new = last.outputs[0], product.outputs[0]
    old.replace_all_uses_with(new)
    old.name, new.name = new.name, old.name  # the tower's outputs are known by name
