"""Makes the real onnxruntime act as onnxruntime-gpu does with CUDA graphs, on the CPU."""

import threading
from types import SimpleNamespace

import onnxruntime

from czsl_runtime.backends import onnx_cuda

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"


def install(patch, check):
    state = SimpleNamespace(provider=CUDA, uploads=0, graphs=set(), corrupt=lambda value: None)
    Session = onnxruntime.InferenceSession
    OrtValue = onnxruntime.OrtValue

    class CudaSession(Session):
        def __init__(self, path, options, providers, **more):
            self._is_cuda = providers != [CPU]
            self._given_options = dict(providers) if self._is_cuda else {}
            self._captured = {}
            self._threads = set()
            self._has_graphs = self._is_cuda and providers[0][1].get("enable_cuda_graph") == "1"
            super().__init__(path, options, [CPU], **more)

        def get_providers(self):
            return [state.provider if self._is_cuda else CPU]

        def get_provider_options(self):
            return self._given_options

        def run(self, *arguments):
            check(not self._has_graphs, "CUDA graphs need IO binding")
            return super().run(*arguments)

        def run_with_iobinding(self, iobinding, run_options):
            self._threads.add(threading.get_ident())
            check(self._has_graphs and len(self._threads) == 1, "a CUDA graph was used from several threads")
            graph = run_options.get_run_config_entry("gpu_graph_id")
            state.graphs.add(graph)
            # A replay uses the addresses that were captured, whatever is bound now.
            super().run_with_iobinding(self._captured.setdefault(graph, iobinding))
            state.corrupt(iobinding.get_outputs()[0])

    class CudaValue(OrtValue):
        @classmethod
        def ortvalue_from_numpy(cls, array, device, index):
            check(device == "cuda", "a bound input must be on the GPU")
            state.uploads += 1
            return OrtValue.ortvalue_from_numpy(array.copy())

        @classmethod
        def ortvalue_from_shape_and_type(cls, shape, dtype, device, index):
            check(device == "cuda", "a bound tensor must be on the GPU")
            return OrtValue.ortvalue_from_shape_and_type(shape, dtype)

    patch.setattr(onnxruntime, "InferenceSession", CudaSession)
    patch.setattr(onnxruntime, "OrtValue", CudaValue)
    patch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    patch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    patch.setattr(onnx_cuda, "_probe_driver", lambda: None)
    return state
