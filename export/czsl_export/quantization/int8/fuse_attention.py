"""Joins a ViT's three integer projections and its attention into one of ONNX Runtime's CPU kernels.

With few tokens, the dozen small operators between the products cost as much as a product.
"""

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.ir_utils import MICROSOFT, add_constant, constant, like

_BY_HEAD, _KEYS_BY_HEAD = (0, 2, 1, 3), (0, 2, 3, 1)


def fuse_attention(graph: ir.Graph) -> None:
    """Attention in any other form is left as it is."""
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        scores, weighted = _before(softmax, 0, "MatMul"), _after(softmax, "MatMul")
        scaled, gathered = _before(scores, 0, "Mul"), _after(weighted, "Transpose")
        joined = _after(gathered, "Reshape")
        if scaled is None or gathered is None or joined is None or _order(gathered) != _BY_HEAD:
            continue
        found = (
            _projection(scaled, 0, _BY_HEAD),
            _projection(scores, 1, _KEYS_BY_HEAD),
            _projection(weighted, 1, _BY_HEAD),
        )
        projections, scale, shape = (
            [node for node in found if node],
            constant(scaled.inputs[1]),
            softmax.outputs[0].shape,
        )
        if (
            len(projections) != 3
            or len({node.inputs[0] for node in projections}) != 1
            or scale is None
            or shape is None
        ):
            continue
        if scale.size != 1 or len(joined.outputs[0].shape or ()) != 3:
            continue
        integers, _, step, _, zero, *_ = projections[0].inputs
        weights, steps, bias = (
            add_constant(graph, "attention", np.concatenate([_array(node, index) for node in projections], axis=-1))
            for index in (1, 3, 6)
        )
        inputs, attributes = (
            [integers, weights, bias, step, steps, None, zero],
            {"num_heads": shape[1], "scale": scale.item()},
        )
        fused = ir.node("QAttention", inputs, attributes, domain=MICROSOFT, outputs=[like(joined.outputs[0], "fused")])
        graph.insert_before(joined, fused)
        joined.outputs[0].replace_all_uses_with(fused.outputs[0])


def _projection(reader: ir.Node | None, index: int, order: tuple[int, ...]) -> ir.Node | None:
    """The integer product whose output, split by head, `reader` takes."""
    transpose = _before(reader, index, "Transpose")
    product = _before(_before(transpose, 0, "Reshape"), 0, "MatMulIntegerToFloat")
    return product if transpose and product and _order(transpose) == order else None


def _array(product: ir.Node, index: int) -> Array:
    """A constant input. One that is missing is a bias of zeros."""
    array = constant(product.inputs[index]) if index < len(product.inputs) else None
    return np.zeros_like(_array(product, 3)) if array is None else array


def _before(node: ir.Node | None, index: int, op_type: str) -> ir.Node | None:
    value = node.inputs[index] if node else None
    producer = value.producer() if value is not None else None
    return producer if producer is not None and producer.op_type == op_type else None


def _after(node: ir.Node | None, op_type: str) -> ir.Node | None:
    readers = node.outputs[0].consumers() if node else ()
    return readers[0] if len(readers) == 1 and readers[0].op_type == op_type else None


def _order(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", ()))
