"""Writes small ONNX graphs node by node."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from czsl_core.types import Array
from czsl_export.graph.opset import IR_VERSION, OPSET

# The name of a value in the graph, or a constant.
Operand = str | int | list[int] | Array


class GraphBuilder:
    """Collects nodes and constants, and names them. Calling it adds a node, as in `op("Add", a, b)`.

    `prefix` starts every generated name, so that the nodes can be merged into another graph.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node and return its one output's name. Integers become int64 constants, and arrays keep their type."""
        return self._add_node(op_type, inputs, attributes, output_count=1)[0]

    def top_k(self, scores: str, k: int) -> tuple[str, str]:
        """Add a TopK node over `scores` [B, N], and return the names of its values and indices, each [B, k]."""
        values, indices = self._add_node("TopK", (scores, [k]), {"axis": 1}, output_count=2)
        return values, indices

    def output(self, value: str, name: str) -> None:
        """Rename a value to be a graph output. An Identity node would cost TensorRT a kernel.

        `name` gets no prefix, and no later node may read the old name.
        """
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [name if other == value else other for other in names]

    def model(
        self,
        name: str,
        batch_input: onnx.ValueInfoProto,
        other_inputs: Mapping[str, Array],
        outputs: list[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        """Finish the graph as a checked model. `other_inputs` are example arrays, and unused ones are left out."""
        used = {value for node in self.nodes for value in node.input}
        inputs = [batch_input]
        for input_name, array in other_inputs.items():
            if input_name in used:
                element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                inputs.append(helper.make_tensor_value_info(input_name, element_type, array.shape))
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        onnx.checker.check_model(model, full_check=True)
        return model

    def _add_node(
        self, op_type: str, inputs: tuple[Operand, ...], attributes: dict[str, Any], output_count: int
    ) -> list[str]:
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        stem = f"{self._prefix}{op_type.lower()}_{len(self.nodes)}"
        output_names = [f"{stem}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(op_type, input_names, output_names, name=stem, **attributes))
        return output_names

    def _add_constant(self, value: int | list[int] | Array) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        array = value if isinstance(value, np.ndarray) else np.array(value, dtype=np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name
