"""The baselines that a bundle's latency is compared with, all at batch 1.

`compare` times the whole model in other CPU runtimes (`CpuBaselines`). `bench --run` times the bare image encoder and
eager PyTorch on the CPU (`time_against_run`), and `gpu-check` does so on the GPU (`time_gpu_*`). A GPU baseline
includes its transfers to and from the device, as the GPU backends do.

This module imports torch, so the others import it only inside the functions that need it.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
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
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.onnx_cpu import cpu_session, session_options
from czsl_runtime.backends.onnx_cuda_loader import cuda_session, load_runtime
from czsl_runtime.backends.options import EngineOptions
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.cuda_graph import Chain
from czsl_runtime.backends.trt.engine import Engine
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.backends.trt.pipeline import Pipeline
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import Predictor
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.session import Session
from czsl_runtime.timing import Latency, measure, measure_interleaved, measure_stages
from czsl_train.backbones.base import ImageEncoder
from czsl_train.inference.deployment import Deployment
from czsl_train.inference.torch_backend import TorchBackend, load_run
from czsl_train.model import Model
from czsl_train.run import Run

# Runs a model once, from pixels [1, H, W, 3] to the top k, and returns its queries [1, Q, D].
Inference = Callable[[Array], Array]


class BareImageEncoder(nn.Module):
    """The pretrained network alone: no input normalisation, no intermediate features and no heads."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        """Return the pretrained network's own output for normalised images [B, 3, H, W]."""
        return self.encoder.bare(images)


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
        _export_onnx(self._model, torch.tensor(self._pixels), "pixels", ["queries", "scores", "columns"], path)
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


def time_against_run(
    bundle: Bundle, session: Session, run: Run, image_bytes: bytes, seconds: float
) -> dict[str, Latency]:
    """Time a bundle's onnx-cpu `session`, interleaved with its run's bare image encoder and the run in eager PyTorch.

    "bare_tower" and the bundle's "pixels_to_top_k" start from preprocessed pixels. The bundle's "image_to_top5" and
    the run's "eager_image_to_top5" start from the file's bytes.
    """
    eager_session = load_run(run, Deployment(bundle.manifest.world), device="cpu")
    pixels = session.preprocessing.load(image_bytes)[None]
    with _exported_image_encoder(_image_encoder_of(eager_session), pixels) as (graph, images):
        encoder_session = cpu_session(graph)
        encoder_inputs = {"images": images}
        bundle_predictor = Predictor.from_session(session)
        eager_predictor = Predictor.from_session(eager_session)
        functions = {
            "bare_tower": lambda: encoder_session.run(None, encoder_inputs),
            "pixels_to_top_k": lambda: session.backend.infer(pixels),
            "image_to_top5": lambda: bundle_predictor.predict([image_bytes]),
            "eager_image_to_top5": lambda: eager_predictor.predict([image_bytes]),
        }
        return measure_interleaved(functions, seconds)


def time_gpu_eager(run: Path, seconds: float, device: str = "cuda") -> Latency:
    """Time a run in eager PyTorch from pixels to the top k, with an fp16 image encoder and its text already encoded."""
    stored = Run.open(run)
    session = load_run(stored, Deployment(), device=device)
    _image_encoder_of(session).half()
    pixels = stored.validation().pixels[:1]
    return measure(lambda: session.backend.infer(pixels), seconds)


def time_gpu_plain_onnx(run: Path, seconds: float) -> Latency:
    """Time a run's bare fp32 image encoder, as torch exports it, in ONNX Runtime's CUDA provider with its defaults."""
    onnxruntime = load_runtime()
    encoder, pixels = _load_encoder_and_example(run, torch.float32)
    with _exported_image_encoder(encoder, pixels) as (graph, images):
        session = cuda_session(onnxruntime, graph, {})
        return measure(lambda: session.run(None, {"images": images}), seconds)


def time_gpu_plain_engine(run: Path, backend: str, seconds: float) -> Latency:
    """Time a run's bare image encoder, all in fp16, as a "tensorrt" or "tensorrt-rtx" engine in a CUDA graph.

    The result is the GPU compute time alone, which is what a bundle's is compared with.
    """
    trt = TensorRT.load(backend)
    encoder, pixels = _load_encoder_and_example(run, torch.float16)
    with _exported_image_encoder(encoder, pixels) as (graph, images):
        folder = graph.parent
        plan = build_plan(trt, graph, EngineOptions(max_batch=1), folder / "timings")
        with closing(Engine(trt, plan, folder / "kernels")) as engine, closing(Cuda(backend)) as cuda:
            pipeline = Pipeline(cuda, Chain(cuda, [engine], {}, 1))
            stages = measure_stages(lambda: pipeline.time_stages(images, ["features"]), seconds)
            pipeline.drain()
    assert stages is not None
    return stages["compute"]


def _image_encoder_of(run_session: Session) -> ImageEncoder:
    assert isinstance(run_session.backend, TorchBackend)
    return run_session.backend.model.tower


def _load_encoder_and_example(run: Path, dtype: torch.dtype) -> tuple[ImageEncoder, Array]:
    """Load a run's image encoder in `dtype`, and one of its validation photos [1, H, W, 3]."""
    stored = Run.open(run)
    encoder = Model.load(stored).tower.to(dtype)
    return encoder, stored.validation().pixels[:1]


@contextmanager
def _exported_image_encoder(encoder: ImageEncoder, pixels: Array) -> Iterator[tuple[Path, Array]]:
    """Yield a temporary ONNX graph from "images" to "features", and its input for `pixels` [1, H, W, 3]."""
    images = encoder.normalise(torch.tensor(pixels)).contiguous()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "image_encoder.onnx"
        _export_onnx(BareImageEncoder(encoder).eval(), images, "images", ["features"], path)
        yield path, images.numpy()


def _export_onnx(module: nn.Module, example: Tensor, input_name: str, output_names: list[str], path: Path) -> None:
    """Export `module` with none of this project's graph passes. `example` is a batch of one image."""
    batch_of_two = example.repeat(2, 1, 1, 1)  # torch would take a batch size of 1 to be static
    graph = trace(module, batch_of_two, input_name, output_names)
    ir.save(graph, path, external_data=f"{path.stem}.data")


def _log_probabilities(query: Tensor, embeddings: Tensor) -> Tensor:
    """Score a query [B, D] against N classes with M embeddings each [N, M, D], giving log-probabilities [B, N]."""
    logits = query @ embeddings.flatten(0, 1).T
    per_class = logits.unflatten(1, embeddings.shape[:2]).logsumexp(dim=2)
    return per_class.log_softmax(dim=1)
