"""The backend `onnx-cuda`: ONNX Runtime's CUDA provider, with IO binding and, where they are safe, CUDA graphs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line
from czsl_core.log import log
from czsl_core.options import EngineOptions
from czsl_core.types import Array
from czsl_runtime.backends.base import (
    Backend,
    Frames,
    Outputs,
    closed_error,
    gather_batch,
    graph_batch,
    graph_batches,
    split,
)
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.device_preprocessing import DevicePreprocessor
from czsl_runtime.backends.onnx_cuda_loader import PROVIDER, CaptureRefused, cuda_session, load_runtime
from czsl_runtime.bundle import SCORER, Bundle

# Before this, capturing a second batch size overwrites pointers that the first graph reads (onnxruntime PR 32121).
_FIRST_SAFE_GRAPHS = (1, 30)
# Before this, some operators of opset 19 have no CUDA kernel. Bundles had that opset until they got a scorer version.
_FIRST_WITH_OPSET_19 = (1, 27)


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
    """Runs a float bundle on a GPU. One worker thread runs every batch, as ONNX Runtime's CUDA graphs require."""

    name = "onnx-cuda"
    preprocessor: DevicePreprocessor

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.top_k = bundle.manifest.top_k
        self._max_batch = options.max_batch
        self._device = options.device
        self._ort = load_runtime()
        scorer = bundle.scorer
        # The shape and the type of one image's row, in each tensor that has a batch axis.
        self._row_specs = {
            "pixels": ((*bundle.manifest.framing.shape, 3), np.uint8),
            "queries": ((scorer.fusion.queries, scorer.width), np.float32),
            "scores": ((self.top_k,), np.float32),
            "columns": ((self.top_k,), np.int32),
        }
        self._sessions: list[Any] = []
        self._constants: dict[str, Any] = {}
        self._buffers: dict[int, _BatchBuffers] = {}
        cuda = Cuda("gpu", options.device)
        with cuda.current(), contextlib.ExitStack() as stack:
            stack.callback(cuda.close)
            self.preprocessor = DevicePreprocessor(cuda, bundle.manifest.framing)
            stack.callback(self.preprocessor.close)
            self._finalise = weakref.finalize(self, cuda.unwind, stack.pop_all())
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
        options = [session.get_provider_options()[PROVIDER] for session in self._sessions]
        has_graphs = all(option.get("enable_cuda_graph") == "1" for option in options)
        return {"transfers": True, "cuda_graph": has_graphs, "spin_wait": None}

    def close(self) -> None:
        """Wait for the worker thread, then free the GPU's memory."""
        self._thread.shutdown()
        self._finalise()
        self._buffers.clear()
        self._constants.clear()
        self._sessions.clear()

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._thread.submit(function, *arguments)
        except RuntimeError:
            raise closed_error() from None

    def _open(self, bundle: Bundle) -> None:
        version = tuple(int(part) for part in self._ort.__version__.split(".")[:2])
        with_graphs = version >= _FIRST_SAFE_GRAPHS
        if not with_graphs:
            log.info("onnx-cuda runs without CUDA graphs, which need onnxruntime-gpu 1.30")
        if version < _FIRST_WITH_OPSET_19 and bundle.manifest.scorer_version == 1:
            log.warning("This onnxruntime-gpu may run part of this bundle on the CPU. Export the bundle again.")
        try:
            self._sessions = [self._load(bundle, graph, with_graphs) for graph in (bundle.encoder, SCORER)]
        except CaptureRefused as error:
            log.warning("%s It therefore runs without CUDA graphs. Exporting the bundle again may help.", error)
            with_graphs = False
            self._sessions = [self._load(bundle, graph, with_graphs) for graph in (bundle.encoder, SCORER)]
        self._constants = self._upload(bundle.scorer.graph_inputs())

        if with_graphs:
            # ONNX Runtime captures in the global mode, which a CUDA call on any other thread would break later.
            blank = np.zeros(*self._row_specs["pixels"])
            for batch in graph_batches(self._max_batch):
                self._run([blank] * batch, with_queries=False)

    def _load(self, bundle: Bundle, graph: str, with_graphs: bool) -> Any:
        options = {"device_id": str(self._device), "enable_cuda_graph": str(int(with_graphs)), "use_tf32": "0"}
        return cuda_session(self._ort, bundle.folder / graph, options)

    def _run(self, frames: Frames, with_queries: bool) -> Outputs:
        count = len(frames)
        batch = graph_batch(count, self._max_batch)
        with _as_czsl_error(f"a batch of {batch}"):
            if batch not in self._buffers:
                self._buffers[batch] = self._new_buffers(batch)
            buffers = self._buffers[batch]
            on_device = gather_batch(frames, buffers.host_pixels)
            if len(on_device) < count:
                buffers.values["pixels"].update_inplace(buffers.host_pixels)
            if on_device:
                self.preprocessor.copy_into(buffers.values["pixels"].data_ptr(), on_device)
            for session, binding in zip(self._sessions, buffers.bindings, strict=True):
                session.run_with_iobinding(binding, buffers.run_options)
            scores = buffers.download("scores", count)
            columns = buffers.download("columns", count)
            queries = buffers.download("queries", count) if with_queries else None
        return Outputs(scores, columns, queries)

    def _new_buffers(self, batch: int) -> _BatchBuffers:
        values = dict(self._constants)
        for name, (row_shape, dtype) in self._row_specs.items():
            values[name] = self._allocate(batch, row_shape, dtype)
        bindings = [_bind(session, values) for session in self._sessions]

        run_options = self._ort.RunOptions()
        run_options.add_run_config_entry("gpu_graph_id", str(batch))
        image_shape, _ = self._row_specs["pixels"]
        host_pixels = np.zeros((batch, *image_shape), dtype=np.uint8)
        return _BatchBuffers(host_pixels, values, bindings, run_options)

    def _upload(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        from_numpy = self._ort.OrtValue.ortvalue_from_numpy
        return {name: from_numpy(array, "cuda", self._device) for name, array in arrays.items()}

    def _allocate(self, batch: int, row_shape: tuple[int, ...], dtype: type) -> Any:
        return self._ort.OrtValue.ortvalue_from_shape_and_type([batch, *row_shape], dtype, "cuda", self._device)


def _bind(session: Any, values: Mapping[str, Any]) -> Any:
    binding = session.io_binding()
    for tensor in session.get_inputs():
        binding.bind_ortvalue_input(tensor.name, values[tensor.name])
    for tensor in session.get_outputs():
        binding.bind_ortvalue_output(tensor.name, values[tensor.name])
    return binding


@contextlib.contextmanager
def _as_czsl_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise CzslError(f"onnx-cuda failed on {action}: {first_line(error)}.") from error
