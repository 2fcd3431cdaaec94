"""ONNX Runtime on the CPU."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line, require
from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Frames, Outputs, closed_error
from czsl_runtime.bundle import CPU_SCORER, ENCODER, SCORER, Bundle
from czsl_runtime.scoring.scorer import Scorer

# Below this many weights, waking other threads costs more than the scorer's products.
_THREADED_SCORER = 1 << 20


def cpu_session(model: Path | bytes, threads: int | None = None, fuse: bool = True) -> Any:
    """A graph that was made for a GPU runs without `fuse`.

    Its Q/DQ pairs are then computed in float, which is slow but cannot saturate.
    Nor is its attention fused, which fails on fp16 weights.
    """
    ort = require("onnxruntime", "cpu")
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or _threads()
    # Idle threads would otherwise spin between calls, on the cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(not fuse)))
    disabled = [] if fuse else ["AttentionFusion"]
    try:
        source = model if isinstance(model, bytes) else str(model)
        return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], disabled_optimizers=disabled)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise CzslError(f"ONNX Runtime {ort.__version__} cannot load the graph: {first_line(error)}.") from error


def _threads() -> int:
    """0 leaves it to ONNX Runtime, which counts physical cores but ignores a process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed != os.cpu_count() else 0


class CpuScorer:
    """Queries [B, Q, D] to the best scores and their columns."""

    def __init__(self, folder: Path, scorer: Scorer) -> None:
        inputs = scorer.graph_inputs(for_cpu=True)
        is_small = sum(value.size for value in inputs.values()) < _THREADED_SCORER
        graph = folder / (SCORER if scorer.form == "dense" else CPU_SCORER)
        self._session = cpu_session(graph, threads=1 if is_small else None)
        self._inputs = {value.name: inputs[value.name] for value in self._session.get_inputs()[1:]}

    def __call__(self, queries: Array) -> list[Array]:
        return self._session.run(None, {"queries": queries, **self._inputs})

    def set_offsets(self, offsets: Array) -> None:
        self._inputs["offsets"] = offsets.astype(np.float32)


class OnnxCpu(Backend):
    name = "onnx-cpu"

    def __init__(self, bundle: Bundle) -> None:
        self.top_k, int8 = bundle.manifest.top_k, bundle.manifest.int8
        is_for_cpu = int8.form == "cpu" if int8 else bundle.manifest.precision == "fp32"
        encoder = cpu_session(bundle.folder / ENCODER, fuse=is_for_cpu)
        self._sessions: list[Any] = [encoder, CpuScorer(bundle.folder, bundle.scorer)]

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        encoder, scorer = self._open_sessions()
        (queries,) = encoder.run(None, {"pixels": np.asarray(frames)})
        scores, columns = scorer(queries)
        return Outputs(scores, columns, queries if with_queries else None)

    def set_offsets(self, offsets: Array) -> None:
        self._open_sessions()[1].set_offsets(offsets)

    def close(self) -> None:
        self._sessions = []

    def _open_sessions(self) -> list[Any]:
        if not (sessions := self._sessions):
            raise closed_error()
        return sessions
