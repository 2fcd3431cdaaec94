"""The scorer as ONNX: queries, matrices and offsets to the top k.

The matrices are inputs, so a GPU is given them once and the graph stays a few kilobytes. A compact scorer has a second
graph for the CPU, where only a constant is packed for fast products. That constant points into the matrices' file.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from czsl_core.io.tensors import locate_arrays
from czsl_export.graph.builder import GraphBuilder
from czsl_export.graph.trace import IR_VERSION, OPSET
from czsl_runtime.bundle import CPU_SCORER, MATRICES, SCORER
from czsl_runtime.scoring.pair_matrix import LEAST_QUERY_SCALE, QUERY_LIMIT
from czsl_runtime.scoring.scorer import Scorer

_ONE = np.array(1, dtype=np.float32)


def write_scorer_graphs(folder: Path, scorer: Scorer, top_k: int) -> None:
    """`folder` already holds the matrices."""
    onnx.save(scorer_graph(scorer, top_k), folder / SCORER)
    if scorer.form != "dense":
        (folder / CPU_SCORER).write_bytes(scorer_graph(scorer, top_k, folder / MATRICES).SerializeToString())


def scorer_graph(scorer: Scorer, top_k: int, cpu_matrices: Path | None = None) -> onnx.ModelProto:
    op = _ScorerBuilder(scorer, for_cpu=cpu_matrices is not None)
    scores, columns = op.shortlisted(top_k) if scorer.form == "shortlist" else op.top_k(op.all_scores(), top_k)
    op.output(scores, "scores")
    op.output(op("Cast", columns, to=TensorProto.INT32), "columns")

    info = helper.make_tensor_value_info
    inputs = [info("queries", TensorProto.FLOAT, ["batch", scorer.fusion.queries, scorer.width])]
    for name, value in scorer.graph_inputs(for_cpu=op.for_cpu).items():
        if op.reads(name):
            inputs.append(info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape))
    outputs = [
        info("scores", TensorProto.FLOAT, ["batch", top_k]),
        info("columns", TensorProto.INT32, ["batch", top_k]),
    ]
    graph = helper.make_graph(op.nodes, "scorer", inputs, outputs, op.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.checker.check_model(model, full_check=True)
    if cpu_matrices is not None and scorer.form != "shortlist":
        _make_constant(model.graph, "rest", cpu_matrices)
    return model


def _make_constant(graph: onnx.GraphProto, name: str, file: Path) -> None:
    declared, place = next(value for value in graph.input if value.name == name), locate_arrays(file)[name]
    graph.input.remove(declared)
    tensor = graph.initializer.add(name=name, data_type=declared.type.tensor_type.elem_type, dims=place.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", file.name), ("offset", place.offset), ("length", place.size)):
        tensor.external_data.add(key=key, value=str(value))


class _ScorerBuilder(GraphBuilder):
    def __init__(self, scorer: Scorer, for_cpu: bool) -> None:
        super().__init__()
        self.scorer, self.fusion, self.for_cpu = scorer, scorer.fusion, for_cpu

    def all_scores(self) -> str:
        """[B, C]."""
        terms = [self._pair_term()] if self.fusion.pair_queries else []
        if self.fusion.primitives:
            terms.append(self._joined("Add" if self.fusion.space == "log" else "Mul", *self._primitives()))
        return self._sum(*terms, "offsets")

    def shortlisted(self, top_k: int) -> tuple[str, str]:
        """The best of the shortlist's exact scores, and their columns, each [B, top_k]."""
        assert self.scorer.shortlist is not None
        query = self("ReduceSum", self._pair_queries(), [1], keepdims=0)
        parts, primitives = self._parts(query), self._primitives() if self.fusion.primitives else []
        if primitives:
            parts = [self("Add", *pair) for pair in zip(parts, primitives, strict=True)]
        rest = self._times_rest(self("Gemm", query, "rest_basis", transB=1))
        listed = self.top_k(self._sum(self._joined("Add", *parts), rest, "offsets"), self.scorer.shortlist)[1]

        exact = self("MatMul", self("Gather", "pairs", listed), self("Unsqueeze", query, [2]))
        terms = [self("Squeeze", exact, [2]), self("Gather", "offsets", listed)]
        for values, index in zip(primitives, ("state_index", "object_index"), strict=False):
            terms.append(self("GatherElements", values, self("Gather", index, listed), axis=1))
        scores, places = self.top_k(self._sum(*terms), top_k)
        return scores, self("GatherElements", listed, places, axis=1)

    def _pair_term(self) -> str:
        """[B, C]. The pair queries are stacked, so that the matrix is read once."""
        count, stacked = self.fusion.pair_queries, self("Reshape", self._pair_queries(), [-1, self.scorer.width])
        if self.scorer.form == "dense":
            logits = self("Gemm", stacked, "pairs", transB=1)
        else:
            rest = self._int8_rest(stacked) if self.scorer.form == "int8" else self._half_rest(stacked)
            logits = self("Add", self._joined("Add", *self._parts(stacked)), rest)
        if self.fusion.space == "probability":
            logits = self("Softmax", logits, axis=1)
        if count == 1:
            return logits
        return self("ReduceSum", self("Reshape", logits, [-1, count, len(self.scorer.pairs)]), [1], keepdims=0)

    def _half_rest(self, queries: str) -> str:
        if self.for_cpu:  # which has no fp16 product, and so converts the constant once, on loading
            return self("MatMul", queries, self("Cast", "rest", to=TensorProto.FLOAT))
        return self("Cast", self._times_rest(self("Cast", queries, to=TensorProto.FLOAT16)), to=TensorProto.FLOAT)

    def _int8_rest(self, queries: str) -> str:
        peak = self("ReduceMax", self("Abs", queries), [1])
        scale = self("Max", self("Div", peak, np.array(QUERY_LIMIT, np.float32)), np.array(LEAST_QUERY_SCALE, "f4"))
        zero = np.array(QUERY_LIMIT + 1, dtype=np.uint8) if self.for_cpu else np.array(0, dtype=np.int8)
        integers = self("QuantizeLinear", self("Div", queries, scale), _ONE, zero)
        if self.for_cpu:
            product = self("Cast", self("MatMulInteger", integers, "rest", zero), to=TensorProto.FLOAT)
        else:
            product = self("Gemm", *(self("DequantizeLinear", x, _ONE, zero) for x in (integers, "rest")), transB=1)
        return self("Mul", self("Mul", product, "rest_scales"), scale)

    def _times_rest(self, values: str) -> str:
        return self("MatMul", values, "rest") if self.for_cpu else self("Gemm", values, "rest", transB=1)

    def _pair_queries(self) -> str:
        return self("Slice", "queries", [0], [self.fusion.pair_queries], [1])

    def _parts(self, queries: str) -> list[str]:
        return [self("Gemm", queries, name, transB=1) for name in ("state_part", "object_part")]

    def _primitives(self) -> list[str]:
        """[B, S] and [B, O]: each state's and each object's probability, or its logarithm."""
        return [self._primitive(self.fusion.pair_queries + i, name) for i, name in enumerate(("states", "objects"))]

    def _primitive(self, query: int, matrix: str) -> str:
        names, groups, width = self.scorer.matrices[matrix].shape
        logits = self("Gemm", self("Gather", "queries", query, axis=1), self("Reshape", matrix, [-1, width]), transB=1)
        if self.fusion.space == "probability":
            grouped = self("Reshape", self("Softmax", logits, axis=1), [-1, names, groups])
            return self("ReduceSum", grouped, [2], keepdims=0)
        if groups > 1:
            logits = self("Squeeze", self._log_sum_exp(self("Reshape", logits, [-1, names, groups]), axis=2), [2])
        # TensorRT computes LogSoftmax as log(softmax), which is -inf for a logit about 90 under the best.
        return self("Sub", logits, self._log_sum_exp(logits, axis=1))

    def _log_sum_exp(self, values: str, axis: int) -> str:
        """Spelt out, so that it does not rest on each engine's ReduceLogSumExp being safe from overflow."""
        peak = self("ReduceMax", values, [axis])
        total = self("ReduceSum", self("Exp", self("Sub", values, peak)), [axis])
        return self("Add", peak, self("Log", total))

    def _joined(self, op: str, states: str, objects: str) -> str:
        """[N, S] and [N, O] to each candidate's [N, C]."""
        pairs = self.scorer.pairs
        if self.for_cpu and np.array_equal(pairs, self.scorer.vocabulary.all_pairs()):  # a CPU gathers slowly
            grid = self(op, self("Unsqueeze", states, [2]), self("Unsqueeze", objects, [1]))
            return self("Reshape", grid, [-1, len(pairs)])
        return self(op, self("Gather", states, "state_index", axis=1), self("Gather", objects, "object_index", axis=1))

    def _sum(self, first: str, *others: str) -> str:
        for term in others:
            first = self("Add", first, term)
        return first
