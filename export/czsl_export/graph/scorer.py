"""Builds the scorer's ONNX graph: from queries, matrices and offsets to the top k pairs.

The pairs' matrices are inputs, so they are copied to a GPU once and the graph stays small. A compressed scorer has a
second graph for the CPU, where ONNX Runtime prepacks only a constant for fast products. That constant is external data
that points into the matrices' file.

Shapes: B photos, C candidate pairs, S states, O objects, D channels. `czsl_runtime.scoring.pair_matrix` describes the
matrices, among them `rest`, the residual of each pair's embedding.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from czsl_core.io.tensors import locate_arrays
from czsl_export.graph.builder import GraphBuilder
from czsl_runtime.bundle import CPU_SCORER, MATRICES, SCORER
from czsl_runtime.scoring.pair_matrix import LEAST_QUERY_SCALE, QUERY_LIMIT
from czsl_runtime.scoring.scorer import Scorer

# The manifest's `scorer_version`. In version 1, the matrices of the states and the objects were inputs too.
SCORER_VERSION = 2

_WORD_MATRICES = ("states", "objects")
# TensorRT pads a product whose sides are not multiples of this, with a kernel of its own.
_ALIGNMENT = 8
# Stands for minus infinity, which would give NaN in a difference with itself.
_PADDING_LOGIT = -1e30
_UNIT_SCALE = np.array(1, dtype=np.float32)


def write_scorer_graphs(folder: Path, scorer: Scorer, top_k: int) -> None:
    """Write the scorer's graph, and for a compressed one also the CPU's, into a folder that has the matrices."""
    onnx.save(scorer_graph(scorer, top_k), folder / SCORER)
    if scorer.form != "dense":
        cpu_model = scorer_graph(scorer, top_k, cpu_matrices=folder / MATRICES)
        (folder / CPU_SCORER).write_bytes(cpu_model.SerializeToString())


def scorer_graph(scorer: Scorer, top_k: int, cpu_matrices: Path | None = None) -> onnx.ModelProto:
    """Build the graph from `queries` and some of the `graph_inputs` to `scores` and `columns`, each [B, top_k].

    With `cpu_matrices`, the file of the scorer's matrices, the graph is the CPU's.
    """
    for_cpu = cpu_matrices is not None
    op = GraphBuilder()
    scores, columns = _ScorerNodes(op, scorer, for_cpu).top_k(top_k)
    op.output(scores, "scores")
    op.output(op("Cast", columns, to=TensorProto.INT32), "columns")

    query_shape: list[str | int] = ["batch", scorer.fusion.queries, scorer.width]
    queries = helper.make_tensor_value_info("queries", TensorProto.FLOAT, query_shape)
    outputs = [
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", top_k]),
        helper.make_tensor_value_info("columns", TensorProto.INT32, ["batch", top_k]),
    ]
    model = op.model("scorer", queries, scorer.graph_inputs(for_cpu=for_cpu), outputs)
    if cpu_matrices is not None and scorer.form != "shortlist":
        _input_to_external_data(model.graph, "rest", cpu_matrices)
    return model


def _input_to_external_data(graph: onnx.GraphProto, name: str, file: Path) -> None:
    """Replace an input with an initializer that points at the array of that name in a safetensors file."""
    graph_input = next(value for value in graph.input if value.name == name)
    location = locate_arrays(file)[name]
    graph.input.remove(graph_input)
    tensor = graph.initializer.add(name=name, data_type=graph_input.type.tensor_type.elem_type, dims=location.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=file.name)
    tensor.external_data.add(key="offset", value=str(location.offset))
    tensor.external_data.add(key="length", value=str(location.size))


class _ScorerNodes:
    """Adds the scorer's nodes to a builder. The methods take and return the names of values."""

    def __init__(self, op: GraphBuilder, scorer: Scorer, for_cpu: bool) -> None:
        self._op = op
        self._scorer = scorer
        self._fusion = scorer.fusion
        self._for_cpu = for_cpu

    def top_k(self, k: int) -> tuple[str, str]:
        """Find the best scores and their columns, each [B, k]."""
        if self._scorer.form == "shortlist":
            return self._top_k_of_shortlist(k)
        return self._op.top_k(self._all_scores(), k)

    def _all_scores(self) -> str:
        """Score every candidate: [B, C]."""
        terms = ["offsets"]
        if self._fusion.primitives:
            op_type = "Add" if self._fusion.space == "log" else "Mul"
            states, objects = self._primitive_scores()
            terms.append(self._combine(op_type, states, objects))
        if self._fusion.pair_queries:
            terms.append(self._pair_term())  # last, so that TensorRT adds the rest in the product's own kernel
        return self._sum(*terms)

    def _top_k_of_shortlist(self, k: int) -> tuple[str, str]:
        """Shortlist the candidates by their low-rank scores, and rank only those exactly."""
        op = self._op
        assert self._scorer.shortlist is not None
        query = op("ReduceSum", self._pair_queries(), [1], keepdims=0)
        states, objects = self._part_logits(query)
        if self._fusion.primitives:
            state_scores, object_scores = self._primitive_scores()
            states = op("Add", states, state_scores)
            objects = op("Add", objects, object_scores)
        residual = self._times_residual(op("Gemm", query, "rest_basis", transB=1))
        approximate = self._sum(self._combine("Add", states, objects), residual, "offsets")
        _, shortlist = op.top_k(approximate, self._scorer.shortlist)

        embeddings = op("Gather", "pairs", shortlist)
        logits = op("MatMul", embeddings, op("Unsqueeze", query, [2]))
        terms = [op("Squeeze", logits, [2]), op("Gather", "offsets", shortlist)]
        if self._fusion.primitives:
            terms.append(op("GatherElements", state_scores, op("Gather", "state_index", shortlist), axis=1))
            terms.append(op("GatherElements", object_scores, op("Gather", "object_index", shortlist), axis=1))
        scores, positions = op.top_k(self._sum(*terms), k)
        return scores, op("GatherElements", shortlist, positions, axis=1)

    def _pair_term(self) -> str:
        """Score the pair queries against every candidate's embedding: [B, C]."""
        op = self._op
        if self._fusion.pair_queries == 1:
            stacked = op("Gather", "queries", 0, axis=1)
        else:  # stacked, so that the matrix is read once
            stacked = op("Reshape", self._pair_queries(), [-1, self._scorer.width])
        scores = self._pair_logits(stacked)
        if self._fusion.space == "probability":
            scores = op("Softmax", scores, axis=1)
        if self._fusion.pair_queries == 1:
            return scores
        by_query = op("Reshape", scores, [-1, self._fusion.pair_queries, len(self._scorer.pairs)])
        return op("ReduceSum", by_query, [1], keepdims=0)

    def _pair_logits(self, queries: str) -> str:
        """Multiply queries [N, D] by the pair matrix, in whichever form it is stored: [N, C]."""
        op = self._op
        if self._scorer.form == "dense":
            return op("Gemm", queries, "pairs", transB=1)
        residual = self._int8_residual(queries) if self._scorer.form == "int8" else self._fp16_residual(queries)
        states, objects = self._part_logits(queries)
        return op("Add", self._combine("Add", states, objects), residual)

    def _fp16_residual(self, queries: str) -> str:
        op = self._op
        if self._for_cpu:  # which has no fp16 product, and so converts the constant once, on loading
            return op("MatMul", queries, op("Cast", "rest", to=TensorProto.FLOAT))
        product = self._times_residual(op("Cast", queries, to=TensorProto.FLOAT16))
        return op("Cast", product, to=TensorProto.FLOAT)

    def _int8_residual(self, queries: str) -> str:
        """Quantize each query dynamically, and multiply it by the int8 residual."""
        op = self._op
        peak = op("ReduceMax", op("Abs", queries), [1])
        scale = op("Div", peak, np.array(QUERY_LIMIT, np.float32))
        scale = op("Max", scale, np.array(LEAST_QUERY_SCALE, np.float32))
        zero_point = np.array(QUERY_LIMIT + 1, dtype=np.uint8) if self._for_cpu else np.array(0, dtype=np.int8)
        quantized = op("QuantizeLinear", op("Div", queries, scale), _UNIT_SCALE, zero_point)

        if self._for_cpu:
            integer_product = op("MatMulInteger", quantized, "rest", zero_point)
            product = op("Cast", integer_product, to=TensorProto.FLOAT)
        else:
            float_queries = op("DequantizeLinear", quantized, _UNIT_SCALE, zero_point)
            float_residual = op("DequantizeLinear", "rest", _UNIT_SCALE, zero_point)
            product = op("Gemm", float_queries, float_residual, transB=1)
        return op("Mul", op("Mul", product, "rest_scales"), scale)

    def _times_residual(self, values: str) -> str:
        """Multiply by the residual, which the CPU's graph takes with a column for each pair, and others with a row."""
        if self._for_cpu:
            return self._op("MatMul", values, "rest")
        return self._op("Gemm", values, "rest", transB=1)

    def _pair_queries(self) -> str:
        return self._op("Slice", "queries", [0], [self._fusion.pair_queries], [1])

    def _part_logits(self, queries: str) -> tuple[str, str]:
        """Multiply queries [N, D] by the state and object parts of the pair matrix: [N, S] and [N, O]."""
        states = self._op("Gemm", queries, "state_part", transB=1)
        objects = self._op("Gemm", queries, "object_part", transB=1)
        return states, objects

    def _primitive_scores(self) -> tuple[str, str]:
        """Compute each state's and each object's probability, or its logarithm: [B, S] and [B, O]."""
        op = self._op
        logits = self._padded_word_logits()
        if self._fusion.space == "probability":
            exponentials = op("Exp", op("Sub", logits, op("ReduceMax", logits, [2, 3])))
            by_word = op("ReduceSum", exponentials, [3], keepdims=0)
            scores = op("Div", by_word, op("ReduceSum", by_word, [2]))
        else:
            by_word = op("Squeeze", self._log_sum_exp(logits, axis=3), [3])
            # TensorRT computes LogSoftmax as log(softmax), which is -inf for a logit about 90 under the best.
            scores = op("Sub", by_word, self._log_sum_exp(by_word, axis=2))

        state_count, object_count = (len(self._scorer.matrices[name]) for name in _WORD_MATRICES)
        row = op("Flatten", scores)
        objects_start = max(state_count, object_count)
        states = op("Slice", row, [0], [state_count], [1])
        objects = op("Slice", row, [objects_start], [objects_start + object_count], [1])
        return states, objects

    def _padded_word_logits(self) -> str:
        """Score each group of each word: [B, 2, words, groups], for the states and then the objects.

        One product of all queries with all words takes fewer kernels than a product for each kind of word.
        """
        op = self._op
        width = self._scorer.width
        states, objects = (self._scorer.matrices[name] for name in _WORD_MATRICES)
        words = np.concatenate([states.reshape(-1, width), objects.reshape(-1, width)])
        words = np.pad(words, ((0, -len(words) % _ALIGNMENT), (0, 0)))
        products = op("Gemm", op("Reshape", "queries", [-1, width]), words, transB=1)
        by_photo = op("Reshape", products, [-1, self._fusion.queries * len(words)])

        # Where each word's logits lie in a photo's row. -1 pads the kind that has fewer words or groups.
        most_words, most_groups, _ = np.maximum(states.shape, objects.shape)
        positions = np.full((2, most_words, most_groups), -1, dtype=np.int32)
        start = self._fusion.pair_queries * len(words)
        for kind, matrix in enumerate((states, objects)):
            count, groups, _ = matrix.shape
            positions[kind, :count, :groups] = start + np.arange(count * groups).reshape(count, groups)
            start += count * groups + len(words)
        table = op("Gather", by_photo, positions.clip(min=0), axis=1)
        return op("Add", table, np.where(positions < 0, _PADDING_LOGIT, 0).astype(np.float32))

    def _log_sum_exp(self, values: str, axis: int) -> str:
        """Spell out log-sum-exp, so as not to rely on each engine's ReduceLogSumExp being safe from overflow."""
        op = self._op
        peak = op("ReduceMax", values, [axis])
        exponentials = op("Exp", op("Sub", values, peak))
        total = op("ReduceSum", exponentials, [axis])
        return op("Add", peak, op("Log", total))

    def _combine(self, op_type: str, states: str, objects: str) -> str:
        """Add or multiply the values of each candidate's state [N, S] and object [N, O]: [N, C]."""
        op = self._op
        pairs = self._scorer.pairs
        # A CPU gathers slowly, so it broadcasts when every pair is a candidate.
        if self._for_cpu and np.array_equal(pairs, self._scorer.vocabulary.all_pairs()):
            table = op(op_type, op("Unsqueeze", states, [2]), op("Unsqueeze", objects, [1]))
            return op("Reshape", table, [-1, len(pairs)])
        state_of_pair = op("Gather", states, "state_index", axis=1)
        object_of_pair = op("Gather", objects, "object_index", axis=1)
        return op(op_type, state_of_pair, object_of_pair)

    def _sum(self, first: str, *others: str) -> str:
        total = first
        for term in others:
            total = self._op("Add", total, term)
        return total
