"""One deserialised engine, and its execution contexts."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.io.files import read_checked, write_checked
from czsl_core.log import log
from czsl_runtime.backends.trt.loader import TensorRT

_TYPES = {"FLOAT": np.float32, "HALF": np.float16, "INT32": np.int32, "INT8": np.int8, "UINT8": np.uint8}


@dataclass(frozen=True)
class Tensor:
    """An engine's input or output. Its `shape` starts with -1 if it has a batch axis."""

    shape: tuple[int, ...]
    dtype: "np.dtype[Any]"
    is_input: bool

    @property
    def has_batch(self) -> bool:
        """Whether the first axis is the batch."""
        return self.shape[0] == -1

    def shape_for(self, batch: int) -> tuple[int, ...]:
        """Return the concrete shape at a batch size."""
        return (batch, *self.shape[1:]) if self.has_batch else self.shape

    def nbytes(self, batch: int) -> int:
        """Return the size in bytes at a batch size."""
        return math.prod(self.shape_for(batch)) * self.dtype.itemsize


class Engine:
    """A deserialised engine. It keeps all of its TensorRT objects to itself, because they must be destroyed in order.

    The file `kernels` caches TensorRT-RTX's compiled kernels. `constants` names the tensors that have no batch axis,
    which the engine cannot tell, as it reports a batch of one as static.
    """

    def __init__(self, trt: TensorRT, plan: bytes, kernels: Path, constants: Collection[str] = ()) -> None:
        self._trt = trt
        self._kernels_file = kernels
        self._contexts: dict[int, Any] = {}
        self._config: Any = None
        self._kernels: Any = None
        self._runtime: Any = trt.create("Runtime")
        self._engine: Any = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            self.close()
            raise trt.failure("load the engine")
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        self.tensors = {name: self._describe(name, has_batch=name not in constants) for name in names}
        self.scratch_bytes: int = self._engine.device_memory_size_v2

    def prepare(self, batch: int, addresses: Mapping[str, int], scratch: int, stream: int) -> None:
        """Create the execution context for one batch size. Each size has its own, as a captured one may never change.

        `addresses` and `scratch` are device addresses, and `scratch` has room for at least `scratch_bytes`.
        """
        self._contexts[batch] = self._new_context()
        if self._contexts[batch] is None:
            raise self._trt.failure("create an execution context")
        if not self._bind(batch, addresses, scratch, stream):
            raise self._trt.failure(f"prepare for batches of {batch}")

    def enqueue(self, batch: int, stream: int) -> None:
        """Enqueue one run, at a batch size that has been prepared."""
        if not self._contexts[batch].execute_async_v3(stream):
            raise self._trt.failure("run the engine")

    def layer_names(self) -> list[str]:
        """Name the layers that run at batch 1. The name of a fused kernel tells what it holds."""
        inspector = self._engine.create_engine_inspector()
        description = json.loads(inspector.get_engine_information(self._trt.api.LayerInformationFormat.JSON))
        names = [layer if isinstance(layer, str) else layer["Name"] for layer in description["Layers"]]
        return [name for name in names if "[profile " not in name]  # which marks those of later profiles

    def save_kernels(self) -> None:
        """Store TensorRT-RTX's compiled kernels, so that the next process need not compile them."""
        if self._kernels is None:
            return
        data = bytes(self._kernels.serialize())
        try:
            stored = read_checked(self._kernels_file) or b""
            if bytes(stored) != data:
                write_checked(self._kernels_file, data)
        except OSError as error:
            log.info("Compiled kernels cannot be cached in %s: %s", self._kernels_file.parent, error.strerror)

    def close(self) -> None:
        """Destroy the TensorRT objects, each before the one that made it."""
        self._contexts.clear()
        self._config = None
        self._kernels = None
        self._engine = None
        self._runtime = None

    def _describe(self, name: str, has_batch: bool) -> Tensor:
        first, *rest = self._engine.get_tensor_shape(name)
        return Tensor(
            shape=(-1 if has_batch else first, *rest),
            # Not trt.nptype, which some versions build on names that numpy has dropped.
            dtype=np.dtype(_TYPES[self._engine.get_tensor_dtype(name).name]),
            is_input=self._engine.get_tensor_mode(name) == self._trt.api.TensorIOMode.INPUT,
        )

    def _new_context(self) -> Any:
        api = self._trt.api
        shared_scratch = api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._trt.is_rtx:
            return self._engine.create_execution_context(shared_scratch)
        if self._config is None:
            self._config = self._engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(shared_scratch)
            # By default RTX compiles in the background, and a graph would capture its slow fallback kernels.
            eager = api.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            self._kernels = self._config.create_runtime_cache()
            if stored := read_checked(self._kernels_file):
                self._kernels.deserialize(bytes(stored))  # it refuses another GPU's, and stays empty
            if not self._config.set_runtime_cache(self._kernels):
                raise self._trt.failure("use a kernel cache")
        return self._engine.create_execution_context(self._config)

    def _bind(self, batch: int, addresses: Mapping[str, int], scratch: int, stream: int) -> bool:
        """Set a context's memory, profile, shapes and addresses, and return whether TensorRT accepted them all."""
        context = self._contexts[batch]
        context.set_device_memory(scratch, self.scratch_bytes)
        if batch > 1 and not context.set_optimization_profile_async(1, stream):  # see batch_profiles
            return False
        for name, tensor in self.tensors.items():
            if tensor.is_input and not context.set_input_shape(name, tensor.shape_for(batch)):
                return False
        return all(context.set_tensor_address(name, addresses[name]) for name in self.tensors)
