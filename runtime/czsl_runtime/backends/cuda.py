"""The CUDA runtime through cuda-bindings, with every status checked and every resource owned."""

import contextlib
import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line, require
from czsl_core.types import Array

DRIVER_ADVICE = "Install one: sudo ubuntu-drivers install, or on a Jetson: sudo apt install nvidia-jetpack"
VISIBILITY_ADVICE = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and start a container with --gpus all."


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str
    multiprocessors: int
    memory_bytes: int
    driver: str


class Cuda:
    """Uses device 0, which CUDA_VISIBLE_DEVICES chooses. Raises CzslError if there is no GPU.

    `close` frees all that was made through it, in reverse order.
    """

    def __init__(self, extra: str) -> None:
        self.api: Any = require("cuda.bindings.runtime", extra)
        self.owned = contextlib.ExitStack()
        try:
            status, count = self.api.cudaGetDeviceCount()
        except RuntimeError as error:  # older bindings raise when the driver's library is missing
            raise CzslError(f"No NVIDIA driver was found ({first_line(error)}). {DRIVER_ADVICE}") from error
        if status == self.api.cudaError_t.cudaErrorInsufficientDriver:
            if version := self.api.cudaDriverGetVersion()[1]:
                raise CzslError(
                    f"The NVIDIA driver is for CUDA {version // 1000}, which is older than cuda-bindings. "
                    f"Run: pip install 'cuda-bindings=={version // 1000}.*'"
                )
            raise CzslError(f"No NVIDIA driver was found. {DRIVER_ADVICE}")
        if status != self.api.cudaError_t.cudaSuccess or not count:
            raise CzslError(f"No NVIDIA GPU can be used ({status.name}). {VISIBILITY_ADVICE}")

    def call(self, name: str, *arguments: Any) -> Any:
        """Return the function's result without its status: one value, or a tuple of any other number."""
        status, *values = getattr(self.api, name)(*arguments)
        if status == self.api.cudaError_t.cudaErrorMemoryAllocation:
            raise CzslError(f"The GPU is out of memory ({name}). Lower --max-batch, or use an fp16 bundle.")
        if status != self.api.cudaError_t.cudaSuccess:
            raise CzslError(f"{name} failed with {status.name}.")
        return values[0] if len(values) == 1 else tuple(values)

    def gpu(self) -> Gpu:
        found, driver = self.call("cudaGetDeviceProperties", 0), self.call("cudaDriverGetVersion")
        return Gpu(
            name=found.name.split(b"\0")[0].decode(),
            compute_capability=f"{found.major}.{found.minor}",
            multiprocessors=found.multiProcessorCount,
            memory_bytes=found.totalGlobalMem,
            driver=f"{driver // 1000}.{driver % 1000 // 10}",
        )

    def device_memory(self, size: int) -> int:
        return int(self._own("cudaFree", self.call("cudaMalloc", size)))

    def pinned_array(self, shape: tuple[int, ...], dtype: "np.dtype[Any]") -> Array:
        """Page-locked, so that copies are asynchronous. It must not be touched after `close`."""
        size = math.prod(shape) * dtype.itemsize
        address = self._own("cudaFreeHost", self.call("cudaHostAlloc", size, self.api.cudaHostAllocDefault))
        return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(int(address))).view(dtype).reshape(shape)

    def stream(self) -> Any:
        return self._own("cudaStreamDestroy", self.call("cudaStreamCreateWithFlags", self.api.cudaStreamNonBlocking))

    def event(self, timed: bool = False) -> Any:
        flags = self.api.cudaEventDefault if timed else self.api.cudaEventDisableTiming
        return self._own("cudaEventDestroy", self.call("cudaEventCreateWithFlags", flags))

    def upload(self, address: int, array: Array, stream: Any) -> None:
        kind = self.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self.call("cudaMemcpyAsync", address, array.ctypes.data, array.nbytes, kind, stream)

    def download(self, array: Array, address: int, stream: Any) -> None:
        kind = self.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self.call("cudaMemcpyAsync", array.ctypes.data, address, array.nbytes, kind, stream)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        self.call("cudaMemcpyAsync", target, source, size, self.api.cudaMemcpyKind.cudaMemcpyDeviceToDevice, stream)

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Any:
        """What `enqueue` puts on `stream`, as a graph to launch."""
        # Thread-local, so that other threads' CUDA calls do not break the capture.
        self.call("cudaStreamBeginCapture", stream, self.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            enqueue()
        except BaseException:
            status, graph = self.api.cudaStreamEndCapture(stream)  # or the stream stays unusable
            if status == self.api.cudaError_t.cudaSuccess:
                self.api.cudaGraphDestroy(graph)
            raise
        graph = self.call("cudaStreamEndCapture", stream)
        try:
            return self._own("cudaGraphExecDestroy", self.call("cudaGraphInstantiate", graph, 0))
        finally:
            self.api.cudaGraphDestroy(graph)

    def close(self) -> None:
        self.owned.close()

    def _own(self, destroy: str, handle: Any) -> Any:
        # Unchecked: after a fault every call fails, and the fault is the error worth seeing.
        self.owned.callback(getattr(self.api, destroy), handle)
        return handle
