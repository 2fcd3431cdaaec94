"""The scorer as ONNX: queries, matrices and offsets to the top k.

The matrices are inputs, so a GPU is given them once and the graph stays a few kilobytes.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from czsl_runtime.scoring import Scorer
from czsl_train.tracing import IR_VERSION, OPSET


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, op: str, *inputs: str | int | list[int], **attributes: Any) -> str:
        """Add a node and return its output's name. Numbers become int64 constants."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def constant(self, value: int | list[int]) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype=np.int64), name))
        return name


def scorer_graph(scorer: Scorer, top_k: int) -> onnx.ModelProto:
    op, fusion = _Builder(), scorer.fusion
    terms = [_pair_term(op, scorer)] if fusion.pair_queries else []
    if fusion.primitives:
        state = _primitive_term(op, scorer, fusion.pair_queries, "state")
        obj = _primitive_term(op, scorer, fusion.pair_queries + 1, "object")
        terms.append(op("Add" if fusion.space == "log" else "Mul", state, obj))
    total = op("Add", terms[0] if len(terms) == 1 else op("Add", *terms), "offsets")
    op.nodes.append(helper.make_node("TopK", [total, op.constant([top_k])], ["scores", "found"], axis=1))
    op.nodes.append(helper.make_node("Cast", ["found"], ["columns"], to=TensorProto.INT32))

    info = helper.make_tensor_value_info
    inputs = [info("queries", TensorProto.FLOAT, ["batch", fusion.queries, scorer.width])]
    inputs += [info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in scorer.graph_inputs().items()]
    outputs = [
        info("scores", TensorProto.FLOAT, ["batch", top_k]),
        info("columns", TensorProto.INT32, ["batch", top_k]),
    ]
    graph = helper.make_graph(op.nodes, "scorer", inputs, outputs, op.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.checker.check_model(model, full_check=True)
    return model


def _pair_term(op: _Builder, scorer: Scorer) -> str:
    """[B, C]. The pair queries are stacked, so that the matrix is read once."""
    count = scorer.fusion.pair_queries
    stacked = op("Reshape", op("Slice", "queries", [0], [count], [1]), [-1, scorer.width])
    logits = op("Gemm", stacked, "pairs", transB=1)
    if scorer.fusion.space == "probability":
        logits = op("Softmax", logits, axis=1)
    if count == 1:
        return logits
    return op("ReduceSum", op("Reshape", logits, [-1, count, len(scorer.pairs)]), [1], keepdims=0)


def _primitive_term(op: _Builder, scorer: Scorer, query: int, kind: str) -> str:
    """[B, C]: the probability of each candidate's state or object, or its logarithm."""
    names, groups, width = scorer.matrices[f"{kind}s"].shape
    matrix = op("Reshape", f"{kind}s", [-1, width])
    logits = op("Gemm", op("Gather", "queries", query, axis=1), matrix, transB=1)
    if scorer.fusion.space == "probability":
        grouped = op("Reshape", op("Softmax", logits, axis=1), [-1, names, groups])
        return op("Gather", op("ReduceSum", grouped, [2], keepdims=0), f"{kind}_index", axis=1)
    if groups > 1:
        # Spelt out, so that it does not rest on each engine's ReduceLogSumExp being safe from overflow.
        grouped = op("Reshape", logits, [-1, names, groups])
        peak = op("ReduceMax", grouped, [2])
        total = op("ReduceSum", op("Exp", op("Sub", grouped, peak)), [2])
        logits = op("Squeeze", op("Add", peak, op("Log", total)), [2])
    return op("Gather", op("LogSoftmax", logits, axis=1), f"{kind}_index", axis=1)
