"""The convolutions and linear layers of a graph, and the means to change them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array

MICROSOFT = "com.microsoft"


@dataclass(eq=False)
class Layer:
    """`weight` is [in, out] for a linear layer, however its node stores it."""

    node: ir.Node
    weight: Array

    @property
    def is_linear(self) -> bool:
        return self.node.op_type != "Conv"

    @property
    def is_transposed(self) -> bool:
        return bool(self.node.attributes.get_int("transB", 0))

    @property
    def source(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]


def find_layers(nodes: Iterable[ir.Node]) -> list[Layer]:
    layers = []
    for node in nodes:
        weight = constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul", "Gemm") else None
        if weight is not None and _is_plain(node, weight):
            layers.append(Layer(node, weight.T if node.attributes.get_int("transB", 0) else weight))
    convolutions = [layer for layer in layers if not layer.is_linear]
    # A ViT's one convolution is a hundredth of its work, and every later layer would inherit its rounding.
    return [layer for layer in layers if layer.is_linear or len(convolutions) > 1]


def with_bias(node: ir.Node, width: int) -> tuple[ir.Node, ir.Value | None]:
    """The last node of a linear layer, and its bias."""
    if node.op_type == "Gemm":
        return node, node.inputs[2] if len(node.inputs) > 2 else None
    following = node.outputs[0].consumers()
    if len(following) == 1 and following[0].op_type == "Add":
        for value in following[0].inputs:
            if (array := constant(value)) is not None and array.shape == (width,):
                return following[0], value
    return node, None


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    names = (f"{name}_{number}" for number in itertools.count(len(graph.initializers)))
    name = next(name for name in names if name not in graph.initializers)
    tensor = ir.tensor(np.asarray(array, order="C"), name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def like(value: ir.Value, suffix: str, dtype: ir.DataType | None = None) -> ir.Value:
    return ir.Value(
        name=f"{value.name}_{suffix}", type=ir.TensorType(dtype) if dtype else value.type, shape=value.shape
    )


def _is_plain(node: ir.Node, weight: Array) -> bool:
    attributes = node.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    has_fixed_bias = all(value is None or constant(value) is not None for value in node.inputs[2:])
    is_matrix = node.op_type == "Conv" or weight.ndim == 2
    return is_matrix and has_fixed_bias and not is_scaled and not attributes.get_int("transA", 0)
