"""Makes the real onnxruntime act as onnxruntime-gpu does with CUDA graphs, on the CPU."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime

from czsl_runtime.backends import onnx_cuda_loader

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
# As 1.23.2 words it.
CAPTURE_REFUSED = (
    "This session cannot use the graph capture feature as requested by the user "
    "as all compute graph nodes have not been partitioned to the CUDAExecutionProvider"
)


def install(patch, cuda):
    state = SimpleNamespace(provider=CUDA, uploads=0, graphs=set(), devices=set(), corrupt=lambda value: None)
    state.has_every_kernel = True
    state.has_stale_captures = lambda: tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 30)
    check = cuda.check
    Session = onnxruntime.InferenceSession
    OrtValue = onnxruntime.OrtValue

    class CudaSession(Session):
        def __init__(self, path, options, providers, **more):
            self._is_cuda = providers != [CPU]
            self._given_options = dict(providers) if self._is_cuda else {}
            self._captured = {}
            self._threads = set()
            self._has_graphs = self._is_cuda and providers[0][1].get("enable_cuda_graph") == "1"
            if self._has_graphs and not state.has_every_kernel:
                raise RuntimeError(CAPTURE_REFUSED)
            if self._is_cuda:
                state.devices.add(int(providers[0][1].get("device_id", 0)))
            super().__init__(path, options, [CPU], **more)

        def get_providers(self):
            return [state.provider if self._is_cuda else CPU]

        def get_provider_options(self):
            return self._given_options

        def run(self, *arguments):
            check(not self._has_graphs, "CUDA graphs need IO binding")
            return super().run(*arguments)

        def run_with_iobinding(self, iobinding, run_options=None):
            if not self._has_graphs:
                super().run_with_iobinding(iobinding)
                return
            self._threads.add(threading.get_ident())
            check(len(self._threads) == 1, "a CUDA graph was used from several threads")
            graph = run_options.get_run_config_entry("gpu_graph_id")
            state.graphs.add(graph)
            # A replay uses the addresses that were captured, whatever is bound now.
            super().run_with_iobinding(self._captured.setdefault(graph, iobinding))
            output = iobinding.get_outputs()[0]
            if state.has_stale_captures() and graph != list(self._captured)[-1]:
                output.update_inplace(output.numpy()[..., ::-1].copy())  # a later capture overwrote its pointers
            state.corrupt(output)

    def on_gpu(value, device, index):
        """The mock of CUDA can then copy to and from the value."""
        check(device == "cuda", "a bound tensor must be on the GPU")
        state.devices.add(index)
        buffer = (ctypes.c_byte * value.numpy().nbytes).from_address(value.data_ptr())
        buffer.value_to_keep_alive = value
        cuda.adopt(np.ctypeslib.as_array(buffer), index)
        return value

    class CudaValue(OrtValue):
        @classmethod
        def ortvalue_from_numpy(cls, array, device, index):
            state.uploads += 1
            return on_gpu(OrtValue.ortvalue_from_numpy(array.copy()), device, index)

        @classmethod
        def ortvalue_from_shape_and_type(cls, shape, dtype, device, index):
            return on_gpu(OrtValue.ortvalue_from_shape_and_type(shape, dtype), device, index)

    patch.setattr(onnxruntime, "__version__", "1.30.0")
    patch.setattr(onnxruntime, "InferenceSession", CudaSession)
    patch.setattr(onnxruntime, "OrtValue", CudaValue)
    patch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    patch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    patch.setattr(onnx_cuda_loader, "_probe_driver", lambda: None)
    return state
