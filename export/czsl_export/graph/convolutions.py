"""Rewrites a ViT's fp32 linear layers as 1 x 1 convolutions, for a CPU.

On x86, ONNX Runtime runs convolutions in a blocked layout, whose kernels are faster than its matrix product and add
the bias themselves. The graph stays standard ONNX. Tokens [B, N, C] become an image [B, C, N, 1], since threads share
out an image's rows.
"""

import itertools

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import (
    Layer,
    constant_array,
    find_bias,
    find_layers,
    insert_node,
    only_consumer,
    replace_value,
)

# The channels in a block of that layout, with AVX-512.
_BLOCK = 16
# An MLP runs this many hidden channels at a time, so that their activations stay in the cache.
_HIDDEN_CHANNELS = 384
_ELEMENTWISE_OPS = frozenset({"Add", "Mul", "Div", "Erf", "Tanh", "Sigmoid", "Relu"})


def convert_to_convolutions(encoder: EncoderGraph) -> None:
    """Replace, in place, the fp32 backbone's linear layers that read a sequence of tokens.

    The graph cannot be converted to fp16 or int8 afterwards.
    """
    layers = [layer for layer in find_layers(encoder.backbone_nodes) if _suits_blocks(layer)]
    in_mlps = set()
    for first, second in itertools.pairwise(layers):
        activation = _find_activation(first, second)
        if activation and first not in in_mlps:
            _replace_output(second, _insert_mlp(first, activation, second))
            in_mlps |= {first, second}

    for layer in layers:
        if layer not in in_mlps:
            _replace_output(layer, _insert_convolution(layer.node, _input_image(layer), layer.weight, _bias(layer)))
    RemoveUnusedNodesPass()(encoder.model)


def _suits_blocks(layer: Layer) -> bool:
    shape = layer.input.shape
    # If the batch is the second axis, or there is one token, each image would be a single pixel, which is slow.
    reads_tokens = shape is not None and len(shape) == 3 and shape.is_static(1) and shape[1] != 1
    return reads_tokens and all(channels % _BLOCK == 0 for channels in layer.weight.shape)


def _find_activation(first: Layer, second: Layer) -> list[ir.Node]:
    """List the nodes between two layers, if they apply one function to each number. Otherwise list none."""
    last_node, _ = find_bias(first)
    known = {last_node.outputs[0]}
    nodes = []
    for node in _nodes_between(last_node, second.node):
        is_elementwise = node.op_type in _ELEMENTWISE_OPS
        if is_elementwise and all(value in known or _is_scalar(value) for value in node.inputs):
            nodes.append(node)
            known.add(node.outputs[0])
    return nodes if second.input in known else []


def _nodes_between(first: ir.Node, last: ir.Node) -> list[ir.Node]:
    nodes = list(first.graph or ())
    return nodes[nodes.index(first) + 1 : nodes.index(last)]


def _is_scalar(value: ir.Value | None) -> bool:
    array = constant_array(value)
    return array is not None and array.ndim == 0


def _insert_mlp(first: Layer, activation: list[ir.Node], second: Layer) -> ir.Value:
    """Compute an MLP as a sum over parts of its hidden layer. Return its output [B, C, N, 1]."""
    before = second.node
    image = _input_image(first)
    hidden = find_bias(first)[0].outputs[0]
    total = None
    for start in range(0, len(second.weight), _HIDDEN_CHANNELS):
        part = slice(start, start + _HIDDEN_CHANNELS)
        copies: dict[ir.Value | None, ir.Value] = {
            hidden: _insert_convolution(before, image, first.weight[:, part], _bias(first)[part])
        }
        for node in activation:
            inputs = [copies.get(value, value) for value in node.inputs]
            copies[node.outputs[0]] = insert_node(before, node.op_type, inputs)

        bias = _bias(second) if total is None else np.zeros_like(_bias(second))
        output = _insert_convolution(before, copies[second.input], second.weight[part], bias)
        total = output if total is None else insert_node(before, "Add", [output, total])
    assert total is not None
    return total


def _bias(layer: Layer) -> Array:
    bias = constant_array(find_bias(layer)[1])
    return np.zeros_like(layer.weight[0]) if bias is None else bias


def _input_image(layer: Layer) -> ir.Value:
    column = _insert_reshape(layer.node, layer.input, (0, -1, 1, len(layer.weight)))
    return insert_node(layer.node, "Transpose", [column], {"perm": (0, 3, 1, 2)})


def _insert_convolution(before: ir.Node, image: ir.Value, weight: Array, bias: Array) -> ir.Value:
    return insert_node(before, "Conv", [image, weight.T[:, :, None, None], bias])


def _insert_reshape(before: ir.Node, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    return insert_node(before, "Reshape", [value, np.array(shape, dtype=np.int64)])


def _replace_output(layer: Layer, image: ir.Value) -> None:
    """Give a layer's readers the image [B, C, N, 1] in place of its output."""
    last_node, _ = find_bias(layer)
    split_heads = only_consumer(last_node, "Reshape")
    transpose = only_consumer(split_heads, "Transpose")
    shape = None if split_heads is None else split_heads.outputs[0].shape
    batch_and_tokens = tuple(last_node.outputs[0].shape or ())[:2]
    if transpose is not None and shape is not None and len(shape) == 4 and tuple(shape)[:2] == batch_and_tokens:
        _, _, heads, width = shape
        if isinstance(heads, int) and isinstance(width, int):
            # In place of [B, N, H, D]. Attention's products read it transposed, with no copy.
            tokens_last = _insert_reshape(last_node, image, (0, heads, width, -1))
            order = tuple((0, 3, 1, 2)[axis] for axis in transpose.attributes.get_ints("perm", ()))
            replace_value(transpose.outputs[0], insert_node(last_node, "Transpose", [tokens_last], {"perm": order}))
            return

    column = insert_node(last_node, "Transpose", [image], {"perm": (0, 2, 3, 1)})
    replace_value(last_node.outputs[0], _insert_reshape(last_node, column, (0, -1, layer.weight.shape[1])))
