"""The convolutions and linear layers of a graph, which are what int8 speeds up."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.vocabulary import Array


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


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    name = f"{name}_{len(graph.initializers)}"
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
