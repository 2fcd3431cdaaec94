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
    """A convolution or a linear layer with constant weights.

    Attributes:
        node: Its Conv, MatMul or Gemm node.
        weight: For a linear layer this is [in, out], however the node stores it.
    """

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
    """Find the layers whose weights can be rescaled or quantized.

    Args:
        nodes: The nodes to search.

    Returns:
        Their convolutions and linear layers, in order. A lone convolution is left out: that is a ViT's patch
        embedding, which is a hundredth of the work, and every later layer would inherit its quantization error.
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
    """Find a linear layer's bias, which is an input of a Gemm, or of the Add that follows a MatMul.

    Args:
        layer: A linear layer.

    Returns:
        The layer's last node, and the bias or None.
    """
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
    """Replace a layer's weight.

    Args:
        graph: The graph, which is changed in place.
        layer: The layer, which is updated too.
        weight: For a linear layer this is [in, out].
    """
    layer.weight = weight
    layer.node.replace_input_with(1, add_constant(graph, "weight", layer.stored_weight))


def update_bias(graph: ir.Graph, layer: Layer, shift: Array | float = 0, scale: Array | float = 1) -> None:
    """Replace a linear layer's bias with `(bias + shift) * scale`.

    Args:
        graph: The graph, which is changed in place.
        layer: A linear layer that has a bias.
        shift: One number, or one for each output channel.
        scale: Likewise.
    """
    last_node, bias = find_bias(layer)
    new_bias = add_constant(graph, "bias", (np.asarray(constant_array(bias)) + shift) * scale)
    last_node.replace_input_with(last_node.inputs.index(bias), new_bias)


def only_consumer(node: ir.Node | None, *op_types: str) -> ir.Node | None:
    """Step forward in a pattern of nodes.

    Args:
        node: Where to start. None gives None, so that calls can be chained.
        *op_types: The operators to accept.

    Returns:
        The node that reads its output, if there is exactly one and it is of such a type.
    """
    if node is None:
        return None
    consumers = node.outputs[0].consumers()
    if len(consumers) == 1 and consumers[0].op_type in op_types:
        return consumers[0]
    return None


def input_producer(node: ir.Node | None, index: int, op_type: str) -> ir.Node | None:
    """Step back in a pattern of nodes.

    Args:
        node: Where to start. None gives None, so that calls can be chained.
        index: Which of its inputs to follow.
        op_type: The operator to accept.

    Returns:
        The node that writes that input, if it is of that type.
    """
    value = None if node is None else node.inputs[index]
    producer = None if value is None else value.producer()
    if producer is not None and producer.op_type == op_type:
        return producer
    return None


def layer_name(node: ir.Node) -> str:
    """Name a node for the user.

    Args:
        node: A node of the encoder.

    Returns:
        The torch module that it was traced from if the exporter recorded that, and otherwise the node's own name.
    """
    scopes = node.metadata_props.get("namespace", "").split("/")
    module = scopes[-2].partition(":")[0] if len(scopes) > 1 else ""
    return module.removeprefix("model.tower.network.") or str(node.name)


def constant_array(value: ir.Value | None) -> Array | None:
    """Read a constant.

    Args:
        value: A node's input.

    Returns:
        Its contents, or None if it is missing or computed at run time.
    """
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def add_constant(graph: ir.Graph, prefix: str, array: Array) -> ir.Value:
    """Add an initializer.

    Args:
        graph: The graph to add it to.
        prefix: The start of its name. A number makes the name unique.
        array: Its contents.

    Returns:
        The new value.
    """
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
    """Insert a node that has one output.

    Args:
        before: The node that it goes before, and that its output is named after.
        op_type: Its operator.
        inputs: Its inputs. An array becomes an initializer.
        attributes: Its attributes.
        domain: The operator's domain.

    Returns:
        Its output, whose type and shape are not set.
    """
    graph = before.graph
    assert isinstance(graph, ir.Graph)
    values = [add_constant(graph, "constant", value) if isinstance(value, np.ndarray) else value for value in inputs]
    output = ir.Value(name=f"{before.outputs[0].name}_{op_type}_{len(graph)}")
    graph.insert_before(before, ir.node(op_type, values, attributes, domain=domain, outputs=[output]))
    return output


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Put a new value in another's place. It takes the name too, since the backbone's outputs are found by name.

    Args:
        old: The value to replace, which is left unused.
        new: The value that takes over its consumers, type, shape and name.
    """
    new.type = old.type
    new.shape = old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def value_like(value: ir.Value, suffix: str, dtype: ir.DataType | None = None) -> ir.Value:
    """Make a value of the same shape as another, to be a new node's output.

    Args:
        value: The value to copy the shape and the name from.
        suffix: Is appended to the name.
        dtype: The new value's type, if it differs.

    Returns:
        The new value.
    """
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
