"""Writes small ONNX graphs node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from czsl_core.types import Array

Operand = str | int | list[int] | Array


class GraphBuilder:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node and return its output's name. Numbers become int64 constants, and arrays keep their type."""
        return self._add(op, inputs, 1, attributes)[0]

    def top_k(self, scores: str, k: int) -> list[str]:
        return self._add("TopK", (scores, [k]), 2, {"axis": 1})

    def output(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def reads(self, name: str) -> bool:
        return any(name in node.input for node in self.nodes)

    def _add(self, op: str, inputs: tuple[Operand, ...], count: int, attributes: dict[str, Any]) -> list[str]:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        outputs = [f"{self._prefix}{op.lower()}_{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def _constant(self, value: int | list[int] | Array) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        array = value if isinstance(value, np.ndarray) else np.array(value, dtype=np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name
