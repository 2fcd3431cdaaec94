"""Converts the tower to fp16 with explicit casts, leaving in fp32 whatever could overflow."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl_core.types import Array
from czsl_export.graph.activations import layer_name, observe
from czsl_export.graph.encoder import EncoderGraph

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

# A margin of 8 under fp16's largest number, for photos unlike those measured.
OVERFLOW_LIMIT = 65504 / 8

# Any other operator stays in fp32: normalisations, softmax and sums among them.
_HALF_OPS = frozenset(
    {
        "Conv",
        "MatMul",
        "Gemm",
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Neg",
        "BatchNormalization",
        "MaxPool",
        "AveragePool",
    }
    | {"Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Clip"}
    | {"Reshape", "Transpose", "Concat", "Split", "Slice", "Gather", "Expand", "Squeeze", "Unsqueeze", "Pad"}
)


def convert_to_fp16(encoder: EncoderGraph, photos: Array) -> tuple[str, ...]:
    """Convert in place, and name the layers that `photos` [N, H, W, 3] bring near overflow."""
    candidates = [node for node in encoder.tower if node.op_type in _HALF_OPS and _floats(node.outputs)]
    peaks = _measure_peaks(encoder.model, candidates, photos)
    risky = [n for n in candidates if any(peaks[v] > OVERFLOW_LIMIT for v in _floats([*n.inputs, *n.outputs]))]
    names = tuple(dict.fromkeys(map(layer_name, risky)))
    _rewrite(encoder.model, set(candidates) - set(risky))
    return names


def _floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.dtype == FLOAT]


def _measure_peaks(model: ir.Model, nodes: list[ir.Node], photos: Array) -> dict[ir.Value, float]:
    """The largest magnitude of every value that `nodes` read or write."""
    values = dict.fromkeys(value for node in nodes for value in _floats([*node.inputs, *node.outputs]))
    peaks = {v: float(np.abs(v.const_value.numpy()).max(initial=0)) for v in values if v.const_value is not None}
    computed = [value for value in values if value not in peaks]
    probes = []
    for value in computed:
        magnitude = ir.node("Abs", [value])
        probes += [magnitude, ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0})]
        probes[-1].outputs[0].dtype = FLOAT
    model.graph.extend(probes)
    found = list(observe(model, [probe.outputs[0] for probe in probes[1::2]], photos))
    model.graph.remove(probes, safe=True)
    return peaks | dict(zip(computed, np.max(found, axis=0).tolist(), strict=True))


def _rewrite(model: ir.Model, half_nodes: set[ir.Node]) -> None:
    graph = model.graph
    floats = {value for node in graph for value in _floats([*node.inputs, *node.outputs])}
    twins: dict[ir.Value, ir.Value] = {}  # the same value in the other type
    for node in list(graph):
        wanted = HALF if node in half_nodes else FLOAT
        for index, value in enumerate(node.inputs):
            if value is None or value not in floats or value.dtype == wanted or node.op_type == "Shape":
                continue
            if value not in twins:
                twins[value] = _converted(graph, value, wanted, before=node)
            node.replace_input_with(index, twins[value])
        for value in _floats(node.outputs):
            value.type = ir.TensorType(wanted)
    RemoveUnusedNodesPass()(model)


def _converted(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
    name = f"{value.name}_{dtype.short_name()}"
    twin = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    if value.is_initializer() and value.const_value is not None:
        twin.const_value = ir.tensor(value.const_value.numpy().astype(dtype.numpy()), name=name)
        graph.register_initializer(twin)
    else:
        graph.insert_before(before, ir.node("Cast", [value], {"to": int(dtype)}, outputs=[twin], name=f"cast_{name}"))
    return twin
