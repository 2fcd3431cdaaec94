"""A strict mock of tensorrt and tensorrt_rtx, whose engines compute with ONNX Runtime.

Public names are TensorRT's own, and test_gpu_names checks them against the real module. Helpers start with `_`.
"""

import contextlib
import enum
import json
import math
import time
import types
import weakref
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np

from czsl_runtime.backends.onnx_cpu import cpu_session

_TYPES = {
    "float": ("FLOAT", "f4"),
    "float16": ("HALF", "f2"),
    "int32": ("INT32", "i4"),
    "uint8": ("UINT8", "u1"),
    "int8": ("INT8", "i1"),
}
_SCRATCH = 4096


def _tensors(session):
    found = {}
    for is_input, tensors in ((True, session.get_inputs()), (False, session.get_outputs())):
        for tensor in tensors:
            kind, dtype = _TYPES[tensor.type[len("tensor(") : -1]]
            shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
            found[tensor.name] = SimpleNamespace(
                name=tensor.name, shape=shape, kind=kind, dtype=dtype, is_input=is_input
            )
    return found


def fake_tensorrt(cuda, name, version):
    """The module. Its `state` records what happened, and lets a test plant faults."""
    is_rtx = name == "tensorrt_rtx"
    check = cuda.check
    state = SimpleNamespace(builds=[], alive=weakref.WeakSet(), enqueues=0, build_seconds=0, kernels_loaded=0)
    state.while_building = lambda logger: None
    state.fail = lambda method: False
    state.corrupt = lambda name, array: array

    TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
    BuilderFlag = enum.Enum("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION" if is_rtx else "TF32")
    NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": int(not is_rtx)})
    ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
    DynamicShapesKernelSpecializationStrategy = enum.Enum("DynamicShapesKernelSpecializationStrategy", "EAGER")
    LayerInformationFormat = enum.Enum("LayerInformationFormat", "JSON")
    MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
    ComputeCapability = enum.Enum("ComputeCapability", "CURRENT SM86")

    def _start(logger):
        if state.fail("start"):
            logger.log(ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    class ILogger:
        Severity = enum.IntEnum("Severity", {"ERROR": 1, "WARNING": 2})

    class IProgressMonitor:
        pass

    class IOptimizationProfile:
        def __init__(self):
            self._shapes = {}

        def set_shape(self, input, min, opt, max):
            check(0 < min[0] <= opt[0] <= max[0] and min[1:] == opt[1:] == max[1:], "an inconsistent profile")
            self._shapes[input] = (min[0], max[0])

    class ITimingCache:
        def __init__(self, data):
            self._data = data

        def serialize(self):
            return self._data + b"timing;"

    class IBuilderConfig:
        __slots__ = (
            "_flags",
            "_profiles",
            "_timings",
            "_workspace",
            "builder_optimization_level",
            "num_compute_capabilities",
            "progress_monitor",
        )

        def __init__(self):
            self._flags = {BuilderFlag.TF32}
            self._profiles = []
            self._timings = None
            self._workspace = None
            self.builder_optimization_level = 3

        def set_memory_pool_limit(self, pool, pool_size):
            check(pool is MemoryPoolType.WORKSPACE and isinstance(pool_size, int), "not a size of the workspace")
            self._workspace = pool_size

        def set_flag(self, flag):
            self._flags.add(flag)

        def clear_flag(self, flag):
            self._flags.discard(flag)

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shapes)
            return len(self._profiles) - 1

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(serialized_timing_cache)

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timings = cache._data
            return True

        def set_compute_capability(self, compute_capability, index):
            check(is_rtx, "only RTX has set_compute_capability")
            return index < self.num_compute_capabilities

    class INetworkDefinition:
        @property
        def num_inputs(self):
            return len(self._inputs)

        def get_input(self, index):
            return self._inputs[index]

    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, model):
            self._network._path = model
            self._network._parser = weakref.ref(self)
            self._network._inputs = [t for t in _tensors(cpu_session(model, 1)).values() if t.is_input]
            return True

    class Builder:
        def __init__(self, logger):
            _start(logger)
            self._logger = logger

        def create_network(self, flags):
            check(flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED, "the network is not strongly typed")
            return INetworkDefinition()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            check(network._parser() is not None, "the parser, which owns the weights, is gone")
            dynamic = {tensor.name for tensor in network._inputs if -1 in tensor.shape}
            check(config._profiles and all(set(p) == dynamic for p in config._profiles), "a profile is incomplete")
            config.progress_monitor.phase_start("Timing tactics", None, 2)
            time.sleep(state.build_seconds)
            with contextlib.suppress(BaseException):  # as the bindings do around every callback
                state.while_building(self._logger)
            if not config.progress_monitor.step_complete("Timing tactics", 0):
                return None
            config.progress_monitor.phase_finish("Timing tactics")
            if state.fail("build_serialized_network"):
                self._logger.log(ILogger.Severity.ERROR, "no tactic fits")
                return None
            state.builds.append(
                SimpleNamespace(
                    path=network._path,
                    timings=config._timings,
                    flags=config._flags,
                    workspace=config._workspace,
                    level=config.builder_optimization_level,
                    device=cuda.current_device,
                )
            )
            plan = {"path": network._path, "profiles": config._profiles, "for": [version, cuda.name.decode()]}
            return json.dumps(plan).encode()

    class Runtime:
        def __init__(self, logger):
            _start(logger)
            self._logger = logger
            state.alive.add(self)

        def deserialize_cuda_engine(self, serialized_engine):
            plan = json.loads(serialized_engine)
            check(plan["for"] == [version, cuda.name.decode()], "an engine from another version or GPU")
            if state.fail("deserialize_cuda_engine"):
                self._logger.log(ILogger.Severity.ERROR, "the plan is stale")
                return None
            return ICudaEngine(plan, self)

    class IRuntimeCache:
        def serialize(self):
            return b"kernels"

        def deserialize(self, blob):
            state.kernels_loaded += blob == b"kernels"
            return True

    class IRuntimeConfig:
        __slots__ = ("_strategy", "dynamic_shapes_kernel_specialization_strategy")

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            return True

    class EngineInspector:
        def get_engine_information(self, format):
            """By default it gives names alone. These have the form of those in TensorRT-RTX's build log."""
            names = ["__myl_CasMul_myl0_0", "_gemm_mha_v2_myl0_1", "_gemm_mha_v2_myl1_1 [profile 1]"]
            return json.dumps({"Layers": names})

    class ICudaEngine:
        device_memory_size_v2 = _SCRATCH

        def __init__(self, plan, runtime):
            self._session = cpu_session(plan["path"], 1, fuse=False)
            self._profiles = plan["profiles"]
            self._tensors = _tensors(self._session)
            self._runtime = weakref.ref(runtime)
            self._device = cuda.current_device
            state.alive.add(self)

        def __del__(self):
            if self._runtime() is None:
                cuda.misuses.append("the runtime was destroyed before its engine")

        @property
        def num_io_tensors(self):
            return len(self._tensors)

        def get_tensor_name(self, index):
            return list(self._tensors)[index]

        def get_tensor_shape(self, name):
            """With a single profile of one size, TensorRT reports that size in place of -1."""
            first, *rest = self._tensors[name].shape
            return (1 if first == -1 and len(self._profiles) == 1 else first, *rest)

        def get_tensor_dtype(self, name):
            return SimpleNamespace(name=self._tensors[name].kind)

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if self._tensors[name].is_input else TensorIOMode.OUTPUT

        def create_engine_inspector(self):
            return EngineInspector()

        def create_runtime_config(self):
            check(is_rtx, "TensorRT 10.3 has no create_runtime_config")
            return IRuntimeConfig()

        def create_execution_context(self, strategy):
            if is_rtx:
                check(hasattr(strategy, "dynamic_shapes_kernel_specialization_strategy"), "lazy kernels")
                strategy = strategy._strategy
            check(strategy is ExecutionContextAllocationStrategy.USER_MANAGED, "scratch memory is not shared")
            return None if state.fail("create_execution_context") else IExecutionContext(self)

    class IExecutionContext:
        def __init__(self, engine):
            self._engine = weakref.ref(engine)
            self._profile = 0
            self._scratch = None
            self._shapes = {}
            self._addresses = {}
            self._is_warm = False
            self._is_captured = False
            state.alive.add(self)

        def _change(self):
            check(not self._is_captured, "a captured context was changed")
            self._is_warm = False

        def set_device_memory(self, memory, size):
            self._change()
            check(size >= _SCRATCH, "too little scratch memory")
            self._scratch = memory

        def set_optimization_profile_async(self, profile_index, stream_handle):
            self._change()
            self._profile = profile_index
            self._shapes = {}
            return profile_index < len(self._engine()._profiles)

        def set_input_shape(self, name, shape):
            self._change()
            declared = self._engine()._tensors[name].shape
            low, high = self._engine()._profiles[self._profile].get(name, declared[:1] * 2)
            self._shapes[name] = tuple(shape)
            fits = low <= shape[0] <= high and tuple(shape[1:]) == declared[1:]
            return fits and not state.fail("set_input_shape")

        def set_tensor_address(self, name, memory):
            self._change()
            check(isinstance(memory, int) and memory % 256 == 0, "a misaligned address")
            self._addresses[name] = memory
            return name in self._engine()._tensors

        def execute_async_v3(self, stream_handle):
            check(isinstance(stream_handle, int), "the stream is passed as an integer")
            check(self._engine()._device == cuda.current_device, "the engine is on another device")
            check(self._addresses.keys() == self._engine()._tensors.keys(), "a tensor has no address")
            if cuda.live(stream_handle, "stream").capture is not None:
                check(self._is_warm, "captured before a first enqueue")
                self._is_captured = True
            if state.fail("execute_async_v3"):
                return False
            self._is_warm = True
            state.enqueues += 1
            context = weakref.ref(self)
            with cuda.lock:
                cuda.enqueue(stream_handle, lambda: _execute(context()))
            return True

    def _execute(context):
        check(context is not None and context._engine() is not None, "the context or its engine is gone")
        engine = context._engine()
        cuda.memory(context._scratch, _SCRATCH)

        def view(name, shape):
            dtype = np.dtype(engine._tensors[name].dtype)
            memory = cuda.memory(context._addresses[name], math.prod(shape) * dtype.itemsize)
            return memory.view(dtype).reshape(shape)

        names = [tensor.name for tensor in engine._tensors.values() if not tensor.is_input]
        inputs = {name: view(name, shape) for name, shape in context._shapes.items()}
        results = engine._session.run(names, inputs)
        for name, result in zip(names, results, strict=True):
            view(name, result.shape)[:] = state.corrupt(name, result)
        cuda.clock += 1

    module = types.ModuleType(name)
    vars(module).update({key: value for key, value in locals().items() if isinstance(value, type)})
    module.__version__ = version
    module.__spec__ = ModuleSpec(name, None)
    module.state = state
    return module
