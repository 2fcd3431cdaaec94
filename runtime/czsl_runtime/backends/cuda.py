"""A wrapper of the CUDA runtime (cuda-bindings) that checks every status and frees every resource."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line, install_hint, require
from czsl_core.types import Array

DRIVER_ADVICE = "Install one: sudo ubuntu-drivers install, or on a Jetson: sudo apt install nvidia-jetpack"
VISIBILITY_ADVICE = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and start a container with --gpus all."
JETSON_RELEASE_FILE = Path("/etc/nv_tegra_release")

# What the extras install for CUDA 13. Each package has the same files as its build for CUDA 12.
_CUDA_13_PACKAGES = {
    "gpu": "onnxruntime-gpu",
    "tensorrt": "tensorrt tensorrt-cu13 tensorrt-cu13-bindings tensorrt-cu13-libs",
    "tensorrt-rtx": "tensorrt-rtx tensorrt-rtx-cu13 tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs",
}


def is_jetson() -> bool:
    """Tell whether this is a Jetson, which other Arm machines are not."""
    return JETSON_RELEASE_FILE.exists()


def reinstall_advice(extra: str, driver_major: int) -> str:
    """Tell the user how to install an extra's libraries for their driver's CUDA version, such as 12.

    `extra` is `gpu`, `tensorrt` or `tensorrt-rtx`. The advice is whole sentences, to end an error message with.
    """
    if driver_major < 12:
        return "Upgrade it to one for CUDA 12 or later, which on a Jetson means JetPack 6.1."
    if is_jetson():
        return install_hint("jetpack6" if driver_major == 12 else "jetpack7")
    if driver_major == 12:
        return f"First run: pip uninstall -y {_CUDA_13_PACKAGES[extra]}. {install_hint(f'{extra}-cu12')}"
    return install_hint(extra)


@dataclass(frozen=True)
class Gpu:
    """A GPU's properties. `driver` is the newest CUDA version that its driver supports."""

    name: str
    compute_capability: str
    multiprocessors: int
    memory_bytes: int
    driver: str


class Cuda:
    """The CUDA runtime on one device. It owns all that is created through it, which must be within `current()`.

    `extra` is suggested if cuda-bindings is missing or does not suit the driver. `device` counts among the GPUs that
    CUDA_VISIBLE_DEVICES shows.
    """

    def __init__(self, extra: str, device: int = 0) -> None:
        self.device = device
        self.api: Any = require("cuda.bindings.runtime", extra)
        self._driver: Any = require("cuda.bindings.driver", extra)  # the runtime's bindings cannot launch a kernel
        self._owned = contextlib.ExitStack()
        try:
            status, count = self.api.cudaGetDeviceCount()
        except RuntimeError as error:  # older bindings raise when the driver's library is missing
            raise CzslError(f"No NVIDIA driver was found ({first_line(error)}). {DRIVER_ADVICE}") from error
        if status == self.api.cudaError_t.cudaErrorInsufficientDriver:
            _, version = self.api.cudaDriverGetVersion()
            if version:
                major = version // 1000
                advice = reinstall_advice(extra, major)
                raise CzslError(f"The NVIDIA driver is for CUDA {major}, which is older than cuda-bindings. {advice}")
            raise CzslError(f"No NVIDIA driver was found. {DRIVER_ADVICE}")
        if status != self.api.cudaError_t.cudaSuccess or not count:
            raise CzslError(f"No NVIDIA GPU can be used ({status.name}). {VISIBILITY_ADVICE}")
        if device >= count:
            raise CzslError(f"There is no GPU {device}. CUDA shows {count}, and counts them from 0.")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's device, and afterwards give the thread back the one that it had."""
        previous = self.call("cudaGetDevice")
        if previous == self.device:
            yield
            return
        self.call("cudaSetDevice", self.device)
        try:
            yield
        finally:
            self.api.cudaSetDevice(previous)

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function of the CUDA runtime, check its status, and return its one other result or else a tuple."""
        status, *values = getattr(self.api, name)(*arguments)
        if status == self.api.cudaError_t.cudaErrorMemoryAllocation:
            raise CzslError(f"The GPU is out of memory ({name}). Lower --max-batch, or use an fp16 bundle.")
        if status != self.api.cudaError_t.cudaSuccess:
            raise CzslError(f"{name} failed with {status.name}.")
        return values[0] if len(values) == 1 else tuple(values)

    def gpu(self) -> Gpu:
        """Read the device's properties."""
        properties = self.call("cudaGetDeviceProperties", self.device)
        driver = self.call("cudaDriverGetVersion")  # 1000 * major + 10 * minor
        return Gpu(
            name=properties.name.split(b"\0")[0].decode(),
            compute_capability=f"{properties.major}.{properties.minor}",
            multiprocessors=properties.multiProcessorCount,
            memory_bytes=properties.totalGlobalMem,
            driver=f"{driver // 1000}.{driver % 1000 // 10}",
        )

    def can_read(self, address: int) -> bool:
        """Tell whether an address is in this GPU's memory, or in managed or page-locked memory."""
        attributes = self.call("cudaPointerGetAttributes", address)
        kinds = self.api.cudaMemoryType
        if attributes.type == kinds.cudaMemoryTypeDevice:
            return bool(attributes.device == self.device)
        return bool(attributes.type != kinds.cudaMemoryTypeUnregistered)

    def device_memory(self, size: int) -> int:
        """Allocate `size` bytes on the GPU, and return their address."""
        address = self.call("cudaMalloc", size)
        return int(self._own("cudaFree", address))

    def pinned_array(self, shape: tuple[int, ...], dtype: "np.dtype[Any]") -> Array:
        """Allocate uninitialised page-locked memory, for asynchronous copies. It must not be touched after `close`."""
        size = math.prod(shape) * dtype.itemsize
        address = self.call("cudaHostAlloc", size, self.api.cudaHostAllocDefault)
        self._own("cudaFreeHost", address)
        buffer = (ctypes.c_byte * size).from_address(int(address))
        return np.ctypeslib.as_array(buffer).view(dtype).reshape(shape)

    def stream(self) -> Any:
        """Create a non-blocking stream."""
        stream = self.call("cudaStreamCreateWithFlags", self.api.cudaStreamNonBlocking)
        return self._own("cudaStreamDestroy", stream)

    def event(self, timed: bool = False) -> Any:
        """Create an event. Only a `timed` one can measure elapsed time."""
        flags = self.api.cudaEventDefault if timed else self.api.cudaEventDisableTiming
        event = self.call("cudaEventCreateWithFlags", flags)
        return self._own("cudaEventDestroy", event)

    def upload(self, address: int, array: Array, stream: Any) -> None:
        """Enqueue on `stream` a copy of the contiguous `array` to the device `address`."""
        kind = self.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self.call("cudaMemcpyAsync", address, array.ctypes.data, array.nbytes, kind, stream)

    def download(self, array: Array, address: int, stream: Any) -> None:
        """Enqueue on `stream` a copy from the device `address` that fills the contiguous `array`."""
        kind = self.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self.call("cudaMemcpyAsync", array.ctypes.data, address, array.nbytes, kind, stream)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        """Enqueue on `stream` a copy of `size` bytes between two device addresses."""
        kind = self.api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        self.call("cudaMemcpyAsync", target, source, size, kind, stream)

    def kernel(self, ptx: bytes, name: str) -> Any:
        """Have the driver compile PTX, and return its kernel `name`. The thread must have used the device already."""
        module = self._call_driver("cuModuleLoadData", ptx + b"\0")
        self._owned.callback(self._driver.cuModuleUnload, module)
        return self._call_driver("cuModuleGetFunction", module, name.encode())

    def launch(
        self, kernel: Any, grid: tuple[int, int], threads: int, shared_bytes: int, stream: Any, arguments: object
    ) -> None:
        """Enqueue a kernel on `stream`. `arguments` are a tuple of its values, and a tuple of their ctypes."""
        self._call_driver("cuLaunchKernel", kernel, *grid, 1, threads, 1, 1, shared_bytes, int(stream), arguments, 0)

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Any:
        """Capture the work that `enqueue` puts on `stream` as an executable CUDA graph."""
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
            executable = self.call("cudaGraphInstantiate", graph, 0)
            return self._own("cudaGraphExecDestroy", executable)
        finally:
            self.api.cudaGraphDestroy(graph)

    def close(self) -> None:
        """Free all that was created through this object, in reverse order."""
        self._owned.close()

    def unwind(self, cleanup: contextlib.ExitStack) -> None:
        """Close a stack with this device current, on any thread."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(CzslError):  # after a GPU fault, the rest is still freed
                stack.enter_context(self.current())
            cleanup.close()

    def _call_driver(self, name: str, *arguments: Any) -> Any:
        status, *values = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise CzslError(f"{name} failed with {status.name}.")
        return values[0] if values else None

    def _own(self, destroy: str, handle: Any) -> Any:
        # Unchecked: after a fault every call fails, and the fault is the error worth seeing.
        self._owned.callback(getattr(self.api, destroy), handle)
        return handle
