"""Takes out of a traced graph what torch's exporter leaves for the runtime to do."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset19
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from czsl_export.graph.ir_utils import add_constant, constant, find_layers, with_bias

op: Any = opset19  # its annotations are for compiled scripts, and this is traced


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
    """Two products and a softmax. torch's own form also copies the keys twice, and scales them."""
    if attn_mask is not None or dropout_p or is_causal or enable_gqa or len(key.shape) != 4:
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    # Scaled before the product, which could overflow in fp16.
    factor = op.Constant(value=ir.tensor(scale or 1 / math.sqrt(query.shape[-1]), dtype=query.dtype))
    scores = op.MatMul(op.Mul(query, factor), op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _gelu(values: Any, approximate: str = "none") -> Any:
    """In the order of operations that runtimes recognise and fuse."""

    def number(value: float) -> Any:
        return op.Constant(value=ir.tensor(value, dtype=values.dtype))

    if approximate == "none":
        return op.Mul(op.Mul(values, op.Add(op.Erf(op.Div(values, number(math.sqrt(2)))), number(1.0))), number(0.5))
    factor = op.Add(op.Mul(op.Mul(values, number(0.044715)), values), number(1.0))
    tanh = op.Tanh(op.Mul(op.Mul(values, number(math.sqrt(2 / math.pi))), factor))
    return op.Mul(op.Mul(values, number(0.5)), op.Add(tanh, number(1.0)))


TRANSLATIONS = {torch.ops.aten.scaled_dot_product_attention.default: _attention, torch.ops.aten.gelu.default: _gelu}


def fold_weights(graph: ir.Graph) -> None:
    """Split and transpose weights now, so that each layer has a constant of its own to convert."""
    for node in list(graph):
        source = node.inputs[0] if node.op_type in ("Split", "Transpose") and len(node.inputs) == 1 else None
        if source is None or source.const_value is None:
            continue
        array, attributes = source.const_value.numpy(), node.attributes
        if node.op_type == "Transpose":
            parts = [array.transpose(attributes.get_ints("perm"))]
        else:
            axis = attributes.get_int("axis", 0)
            length = -(-array.shape[axis] // len(node.outputs))
            parts = np.split(array, range(length, array.shape[axis], length), axis)
        for value, part in zip(node.outputs, parts, strict=True):
            tensor = ir.tensor(np.ascontiguousarray(part), name=f"{value.name}_folded")
            folded = ir.Value(name=tensor.name, type=value.type, shape=ir.Shape(part.shape), const_value=tensor)
            graph.register_initializer(folded)
            value.replace_all_uses_with(folded)


def fold_layer_scales(graph: ir.Graph) -> None:
    """A linear layer followed by a fixed factor for each channel, as in DINOv2, becomes one layer."""
    for layer in (layer for layer in find_layers(graph) if layer.node.op_type == "MatMul"):
        last, bias = with_bias(layer.node, layer.weight.shape[1])
        readers = last.outputs[0].consumers()
        if len(readers) != 1 or readers[0].op_type != "Mul" or last.outputs[0].is_graph_output():
            continue
        factors, scaled = constant(readers[0].inputs[1]), readers[0].outputs[0]
        if factors is None or factors.shape != layer.weight.shape[1:] or scaled.is_graph_output():
            continue
        layer.node.replace_input_with(1, add_constant(graph, "scaled", layer.weight * factors))
        if bias is not None:
            last.replace_input_with(last.inputs.index(bias), add_constant(graph, "scaled", constant(bias) * factors))
        scaled.replace_all_uses_with(last.outputs[0])
