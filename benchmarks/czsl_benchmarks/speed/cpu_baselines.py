"""The other ways of running a trained model on a CPU. Each goes from pixels to the top k, and gives its queries."""

import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from czsl_core.errors import require
from czsl_core.types import Array
from czsl_export.graph.trace import trace
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.model import Model

Call = Callable[[], Array]


class Whole(nn.Module):
    """The model as one would write it by hand: pixels to queries and the top k, with its text encoded once."""

    offsets: Tensor
    pairs: Tensor

    def __init__(self, model: Model, scorer: Scorer) -> None:
        super().__init__()
        self.model, self.fusion, self.names = model, scorer.fusion, list(scorer.matrices)
        self.register_buffer("offsets", torch.from_numpy(scorer.offsets()).float())
        self.register_buffer("pairs", torch.from_numpy(scorer.pairs).long())
        for name, matrix in scorer.matrices.items():
            self.register_buffer(f"text_{name}", torch.from_numpy(matrix))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.score(self.model(pixels), {name: self.get_buffer(f"text_{name}") for name in self.names})

    def encode_text(self) -> dict[str, Tensor]:
        method, text = self.model.method, {}
        if self.fusion.pair_queries:
            text["pairs"] = method.pair_vectors(self.pairs)
        if self.fusion.primitives:
            text["states"], text["objects"] = method.primitive_vectors()
        return text

    def score(self, queries: Tensor, text: dict[str, Tensor]) -> tuple[Tensor, ...]:
        in_log_space, total = self.fusion.space == "log", self.offsets
        for index in range(self.fusion.pair_queries):
            logits = queries[:, index] @ text["pairs"].T
            total = total + (logits if in_log_space else logits.softmax(dim=1))
        if self.fusion.primitives:
            states = _log_probabilities(queries[:, -2], text["states"])[:, self.pairs[:, 0]]
            joint = states + _log_probabilities(queries[:, -1], text["objects"])[:, self.pairs[:, 1]]
            total = total + (joint if in_log_space else joint.exp())
        return queries, *total.topk(min(GRAPH_TOP_K, len(self.pairs)), dim=1)


class CpuBaselines:
    """Each method gets one peer ready for `pixels` [1, H, W, 3]. Files go to `folder`."""

    def __init__(self, model: Model, scorer: Scorer, pixels: Array, folder: Path) -> None:
        self._whole, self._pixels, self._folder = Whole(model, scorer).eval(), pixels, folder
        self._tensor = torch.tensor(pixels)

    def eager_text(self) -> Call:
        whole = self._whole
        return self._torch(lambda pixels: whole.score(whole.model(pixels), whole.encode_text()))

    def eager(self) -> Call:
        return self._torch(self._whole)

    def compiled(self) -> Call:
        # Freezing lets the compiler fold and pack the weights, as the other runtimes do.
        return self._torch(torch.compile(self._whole, options={"freezing": True}))

    def onnx(self) -> Call:
        return self._onnx_runtime(self._graph)

    def onnx_dynamic_int8(self) -> Call:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        model, path = onnx.load(self._graph), self._folder / "dynamic.onnx"
        del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their old shapes
        # Linear layers only, as ONNX Runtime advises: its dynamic convolutions are slower than fp32's.
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], reduce_range=True)
        return self._onnx_runtime(path)

    def openvino(self) -> Call:
        # Importing OpenVINO reports the use to its maker, unless this module cannot be found.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        core = require("openvino", "compare").Core()
        model = core.read_model(self._graph)
        model.reshape(list(self._pixels.shape))  # it is faster with fixed shapes, and fails on the heads without
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda: request.infer([self._pixels])[0]

    @cached_property
    def _graph(self) -> Path:
        path = self._folder / "plain.onnx"
        graph = trace(self._whole, self._tensor.repeat(2, 1, 1, 1), "pixels", ["queries", "scores", "columns"])
        ir.save(graph, path, external_data="plain.data")
        return path

    def _torch(self, function: Callable[[Tensor], Any]) -> Call:
        @torch.no_grad()
        def call() -> Array:
            return function(self._tensor)[0].numpy()

        return call

    def _onnx_runtime(self, graph: Path) -> Call:
        session = cpu_session(graph)
        return lambda: session.run(None, {"pixels": self._pixels})[0]


def _log_probabilities(query: Tensor, matrix: Tensor) -> Tensor:
    return (query @ matrix.flatten(0, 1).T).unflatten(1, matrix.shape[:2]).logsumexp(dim=2).log_softmax(dim=1)
