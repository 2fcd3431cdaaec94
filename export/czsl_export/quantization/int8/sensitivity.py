"""Sensitivity analysis: keeps in float the linear layers whose quantization moves the queries most.

A layer's own error does not show this, since an early layer's error can grow a great deal.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from czsl_core.log import track
from czsl_core.types import Array
from czsl_export.graph.activations import session_with_outputs
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, value_like
from czsl_export.quantization.int8.qdq import insert_qdq
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme

# Layers are kept in float until the queries' relative error is down to this,
_TARGET_ERROR = 0.05
# or until they make up this fraction of the work.
_MAX_FLOAT_FRACTION = 0.15
_MAX_PHOTOS = 5
_NO_GROUP = -1


class LayerGroup(NamedTuple):
    """The linear layers that read one input, and that input's scale and zero point."""

    layers: list[Layer]
    parameters: QuantizationParameters


def drop_sensitive_groups(
    encoder: EncoderGraph, groups: list[LayerGroup], photos: Array, scheme: QuantizationScheme
) -> list[LayerGroup]:
    """Leave out the groups that cause the most error for the work that they do.

    Args:
        encoder: The fp32 graph, which is not changed.
        groups: The groups that could be quantized.
        photos: The calibration set [N, H, W, 3], of which a few photos are used.
        scheme: The device's scheme.

    Returns:
        The groups to quantize, in their given order.
    """
    if not groups:
        return []
    stride = math.ceil(len(photos) / _MAX_PHOTOS)
    squared_errors = _measure_query_errors(encoder, groups, photos[::stride], scheme) ** 2
    work = np.array([_weight_count(group) for group in groups])
    float_budget = _MAX_FLOAT_FRACTION * work.sum()

    is_quantized = np.ones(len(groups), dtype=bool)
    for index in np.argsort(-squared_errors / work):
        if squared_errors[is_quantized].sum() <= _TARGET_ERROR**2:
            break
        float_work = work[~is_quantized].sum()
        if float_work + work[index] <= float_budget:
            is_quantized[index] = False
    return [group for group, quantized in zip(groups, is_quantized, strict=True) if quantized]


def _weight_count(group: LayerGroup) -> int:
    return sum(layer.weight.size for layer in group.layers)


def _measure_query_errors(
    encoder: EncoderGraph, groups: list[LayerGroup], photos: Array, scheme: QuantizationScheme
) -> Array:
    """Measure, for each group, the queries' relative error when only that group's input is quantized."""
    model = _copy_with_switches(encoder.model, groups, scheme)
    choices = [_NO_GROUP, *range(len(groups))]
    queries = []
    with session_with_outputs(model, list(model.graph.outputs), fuse=False) as session:
        for choice in track(choices, "Finding sensitive layers", len(choices)):
            chosen = np.array(choice, dtype=np.int64)
            outputs = [session.run(None, {"pixels": photo[None], "chosen": chosen}) for photo in photos]
            queries.append([output[0].ravel() for output in outputs])

    exact = np.array(queries[0])  # [photo, channel]
    quantized = np.array(queries[1:])  # [group, photo, channel]
    errors = np.linalg.norm(quantized - exact, axis=2) / np.linalg.norm(exact, axis=1)
    # The median, since a photo may sit at a tie between two experts.
    return np.median(errors, axis=1)


def _copy_with_switches(original: ir.Model, groups: list[LayerGroup], scheme: QuantizationScheme) -> ir.Model:
    """Copy the model and add an input, `chosen`, which is the index of the one group whose input is quantized."""
    model = original.clone()
    graph = model.graph
    copy_of = dict(zip(original.graph, graph, strict=True))
    chosen = ir.Value(name="chosen", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    graph.inputs.append(chosen)

    for number, group in enumerate(groups):
        nodes = [copy_of[layer.node] for layer in group.layers]
        exact = nodes[0].inputs[0]
        assert exact is not None
        group_number = add_constant(graph, "group", np.array(number, dtype=np.int64))
        is_chosen = ir.node("Equal", [chosen, group_number])
        dequantized = insert_qdq(graph, exact, group.parameters, scheme, before=nodes[0], number=number)
        switched = value_like(exact, f"switched{number}")
        switch = ir.node("Where", [is_chosen.outputs[0], dequantized, exact], outputs=[switched])
        graph.insert_before(nodes[0], [is_chosen, switch])
        for node in nodes:
            node.replace_input_with(0, switched)
    return model
