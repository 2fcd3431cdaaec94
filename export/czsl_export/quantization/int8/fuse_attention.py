"""Fuses a ViT's three int8 projections and its attention into QAttention, one of ONNX Runtime's CPU kernels.

With few tokens, the dozen small operators between the products cost as much as a product. The pattern is:

    query: MatMulIntegerToFloat -> Reshape -> Transpose -> Mul -+
    key:   MatMulIntegerToFloat -> Reshape -> Transpose -> MatMul -> Softmax -+
    value: MatMulIntegerToFloat -> Reshape -> Transpose ---------------> MatMul -> Transpose -> Reshape
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.ir_utils import (
    MICROSOFT_DOMAIN,
    add_constant,
    constant_array,
    input_producer,
    only_consumer,
    value_like,
)

# Permutations of [batch, token, head, channel].
_HEADS_FIRST = (0, 2, 1, 3)
_HEADS_FIRST_TOKENS_LAST = (0, 2, 3, 1)

# The positions of MatMulIntegerToFloat's inputs.
_INPUT = 0
_WEIGHTS = 1
_INPUT_SCALE = 2
_WEIGHT_SCALES = 3
_INPUT_ZERO_POINT = 4
_BIAS = 6


@dataclass(frozen=True)
class _Attention:
    """One match of the pattern. `projections` are those of the query, the key and the value."""

    projections: list[ir.Node]
    last_node: ir.Node
    head_count: int
    scale: float


def fuse_attention(graph: ir.Graph) -> None:
    """Replace each quantized self-attention that matches the pattern. The old nodes stay in the graph, unused."""
    softmaxes = [node for node in graph if node.op_type == "Softmax"]
    for softmax in softmaxes:
        attention = _match(softmax)
        if attention is not None:
            _replace(graph, attention)


def value_projection_output(attention_output: ir.Value) -> ir.Value | None:
    """Find the values [B, N, C] that an attention in the fp32 graph averages, before they are split by head.

    Their channels are those of the output. The result is None if `attention_output` is not an attention's output, or
    if anything else depends on the values.
    """
    merge_heads = attention_output.producer()
    if merge_heads is None or merge_heads.op_type != "Reshape":
        return None
    transpose_back = input_producer(merge_heads, 0, "Transpose")
    times_value = input_producer(transpose_back, 0, "MatMul")
    softmax = input_producer(times_value, 0, "Softmax")
    transpose = input_producer(times_value, 1, "Transpose")
    split_heads = input_producer(transpose, 0, "Reshape")
    if softmax is None or split_heads is None:
        return None
    assert transpose is not None and times_value is not None and transpose_back is not None

    values = split_heads.inputs[0]
    assert values is not None
    between = [values, *(node.outputs[0] for node in (split_heads, transpose, times_value, transpose_back))]
    is_private = all(len(value.consumers()) == 1 for value in between)
    keeps_channels = _permutation(transpose) == _permutation(transpose_back) == _HEADS_FIRST
    is_mean = softmax.attributes.get_int("axis", -1) in (-1, 3)
    return values if is_private and keeps_channels and is_mean else None


def _match(softmax: ir.Node) -> _Attention | None:
    query_times_key = input_producer(softmax, 0, "MatMul")
    scale_query = input_producer(query_times_key, 0, "Mul")
    times_value = only_consumer(softmax, "MatMul")
    transpose_back = only_consumer(times_value, "Transpose")
    merge_heads = only_consumer(transpose_back, "Reshape")
    if scale_query is None or transpose_back is None or merge_heads is None:
        return None
    output_rank = len(merge_heads.outputs[0].shape or ())
    if _permutation(transpose_back) != _HEADS_FIRST or output_rank != 3:
        return None

    query = _find_projection(scale_query, 0, _HEADS_FIRST)
    key = _find_projection(query_times_key, 1, _HEADS_FIRST_TOKENS_LAST)
    value = _find_projection(times_value, 1, _HEADS_FIRST)
    if query is None or key is None or value is None:
        return None
    is_self_attention = query.inputs[_INPUT] is key.inputs[_INPUT] is value.inputs[_INPUT]
    if not is_self_attention:
        return None

    scale = constant_array(scale_query.inputs[1])
    scores_shape = softmax.outputs[0].shape
    if scale is None or scale.size != 1 or scores_shape is None:
        return None
    head_count = scores_shape[1]
    if not isinstance(head_count, int):
        return None
    return _Attention([query, key, value], merge_heads, head_count, scale.item())


def _replace(graph: ir.Graph, attention: _Attention) -> None:
    def concatenated(index: int) -> ir.Value:
        arrays = [_constant_input(projection, index) for projection in attention.projections]
        return add_constant(graph, "attention", np.concatenate(arrays, axis=-1))

    weights = concatenated(_WEIGHTS)
    weight_scales = concatenated(_WEIGHT_SCALES)
    bias = concatenated(_BIAS)
    shared = attention.projections[0].inputs
    mask = None
    output = attention.last_node.outputs[0]
    fused = ir.node(
        "QAttention",
        [shared[_INPUT], weights, bias, shared[_INPUT_SCALE], weight_scales, mask, shared[_INPUT_ZERO_POINT]],
        {"num_heads": attention.head_count, "scale": attention.scale},
        domain=MICROSOFT_DOMAIN,
        outputs=[value_like(output, "fused")],
    )
    graph.insert_before(attention.last_node, fused)
    output.replace_all_uses_with(fused.outputs[0])


def _find_projection(consumer: ir.Node | None, index: int, permutation: tuple[int, ...]) -> ir.Node | None:
    """Find the integer product whose output, split by head, is the consumer's input at `index`."""
    transpose = input_producer(consumer, index, "Transpose")
    if transpose is None or _permutation(transpose) != permutation:
        return None
    split_heads = input_producer(transpose, 0, "Reshape")
    return input_producer(split_heads, 0, "MatMulIntegerToFloat")


def _constant_input(projection: ir.Node, index: int) -> Array:
    """Read a constant input. One that is missing is a bias of zeros."""
    array = constant_array(projection.inputs[index]) if index < len(projection.inputs) else None
    if array is None:
        return np.zeros_like(_constant_input(projection, _WEIGHT_SCALES))
    return array


def _permutation(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", ()))
