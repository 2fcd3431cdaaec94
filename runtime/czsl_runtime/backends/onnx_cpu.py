"""ONNX Runtime on the CPU."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line, require
from czsl_runtime.backends.base import Backend, Frames, Outputs, closed_error
from czsl_runtime.bundle import ENCODER, SCORER, Bundle

# Below this many weights, waking other threads costs more than the scorer's products.
_THREADED_SCORER = 1 << 20


def cpu_session(model: Path | bytes, threads: int | None = None) -> Any:
    ort = require("onnxruntime", "cpu")
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or _threads()
    # Idle threads would otherwise spin between calls, on the cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        source = model if isinstance(model, bytes) else str(model)
        return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise CzslError(f"ONNX Runtime {ort.__version__} cannot load the graph: {first_line(error)}.") from error


def _threads() -> int:
    """0 leaves it to ONNX Runtime, which counts physical cores but ignores a process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed != os.cpu_count() else 0


class OnnxCpu(Backend):
    name = "onnx-cpu"

    def __init__(self, bundle: Bundle) -> None:
        self.top_k = bundle.manifest.top_k
        self._inputs = bundle.scorer.graph_inputs()
        is_small = sum(value.size for value in self._inputs.values()) < _THREADED_SCORER
        self._sessions = [
            cpu_session(bundle.folder / ENCODER),
            cpu_session(bundle.folder / SCORER, threads=1 if is_small else None),
        ]

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        try:
            encoder, scorer = self._sessions
        except ValueError:
            raise closed_error() from None
        (queries,) = encoder.run(None, {"pixels": np.asarray(frames)})
        scores, columns = scorer.run(None, {"queries": queries, **self._inputs})
        return Outputs(scores, columns, queries if with_queries else None)

    def close(self) -> None:
        self._sessions = []
