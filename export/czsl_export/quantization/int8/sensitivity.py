"""Sensitivity analysis: finds the linear layers whose input needs more than 8 bits.

A layer's own error does not show this, since an early layer's error can grow a great deal.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from czsl_core.log import log
from czsl_core.types import Array
from czsl_export.graph.activations import session_with_outputs
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import insert_node
from czsl_export.quantization.int8.qdq import insert_qdq
from czsl_export.quantization.int8.scheme import QuantizationScheme
from czsl_export.quantization.int8.smoothquant import LayerGroup, Smoothing

# A group is sensitive if it alone gives the queries a larger relative error than this.
_MAX_GROUP_ERROR = 0.03
# The sensitive groups make up at most this fraction of the work.
_MAX_SENSITIVE_FRACTION = 0.15
_MAX_PHOTOS = 3


def find_sensitive_groups(
    encoder: EncoderGraph, smoothings: dict[LayerGroup, Smoothing], photos: Array, scheme: QuantizationScheme
) -> list[LayerGroup]:
    """Find the groups whose quantized input moves the queries most, the worst for its work first.

    `smoothings` must be in the order of the fp32 graph, which is not changed. A few of `photos` [N, H, W, 3] are used.
    """
    if not smoothings:
        return []
    log.info("Finding sensitive layers")
    groups = list(smoothings)
    photos = photos[:: math.ceil(len(photos) / _MAX_PHOTOS)]
    model = _copy_with_switches(encoder.model, smoothings, scheme)
    with session_with_outputs(model, list(model.graph.outputs), fuse=False) as session:

        def queries(indices: range) -> Array:
            chosen = np.isin(np.arange(len(groups)), indices)
            outputs = [session.run(None, {"pixels": photo[None], "chosen": chosen}) for photo in photos]
            return np.stack([output[0].ravel() for output in outputs])

        exact = queries(range(0))
        errors = _bisect(range(len(groups)), lambda indices: _median_error(queries(indices), exact))

    work = [sum(layer.weight.size for layer in group.layers) for group in groups]
    budget = _MAX_SENSITIVE_FRACTION * sum(work)
    sensitive = []
    for index in sorted(errors, key=lambda index: -(errors[index] ** 2) / work[index]):
        if work[index] <= budget:
            budget -= work[index]
            sensitive.append(groups[index])
    return sensitive


def _bisect(indices: range, measure: Callable[[range], float]) -> dict[int, float]:
    """Find the errors above the limit. Groups that stay below it together need not be measured apart."""
    error = measure(indices)
    if error <= _MAX_GROUP_ERROR:
        return {}
    if len(indices) == 1:
        return {indices[0]: error}
    middle = len(indices) // 2
    return _bisect(indices[:middle], measure) | _bisect(indices[middle:], measure)


def _median_error(actual: Array, exact: Array) -> float:
    """Take the median over the photos, since one may sit at a tie between two experts."""
    return float(np.median(np.linalg.norm(actual - exact, axis=1) / np.linalg.norm(exact, axis=1)))


def _copy_with_switches(
    original: ir.Model, smoothings: dict[LayerGroup, Smoothing], scheme: QuantizationScheme
) -> ir.Model:
    """Copy the model and add an input, `chosen`, which says for each group whether its input is quantized."""
    model = original.clone()
    graph = model.graph
    copy_of = dict(zip(original.graph, graph, strict=True))
    chosen = ir.Value(name="chosen", type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([len(smoothings)]))
    graph.inputs.append(chosen)

    for number, (group, smoothing) in enumerate(smoothings.items()):
        nodes = [copy_of[layer.node] for layer in group.layers]
        first = nodes[0]
        exact = first.inputs[0]
        assert exact is not None
        factors = np.ones_like(smoothing.centres) if smoothing.factors is None else smoothing.factors
        centred = insert_node(first, "Sub", [exact, smoothing.centres])
        smoothed = insert_node(first, "Div", [centred, factors])
        smoothed.type = exact.type
        rounded = insert_qdq(graph, smoothed, smoothing.parameters, scheme, before=first, number=number)
        noise = insert_node(first, "Sub", [rounded, smoothed])

        is_chosen = insert_node(first, "Gather", [chosen, np.array(number, dtype=np.int64)])
        gains = insert_node(first, "Where", [is_chosen, factors, np.zeros_like(factors)])
        switched = insert_node(first, "Add", [exact, insert_node(first, "Mul", [noise, gains])])
        for node in nodes:
            node.replace_input_with(0, switched)
    return model
