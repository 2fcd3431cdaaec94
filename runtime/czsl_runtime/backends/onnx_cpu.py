"""The backend `onnx-cpu`: ONNX Runtime on the CPU."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line, is_out_of_memory, require
from czsl_core.threads import default_threads
from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Frames, Outputs, closed_error, split
from czsl_runtime.bundle import CPU_SCORER, SCORER, Bundle
from czsl_runtime.scoring.scorer import Scorer

# Below this many weights, waking other threads costs more than the scorer's products.
_MIN_THREADED_WEIGHTS = 1 << 20
# A larger batch is no faster, and its activations could fill the memory.
_MAX_BATCH = 32

_live_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def cpu_session(model: Path | bytes, threads: int | None = None, fuse: bool = True) -> Any:
    """Load an ONNX graph on ONNX Runtime's CPU provider. By default, `default_threads` chooses the threads.

    Turn `fuse` off for a graph that was made for a GPU. Its Q/DQ pairs are then computed in float, which is slow but
    cannot saturate. Its attention is not fused either, since that fails on fp16 weights.
    """
    ort = require("onnxruntime", "cpu")
    options = session_options(threads)
    options.add_session_config_entry("session.disable_quant_qdq", "0" if fuse else "1")
    # The fused kernel is several times slower than the Add and the LayerNorm that it replaces.
    disabled = ["SkipLayerNormFusion"]
    if not fuse:
        disabled.append("AttentionFusion")
    try:
        source = model if isinstance(model, bytes) else str(model)
        session = ort.InferenceSession(
            source, options, providers=["CPUExecutionProvider"], disabled_optimizers=disabled
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise CzslError(f"ONNX Runtime {ort.__version__} cannot load the graph: {first_line(error)}.") from error
    _live_sessions.add(session)
    return session


def session_options(threads: int | None = None) -> Any:
    """Make the `SessionOptions` that set a CPU session's logging and its threads, as for `cpu_session`."""
    options = require("onnxruntime", "cpu").SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or _default_threads()
    # Idle threads would otherwise spin between calls, on the cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _default_threads() -> int:
    """0 leaves it to ONNX Runtime, which takes the physical cores but ignores affinity and quotas."""
    threads = default_threads()
    return 0 if threads == os.cpu_count() and "OMP_NUM_THREADS" not in os.environ else threads


def _keep_sessions_alive() -> None:
    """In a forked child, never free the parent's sessions. That would wait for threads that only the parent has."""
    for session in _live_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_alive)


class CpuScorer:
    """The scorer graph in `folder` on the CPU, with its constant inputs taken from `scorer`."""

    def __init__(self, folder: Path, scorer: Scorer, threads: int | None = None) -> None:
        inputs = scorer.graph_inputs(for_cpu=True)
        is_small = sum(value.size for value in inputs.values()) < _MIN_THREADED_WEIGHTS
        graph = folder / (SCORER if scorer.form == "dense" else CPU_SCORER)
        self._session = cpu_session(graph, threads=1 if is_small else threads)
        constants = self._session.get_inputs()[1:]  # the first input is the queries
        self._inputs = {tensor.name: inputs[tensor.name] for tensor in constants}

    def __call__(self, queries: Array) -> list[Array]:
        """Return the best scores [B, K] and their columns [B, K] for image embeddings [B, Q, D]."""
        return self._session.run(None, {"queries": queries, **self._inputs})

    def set_offsets(self, offsets: Array) -> None:
        """Replace what is added to each candidate's score [C]."""
        self._inputs["offsets"] = offsets.astype(np.float32)


class OnnxCpu(Backend):
    """Runs any bundle on the CPU, including one that was exported for a GPU."""

    name = "onnx-cpu"

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        manifest = bundle.manifest
        self.top_k = manifest.top_k
        is_for_cpu = manifest.int8.form == "cpu" if manifest.int8 else manifest.precision == "fp32"
        encoder = cpu_session(bundle.folder / bundle.encoder, threads, fuse=is_for_cpu)
        scorer = CpuScorer(bundle.folder, bundle.scorer, threads)
        self._sessions: tuple[Any, CpuScorer] | None = (encoder, scorer)

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        """Run one batch of any size, in parts."""
        return Outputs.joined(self._run(part, with_queries) for part in split(frames, _MAX_BATCH))

    def _run(self, frames: Frames, with_queries: bool) -> Outputs:
        encoder, scorer = self._open_sessions()
        pixels = np.asarray(frames)
        try:
            (queries,) = encoder.run(None, {"pixels": pixels})
            scores, columns = scorer(queries)
        except Exception as error:  # ONNX Runtime's errors share no base class
            if is_out_of_memory(error):
                raise CzslError(f"{len(pixels)} images at once do not fit in memory. Lower the batch size.") from error
            raise CzslError(f"ONNX Runtime cannot run the bundle: {first_line(error)}.") from error
        return Outputs(scores, columns, queries if with_queries else None)

    def set_offsets(self, offsets: Array) -> None:
        """Replace the scorer's offsets."""
        _, scorer = self._open_sessions()
        scorer.set_offsets(offsets)

    def close(self) -> None:
        """Drop both sessions."""
        self._sessions = None

    def _open_sessions(self) -> tuple[Any, CpuScorer]:
        sessions = self._sessions  # read once, since another thread may close the backend
        if sessions is None:
            raise closed_error()
        return sessions
