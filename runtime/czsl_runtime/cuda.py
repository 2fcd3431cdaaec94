"""The CUDA runtime through cuda-bindings, with every status checked."""

from dataclasses import dataclass
from typing import Any

from czsl_core.errors import CzslError, first_line, require


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str
    multiprocessors: int
    memory_bytes: int
    driver: str


class Cuda:
    """Uses device 0, which CUDA_VISIBLE_DEVICES chooses. Raises CzslError if there is no GPU."""

    def __init__(self, extra: str) -> None:
        self.api: Any = require("cuda.bindings.runtime", extra)
        try:
            status, count = self.api.cudaGetDeviceCount()
        except RuntimeError as error:  # older bindings raise when the driver's library is missing
            raise CzslError(f"No NVIDIA driver was found ({first_line(error)}). Install one.") from error
        if status == self.api.cudaError_t.cudaErrorInsufficientDriver:
            raise CzslError(
                "No NVIDIA driver was found, or it is older than cuda-bindings (cudaErrorInsufficientDriver). "
                "Install a driver, or the cuda-bindings whose major version is the driver's CUDA version."
            )
        if status != self.api.cudaError_t.cudaSuccess or not count:
            raise CzslError(f"No NVIDIA GPU can be used ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES.")

    def call(self, name: str, *arguments: Any) -> Any:
        """Return the function's result without its status: nothing, one value or a tuple."""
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
