"""The backend `onnx-cuda`: ONNX Runtime's CUDA provider, with IO binding and CUDA graphs."""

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


def is_installed() -> bool:
    """Tell whether onnxruntime-gpu is installed, without importing it."""
    try:
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return False
    return True


def load_runtime() -> Any:
    """Import ONNX Runtime, and check that it can use a GPU.

    Returns:
        The `onnxruntime` module.

    Raises:
        CzslError: It is not installed, has no CUDA provider, or has no GPU to run on.
    """
    ort = require("onnxruntime", "gpu")
    if _PROVIDER not in ort.get_available_providers():
        # Both packages own the same files, so both must go before either can be reinstalled.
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
    """Load an ONNX graph on the CUDA provider, with no fallback to the CPU.

    Args:
        ort: The module that `load_runtime` returns.
        graph: The graph's file.
        provider_options: The CUDA provider's options.

    Returns:
        An `onnxruntime.InferenceSession`.

    Raises:
        CzslError: The provider does not start, or cannot run the whole graph.
    """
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
class _BatchBuffers:
    """The GPU tensors of one batch size, at the fixed addresses that a CUDA graph needs, and each session's binding."""

    host_pixels: Array
    values: dict[str, Any]
    bindings: list[Any]
    run_options: Any

    def download(self, name: str, rows: int) -> Array:
        """Copy a tensor to the host, without the rows that are padding."""
        return self.values[name].numpy()[:rows].copy()


class OnnxCuda(Backend):
    """Runs a float bundle on a GPU. One worker thread makes every call, as ONNX Runtime's CUDA graphs require.

    Args:
        bundle: The opened bundle.
        max_batch: Larger batches are split.
    """

    name = "onnx-cuda"

    def __init__(self, bundle: Bundle, max_batch: int) -> None:
        self.top_k = bundle.manifest.top_k
        self._max_batch = max_batch
        self._ort = load_runtime()
        size = bundle.manifest.framing.size
        scorer = bundle.scorer
        # The shape and the type of one image's row, in each tensor that has a batch axis.
        self._row_specs = {
            "pixels": ((size, size, 3), np.uint8),
            "queries": ((scorer.fusion.queries, scorer.width), np.float32),
            "scores": ((self.top_k,), np.float32),
            "columns": ((self.top_k,), np.int32),
        }
        self._sessions: list[Any] = []
        self._constants: dict[str, Any] = {}
        self._buffers: dict[int, _BatchBuffers] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="czsl-onnx-cuda")
        try:
            self._thread.submit(self._open, bundle).result()
        except BaseException:
            self.close()
            raise

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        """Run one batch on the worker thread, in parts of at most `max_batch`."""
        futures = [self._submit(self._run, part, with_queries) for part in split(frames, self._max_batch)]
        return Outputs.joined(future.result() for future in futures)

    def set_offsets(self, offsets: Array) -> None:
        """Overwrite the offsets on the GPU. This is in place, because the CUDA graphs hold their address."""

        def overwrite() -> None:
            self._constants["offsets"].update_inplace(offsets.astype(np.float32))

        self._submit(overwrite).result()

    def conditions(self) -> dict[str, bool | None]:
        """Ask ONNX Runtime whether it uses CUDA graphs. How it waits is left to the driver."""
        options = [session.get_provider_options()[_PROVIDER] for session in self._sessions]
        has_graphs = all(option.get("enable_cuda_graph") == "1" for option in options)
        return {"transfers": True, "cuda_graph": has_graphs, "spin_wait": None}

    def close(self) -> None:
        """Wait for the worker thread, then free the GPU's memory."""
        self._thread.shutdown()
        self._buffers.clear()
        self._constants.clear()
        self._sessions.clear()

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
        count = len(frames)
        batch = graph_batch(count, self._max_batch)
        try:
            if batch not in self._buffers:
                self._buffers[batch] = self._bind(batch)
            buffers = self._buffers[batch]
            buffers.host_pixels[:count] = frames
            buffers.values["pixels"].update_inplace(buffers.host_pixels)
            for session, binding in zip(self._sessions, buffers.bindings, strict=True):
                session.run_with_iobinding(binding, buffers.run_options)
            scores = buffers.download("scores", count)
            columns = buffers.download("columns", count)
            queries = buffers.download("queries", count) if with_queries else None
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise CzslError(f"onnx-cuda failed on a batch of {batch}: {first_line(error)}.") from error
        return Outputs(scores, columns, queries)

    def _bind(self, batch: int) -> _BatchBuffers:
        values = dict(self._constants)
        for name, (row_shape, dtype) in self._row_specs.items():
            values[name] = self._ort.OrtValue.ortvalue_from_shape_and_type([batch, *row_shape], dtype, "cuda", 0)

        bindings = []
        for session in self._sessions:
            binding = session.io_binding()
            for tensor in session.get_inputs():
                binding.bind_ortvalue_input(tensor.name, values[tensor.name])
            for tensor in session.get_outputs():
                binding.bind_ortvalue_output(tensor.name, values[tensor.name])
            bindings.append(binding)

        run_options = self._ort.RunOptions()
        run_options.add_run_config_entry("gpu_graph_id", str(batch))
        image_shape, _ = self._row_specs["pixels"]
        host_pixels = np.zeros((batch, *image_shape), dtype=np.uint8)
        return _BatchBuffers(host_pixels, values, bindings, run_options)
