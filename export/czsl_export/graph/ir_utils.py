"""Helpers for `onnx_ir` graphs: finding convolutions and linear layers, and reading and adding values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array

# The domain of ONNX Runtime's contrib operators.
MICROSOFT_DOMAIN = "com.microsoft"


@dataclass(eq=False)
class Layer:
    """A Conv, MatMul or Gemm with constant weights. A linear `weight` is [in, out], however the node stores it."""

    node: ir.Node
    weight: Array

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear layer, as opposed to a convolution."""
        return self.node.op_type != "Conv"

    @property
    def is_transposed(self) -> bool:
        """Whether the node stores its weight as [out, in]."""
        return bool(self.node.attributes.get_int("transB", 0))

    @property
    def stored_weight(self) -> Array:
        """The weight in the node's own layout."""
        return self.weight.T if self.is_transposed else self.weight

    @property
    def input(self) -> ir.Value:
        """The activation that it reads."""
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]


def find_layers(nodes: Iterable[ir.Node]) -> list[Layer]:
    """Find, in order, the convolutions and linear layers whose weights can be rescaled or quantized.

    A lone convolution is left out: that is a ViT's patch embedding, which is a hundredth of the work, and every later
    layer would inherit its quantization error.
    """
    layers = []
    for node in nodes:
        if node.op_type not in ("Conv", "MatMul", "Gemm"):
            continue
        weight = constant_array(node.inputs[1])
        if weight is None or not _is_plain_layer(node, weight):
            continue
        if node.attributes.get_int("transB", 0):
            weight = weight.T
        layers.append(Layer(node, weight))

    convolution_count = sum(not layer.is_linear for layer in layers)
    if convolution_count > 1:
        return layers
    return [layer for layer in layers if layer.is_linear]


def find_bias(layer: Layer) -> tuple[ir.Node, ir.Value | None]:
    """Find a linear layer's last node and its bias, if any: an input of a Gemm, or of the Add after a MatMul."""
    node = layer.node
    if node.op_type == "Gemm":
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        return node, bias
    add = only_consumer(node, "Add")
    if add is not None:
        for value in add.inputs:
            array = constant_array(value)
            if array is not None and array.shape == layer.weight.shape[1:]:
                return add, value
    return node, None


def set_weight(graph: ir.Graph, layer: Layer, weight: Array) -> None:
    """Replace a layer's weight, both in the graph and in `layer`. A linear layer's is [in, out]."""
    layer.weight = weight
    layer.node.replace_input_with(1, add_constant(graph, "weight", layer.stored_weight))


def update_bias(graph: ir.Graph, layer: Layer, shift: Array | float = 0, scale: Array | float = 1) -> None:
    """Replace a linear layer's existing bias with `(bias + shift) * scale`, by scalars or by output channel."""
    last_node, bias = find_bias(layer)
    new_bias = add_constant(graph, "bias", (np.asarray(constant_array(bias)) + shift) * scale)
    last_node.replace_input_with(last_node.inputs.index(bias), new_bias)


def only_consumer(node: ir.Node | None, *op_types: str) -> ir.Node | None:
    """Find the node that reads a node's output, if it is the only one and of such a type. None gives None."""
    if node is None:
        return None
    consumers = node.outputs[0].consumers()
    if len(consumers) == 1 and consumers[0].op_type in op_types:
        return consumers[0]
    return None


def input_producer(node: ir.Node | None, index: int, op_type: str) -> ir.Node | None:
    """Find the node that writes a node's input at `index`, if it is of that type. None gives None."""
    value = None if node is None else node.inputs[index]
    producer = None if value is None else value.producer()
    if producer is not None and producer.op_type == op_type:
        return producer
    return None


def layer_name(node: ir.Node) -> str:
    """Name a node for the user: by the torch module that it was traced from if known, or else by its own name."""
    scopes = node.metadata_props.get("namespace", "").split("/")
    module = scopes[-2].partition(":")[0] if len(scopes) > 1 else ""
    return module.removeprefix("model.tower.network.") or str(node.name)


def constant_array(value: ir.Value | None) -> Array | None:
    """Read a constant, or return None if the value is missing or computed at run time."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def add_constant(graph: ir.Graph, prefix: str, array: Array) -> ir.Value:
    """Add an initializer, whose name is `prefix` and a number that makes it unique."""
    number = len(graph.initializers)
    while f"{prefix}_{number}" in graph.initializers:
        number += 1
    name = f"{prefix}_{number}"
    tensor = ir.tensor(np.asarray(array, order="C"), name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def insert_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | Array | None],
    attributes: Mapping[str, int | tuple[int, ...]] | None = None,
    domain: str = "",
) -> ir.Value:
    """Insert a node and return its one output, whose type and shape are not set. Arrays become initializers."""
    graph = before.graph
    assert isinstance(graph, ir.Graph)
    values = [add_constant(graph, "constant", value) if isinstance(value, np.ndarray) else value for value in inputs]
    output = ir.Value(name=f"{before.outputs[0].name}_{op_type}_{len(graph)}")
    graph.insert_before(before, ir.node(op_type, values, attributes, domain=domain, outputs=[output]))
    return output


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the consumers, type and shape of `old`, and its name, by which the backbone's outputs are found."""
    new.type = old.type
    new.shape = old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def value_like(value: ir.Value, suffix: str, dtype: ir.DataType | None = None) -> ir.Value:
    """Make an output for a new node, with another value's shape and, unless `dtype` is given, its type."""
    value_type = ir.TensorType(dtype) if dtype else value.type
    return ir.Value(name=f"{value.name}_{suffix}", type=value_type, shape=value.shape)


def _is_plain_layer(node: ir.Node, weight: Array) -> bool:
    """Tell whether a node only applies its weight and a constant bias, without Gemm's other options."""
    attributes = node.attributes
    has_weight_shape = node.op_type == "Conv" or weight.ndim == 2
    has_constant_bias = all(value is None or constant_array(value) is not None for value in node.inputs[2:])
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    transposes_input = attributes.get_int("transA", 0)
    return has_weight_shape and has_constant_bias and not is_scaled and not transposes_input
