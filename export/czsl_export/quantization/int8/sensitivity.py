"""Finds the linear layers whose rounding reaches the queries most. An early layer's error can grow a great deal."""

import numpy as np
import onnx_ir as ir

from czsl_core.log import track
from czsl_core.types import Array
from czsl_export.graph.activations import probe_session
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, like
from czsl_export.quantization.int8.qdq import round_value
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme

# Layers stay in float until the queries' relative error is down to this, or they make up this share of the work.
_WANTED_ERROR, _MOST_FLOAT_WORK = 0.05, 0.15
_PHOTOS = 5
Group = tuple[list[Layer], QuantizationParameters]


def least_sensitive(encoder: EncoderGraph, groups: list[Group], photos: Array, grid: QuantizationScheme) -> list[Group]:
    """Each group is the layers that read one input, and the step that it would be rounded to."""
    if not groups:
        return []
    squares = _errors(encoder, groups, photos[:: -(-len(photos) // _PHOTOS)], grid) ** 2
    work = np.array([sum(layer.weight.size for layer in layers) for layers, _ in groups])
    is_kept = np.ones(len(groups), dtype=bool)
    for index in np.argsort(-squares / work):
        if squares[is_kept].sum() <= _WANTED_ERROR**2:
            break
        is_kept[index] = work[~is_kept].sum() + work[index] > _MOST_FLOAT_WORK * work.sum()
    return [group for group, kept in zip(groups, is_kept, strict=True) if kept]


def _errors(encoder: EncoderGraph, groups: list[Group], photos: Array, grid: QuantizationScheme) -> Array:
    """How far the queries move when only one group's input is rounded, by a switch in a copy of the graph."""
    model = encoder.model.clone()
    graph, twins = model.graph, dict(zip(encoder.model.graph, model.graph, strict=True))
    chosen = ir.Value(name="chosen", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    graph.inputs.append(chosen)
    for number, (layers, step) in enumerate(groups):
        first = twins[layers[0].node]
        exact = first.inputs[0]
        assert exact is not None
        is_chosen = ir.node("Equal", [chosen, add_constant(graph, "group", np.array(number, dtype=np.int64))])
        inputs = [is_chosen.outputs[0], round_value(graph, exact, step, grid, first, number), exact]
        switch = ir.node("Where", inputs, outputs=[like(exact, f"switched{number}")])
        graph.insert_before(first, [is_chosen, switch])
        for layer in layers:
            twins[layer.node].replace_input_with(0, switch.outputs[0])
    with probe_session(model, list(graph.outputs), fuse=False) as session:
        numbers = track(range(-1, len(groups)), "Finding sensitive layers", len(groups) + 1)
        feeds = ([{"pixels": photo[None], "chosen": np.array(n, dtype=np.int64)} for photo in photos] for n in numbers)
        found = np.array([[session.run(None, feed)[0].ravel() for feed in row] for row in feeds])
    # The median, since a photo may sit at a tie between two experts.
    return np.median(np.linalg.norm(found[1:] - found[0], axis=2) / np.linalg.norm(found[0], axis=1), axis=1)
