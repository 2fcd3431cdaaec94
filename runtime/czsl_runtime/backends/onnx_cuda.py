"""ONNX Runtime's CUDA provider, with IO binding and CUDA graphs."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line, install_hint, require
from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Frames, Outputs, closed_error, graph_batch, split
from czsl_runtime.backends.cuda import DRIVER_ADVICE, VISIBILITY_ADVICE
from czsl_runtime.bundle import ENCODER, SCORER, Bundle

_PROVIDER = "CUDAExecutionProvider"


def is_installed(distribution: str = "onnxruntime-gpu") -> bool:
    try:
        metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return False
    return True


def load_runtime() -> Any:
    """The onnxruntime module, if it has a CUDA provider and a GPU to use it on."""
    ort = require("onnxruntime", "gpu")
    if _PROVIDER not in ort.get_available_providers():
        # Both packages own the same files, so both must go before either is whole again.
        fix = f"Run: pip uninstall -y onnxruntime onnxruntime-gpu. {install_hint('gpu')}"
        if is_installed():
            raise CzslError(f"onnxruntime was installed over onnxruntime-gpu, and removed its CUDA provider. {fix}")
        raise CzslError(f"This onnxruntime is the CPU package, with no CUDA provider. {fix}")
    _probe_driver()  # the provider is listed even where there is no GPU
    if hasattr(ort, "preload_dlls"):
        with contextlib.redirect_stdout(sys.stderr):
            ort.preload_dlls()  # finds CUDA and cuDNN where pip put them
    return ort


def _probe_driver() -> None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise CzslError(f"No NVIDIA driver was found. {DRIVER_ADVICE}") from None
    if status := driver.cuInit(0):
        raise CzslError(f"No NVIDIA GPU can be used (CUDA error {status}). {VISIBILITY_ADVICE}")


def cuda_session(ort: Any, graph: Path, provider_options: dict[str, str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    try:
        session = ort.InferenceSession(
            str(graph), options, providers=[(_PROVIDER, provider_options)], enable_fallback=0
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise CzslError(
            f"onnxruntime-gpu {ort.__version__} cannot run all of {graph.name} on the GPU: {first_line(error)}. "
            "Upgrade it, or use --backend tensorrt."
        ) from error
    # When the provider does not load, ONNX Runtime only logs that and goes on with the CPU.
    if session.get_providers()[0] != _PROVIDER:
        raise CzslError(
            f"onnxruntime-gpu {ort.__version__} could not start its CUDA provider, and would run on the CPU. "
            "It usually lacks CUDA or cuDNN. Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    session.disable_fallback()
    return session


@dataclass(frozen=True, eq=False)
class _Replay:
    """The fixed GPU tensors of one batch size, as a CUDA graph needs, and both sessions' bindings to them."""

    host_pixels: Array
    values: dict[str, Any]
    bindings: list[Any]
    options: Any


class OnnxCuda(Backend):
    """One thread makes every call, since ONNX Runtime's CUDA graphs do not support several."""

    name = "onnx-cuda"

    def __init__(self, bundle: Bundle, max_batch: int) -> None:
        self.top_k, self._max_batch, self._ort = bundle.manifest.top_k, max_batch, load_runtime()
        size, scorer = bundle.manifest.framing.size, bundle.scorer
        self._rows = {
            "pixels": ((size, size, 3), np.uint8),
            "queries": ((scorer.fusion.queries, scorer.width), np.float32),
            "scores": ((self.top_k,), np.float32),
            "columns": ((self.top_k,), np.int32),
        }
        self._sessions: list[Any] = []
        self._constants: dict[str, Any] = {}
        self._replays: dict[int, _Replay] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="czsl-onnx-cuda")
        try:
            self._thread.submit(self._open, bundle).result()
        except BaseException:
            self.close()
            raise

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        parts = [self._submit(self._run, part, with_queries) for part in split(frames, self._max_batch)]
        return Outputs.joined(part.result() for part in parts)

    def set_offsets(self, offsets: Array) -> None:
        # In place, because the CUDA graphs hold its address.
        self._submit(lambda: self._constants["offsets"].update_inplace(offsets.astype(np.float32))).result()

    def close(self) -> None:
        self._thread.shutdown()
        for held in (self._replays, self._constants, self._sessions):
            held.clear()

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._thread.submit(function, *arguments)
        except RuntimeError:
            raise closed_error() from None

    def _open(self, bundle: Bundle) -> None:
        options = {"enable_cuda_graph": "1", "use_tf32": "0"}
        self._sessions = [cuda_session(self._ort, bundle.folder / graph, options) for graph in (ENCODER, SCORER)]
        for name, array in bundle.scorer.graph_inputs().items():
            self._constants[name] = self._ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)

    def _run(self, frames: Frames, with_queries: bool) -> Outputs:
        count, batch = len(frames), graph_batch(len(frames), self._max_batch)
        try:
            replay = self._replays.get(batch) or self._replays.setdefault(batch, self._bind(batch))
            replay.host_pixels[:count] = frames
            replay.values["pixels"].update_inplace(replay.host_pixels)
            for session, binding in zip(self._sessions, replay.bindings, strict=True):
                session.run_with_iobinding(binding, replay.options)
            scores, columns = (replay.values[name].numpy()[:count].copy() for name in ("scores", "columns"))
            queries = replay.values["queries"].numpy()[:count].copy() if with_queries else None
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise CzslError(f"onnx-cuda failed on a batch of {batch}: {first_line(error)}.") from error
        return Outputs(scores, columns, queries)

    def _bind(self, batch: int) -> _Replay:
        allocate = self._ort.OrtValue.ortvalue_from_shape_and_type
        values = {name: allocate([batch, *row], dtype, "cuda", 0) for name, (row, dtype) in self._rows.items()}
        values |= self._constants
        bindings = [session.io_binding() for session in self._sessions]
        for session, binding in zip(self._sessions, bindings, strict=True):
            for tensor in session.get_inputs():
                binding.bind_ortvalue_input(tensor.name, values[tensor.name])
            for tensor in session.get_outputs():
                binding.bind_ortvalue_output(tensor.name, values[tensor.name])
        options = self._ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(batch))
        return _Replay(np.zeros((batch, *self._rows["pixels"][0]), dtype=np.uint8), values, bindings, options)
