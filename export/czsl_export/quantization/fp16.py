"""Converts the backbone to fp16 with explicit casts, leaving in fp32 whatever could overflow."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl_core.types import Array
from czsl_export.graph.activations import capture_activations
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import constant_array, layer_name

_FP32 = ir.DataType.FLOAT
_FP16 = ir.DataType.FLOAT16

# A margin of 8 under fp16's largest number, for photos unlike those measured.
OVERFLOW_LIMIT = 65504 / 8

# Any other operator stays in fp32: normalisations, softmax and sums among them.
_FP16_OPS = frozenset(
    {"Conv", "MatMul", "Gemm", "BatchNormalization", "MaxPool", "AveragePool"}
    | {"Add", "Sub", "Mul", "Div", "Neg"}
    | {"Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Clip"}
    | {"Reshape", "Transpose", "Concat", "Split", "Slice", "Gather", "Expand", "Squeeze", "Unsqueeze", "Pad"}
)


def convert_to_fp16(encoder: EncoderGraph, photos: Array) -> tuple[str, ...]:
    """Convert the backbone to mixed precision in place, and name the layers near overflow, which stay in fp32.

    Activation ranges are measured on the preprocessed `photos` [N, H, W, 3].
    """
    eligible = [node for node in encoder.backbone_nodes if node.op_type in _FP16_OPS and _fp32_values(node.outputs)]
    peaks = _measure_peaks(encoder.model, eligible, photos)
    near_overflow = []
    for node in eligible:
        if any(peaks[value] > OVERFLOW_LIMIT for value in _fp32_inputs_and_outputs(node)):
            near_overflow.append(node)
    names = tuple(dict.fromkeys(layer_name(node) for node in near_overflow))
    _insert_casts(encoder.model, fp16_nodes=set(eligible) - set(near_overflow))
    return names


def _fp32_values(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.dtype == _FP32]


def _fp32_inputs_and_outputs(node: ir.Node) -> list[ir.Value]:
    return _fp32_values([*node.inputs, *node.outputs])


def _measure_peaks(model: ir.Model, nodes: list[ir.Node], photos: Array) -> dict[ir.Value, float]:
    """Find the largest magnitude of every fp32 value that the nodes read or write."""
    values = dict.fromkeys(value for node in nodes for value in _fp32_inputs_and_outputs(node))
    peaks = {}
    activations = []
    for value in values:
        array = constant_array(value)
        if array is None:
            activations.append(value)
        else:
            peaks[value] = float(np.abs(array).max(initial=0))

    # Reduced inside the graph, so that the session returns one number for each activation.
    temporary_nodes = []
    peak_values = []
    for value in activations:
        magnitude = ir.node("Abs", [value])
        peak = ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0})
        peak.outputs[0].dtype = _FP32
        temporary_nodes += [magnitude, peak]
        peak_values.append(peak.outputs[0])
    model.graph.extend(temporary_nodes)
    peaks_by_photo = list(capture_activations(model, peak_values, photos))
    model.graph.remove(temporary_nodes, safe=True)

    activation_peaks = np.max(peaks_by_photo, axis=0).tolist()
    peaks.update(zip(activations, activation_peaks, strict=True))
    return peaks


def _insert_casts(model: ir.Model, fp16_nodes: set[ir.Node]) -> None:
    """Run the given nodes in fp16 and all others in fp32, with a cast wherever the two meet."""
    graph = model.graph
    float_values = {value for node in graph for value in _fp32_inputs_and_outputs(node)}
    casts: dict[ir.Value, ir.Value] = {}  # the same value in the other type
    for node in list(graph):
        dtype = _FP16 if node in fp16_nodes else _FP32
        for index, value in enumerate(node.inputs):
            if value is None or value not in float_values:
                continue
            if value.dtype == dtype or node.op_type == "Shape":
                continue
            if value not in casts:
                casts[value] = _cast(graph, value, dtype, before=node)
            node.replace_input_with(index, casts[value])
        for value in _fp32_values(node.outputs):
            value.type = ir.TensorType(dtype)
    RemoveUnusedNodesPass()(model)


def _cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
    """Convert an initializer now, or insert a Cast node for any other value."""
    name = f"{value.name}_{dtype.short_name()}"
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    if value.is_initializer() and value.const_value is not None:
        array = value.const_value.numpy().astype(dtype.numpy())
        result.const_value = ir.tensor(array, name=name)
        graph.register_initializer(result)
    else:
        cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=f"cast_{name}")
        graph.insert_before(before, cast)
    return result
