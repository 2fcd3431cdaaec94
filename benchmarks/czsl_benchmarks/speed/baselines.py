"""The baselines that `compare` times at batch 1: the whole model in other CPU runtimes.

This module imports torch, so the others import it only inside the functions that need it.
"""

import os
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from czsl_core.errors import require
from czsl_core.threads import default_threads
from czsl_core.types import Array
from czsl_export.graph.trace import trace
from czsl_runtime.backends.onnx_cpu import session_options
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.model import Model

# Runs a model once, from pixels [1, H, W, 3] to the top k, and returns its queries [1, Q, D].
Inference = Callable[[Array], Array]


class Whole(nn.Module):
    """The end-to-end model as one would write it by hand: pixels to the top k, with its text encoded once."""

    offsets: Tensor
    pairs: Tensor

    def __init__(self, model: Model, scorer: Scorer) -> None:
        super().__init__()
        self.model = model
        self.fusion = scorer.fusion
        self.matrix_names = list(scorer.matrices)
        self.register_buffer("offsets", torch.from_numpy(scorer.offsets()).float())
        self.register_buffer("pairs", torch.from_numpy(scorer.pairs).long())
        for name, matrix in scorer.matrices.items():
            self.register_buffer(f"text_{name}", torch.from_numpy(matrix))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Rank the pairs for uint8 `pixels` [B, H, W, 3] with the stored text embeddings, returning as `score` does."""
        text = {name: self.get_buffer(f"text_{name}") for name in self.matrix_names}
        return self.score(self.model(pixels), text)

    def encode_text(self) -> dict[str, Tensor]:
        """Run the text encoder, as a model that caches nothing does for every batch.

        The result has whichever of the "pairs", "states" and "objects" embeddings the method scores with.
        """
        method = self.model.method
        text = {}
        if self.fusion.pair_queries:
            text["pairs"] = method.pair_vectors(self.pairs)
        if self.fusion.primitives:
            text["states"], text["objects"] = method.primitive_vectors()
        return text

    def score(self, queries: Tensor, text: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Fuse the pair, state and object scores as the runtime's `Scorer` does, and take the top k.

        `queries` [B, Q, D] holds the pair queries, and then the state's and the object's. The result is the same
        queries, and the top-k scores and their columns, each [B, K].
        """
        in_log_space = self.fusion.space == "log"
        scores = self.offsets
        for index in range(self.fusion.pair_queries):
            logits = queries[:, index] @ text["pairs"].T
            scores = scores + (logits if in_log_space else logits.softmax(dim=1))
        if self.fusion.primitives:
            states = _log_probabilities(queries[:, -2], text["states"])
            objects = _log_probabilities(queries[:, -1], text["objects"])
            joint = states[:, self.pairs[:, 0]] + objects[:, self.pairs[:, 1]]
            scores = scores + (joint if in_log_space else joint.exp())
        top_scores, top_columns = scores.topk(min(GRAPH_TOP_K, len(self.pairs)), dim=1)
        return queries, top_scores, top_columns


class CpuBaselines:
    """Prepares a trained model in each of the other CPU runtimes.

    It is exported with `pixels` [1, H, W, 3] into `folder`, which must outlive the baselines.
    """

    def __init__(self, model: Model, scorer: Scorer, pixels: Array, folder: Path) -> None:
        self._model = Whole(model, scorer).eval()
        self._pixels = pixels
        self._folder = folder

    def prepare(self, name: str) -> Inference:
        """Export, compile or quantize the model for one of `compare.BASELINES`, other than "transformers".

        A tool that is missing or cannot handle the model may raise any exception.
        """
        preparers = {
            "eager-text": self._eager_with_text_encoder,
            "eager": self._eager,
            "compiled": self._compiled,
            "onnx": self._onnx,
            "onnx-dynamic-int8": self._onnx_dynamic_int8,
            "openvino": self._openvino,
        }
        return preparers[name]()

    def _eager_with_text_encoder(self) -> Inference:
        def forward(pixels: Tensor) -> tuple[Tensor, ...]:
            queries = self._model.model(pixels)
            return self._model.score(queries, self._model.encode_text())

        return self._in_torch(forward)

    def _eager(self) -> Inference:
        return self._in_torch(self._model)

    def _compiled(self) -> Inference:
        # Freezing lets the compiler fold and pack the weights, as the other runtimes do.
        return self._in_torch(torch.compile(self._model, options={"freezing": True}))

    def _onnx(self) -> Inference:
        return self._in_onnx_runtime(self._plain_export)

    def _onnx_dynamic_int8(self) -> Inference:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        model = onnx.load(self._plain_export)
        del model.graph.value_info[:]  # the quantizer transposes weights, and then fails on their old shapes
        path = self._folder / "dynamic.onnx"
        # Linear layers only, as ONNX Runtime advises: its dynamic convolutions are slower than fp32's.
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], reduce_range=True)
        return self._in_onnx_runtime(path)

    def _openvino(self) -> Inference:
        # Importing OpenVINO sends telemetry, unless this module cannot be found.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        core = require("openvino", "compare").Core()
        model = core.read_model(self._plain_export)
        model.reshape(list(self._pixels.shape))  # it is faster with static shapes, and fails on the heads without
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        if default_threads() != os.cpu_count():  # otherwise it takes the physical cores, as ONNX Runtime does
            settings["INFERENCE_NUM_THREADS"] = str(default_threads())
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda pixels: request.infer([pixels])[0]

    @cached_property
    def _plain_export(self) -> Path:
        path = self._folder / "plain.onnx"
        export_plainly(self._model, torch.tensor(self._pixels), "pixels", ["queries", "scores", "columns"], path)
        return path

    def _in_torch(self, forward: Callable[[Tensor], Any]) -> Inference:
        @torch.no_grad()
        def infer(pixels: Array) -> Array:
            return forward(torch.tensor(pixels))[0].numpy()

        return infer

    def _in_onnx_runtime(self, graph: Path) -> Inference:
        # With a bundle's threads, but with ONNX Runtime's own choice of optimizations.
        session = require("onnxruntime", "cpu").InferenceSession(graph, session_options(), ["CPUExecutionProvider"])
        return lambda pixels: session.run(None, {"pixels": pixels})[0]


def export_plainly(module: nn.Module, example: Tensor, input_name: str, output_names: list[str], path: Path) -> None:
    """Export `module` with none of this project's graph passes. `example` is a batch of one image."""
    batch_of_two = example.repeat(2, 1, 1, 1)  # torch would take a batch size of 1 to be static
    graph = trace(module, batch_of_two, input_name, output_names)
    ir.save(graph, path, external_data=f"{path.stem}.data")


def _log_probabilities(query: Tensor, embeddings: Tensor) -> Tensor:
    """Score a query [B, D] against N classes with M embeddings each [N, M, D], giving log-probabilities [B, N]."""
    logits = query @ embeddings.flatten(0, 1).T
    per_class = logits.unflatten(1, embeddings.shape[:2]).logsumexp(dim=2)
    return per_class.log_softmax(dim=1)
