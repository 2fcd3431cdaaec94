"""Imports TensorRT or TensorRT-RTX, and finds the GPU that it will build for."""

import functools
import importlib.util
import platform
from collections import deque
from dataclasses import dataclass
from typing import Any

from czsl_core.errors import CzslError, install_hint, require
from czsl_core.log import log
from czsl_runtime.backends.cuda import Cuda, Gpu, is_jetson, reinstall_advice

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_MIN_VERSION = (10, 3)
_JETSON_ADVICE = "To use JetPack's, make the environment with: python3 -m venv --system-site-packages"


@dataclass(frozen=True)
class TensorRT:
    """An imported library: `tensorrt` or `tensorrt-rtx`, whose Python module is `api`.

    `gpu` is the GPU to build for. It is None only for TensorRT-RTX, which can build without one.
    """

    name: str
    api: Any
    gpu: Gpu | None

    @classmethod
    def load(cls, name: str, needs_gpu: bool = True, device: int = 0) -> "TensorRT":
        """Import a library, or for `auto` the first that is installed, and check its version and the GPU.

        Without `needs_gpu`, TensorRT-RTX may load with no GPU that it supports, in order to build for others.
        """
        name = _installed_name(name)
        is_rtx = name == "tensorrt-rtx"
        try:
            gpu = Cuda(name, device).gpu()  # first, because with no driver TensorRT fails obscurely
        except CzslError:
            if needs_gpu or not is_rtx:
                raise
            gpu = None

        api = require(MODULES[name], name)
        if not is_rtx and _major_minor(api.__version__) < _MIN_VERSION:
            raise CzslError(f"TensorRT {api.__version__} is too old. Use 10.3 or later, which JetPack 6.1 has.")
        if is_rtx and gpu and not _rtx_supports(api, gpu):
            if needs_gpu:
                raise CzslError(
                    f"TensorRT-RTX does not support the {gpu.name}. Use tensorrt. {install_hint('tensorrt')}"
                )
            gpu = None
        return cls(name, api, gpu)

    @property
    def is_rtx(self) -> bool:
        """Whether this is TensorRT-RTX."""
        return self.name == "tensorrt-rtx"

    @property
    def logger(self) -> Any:
        """The library's one logger, which keeps its latest errors."""
        return _logger(self.api)

    def create(self, class_name: str) -> Any:
        """Create a `Builder` or a `Runtime`, which is where TensorRT first meets the driver.

        A failure most likely means that TensorRT was made for a newer CUDA than the driver's.
        """
        try:
            return getattr(self.api, class_name)(self.logger)
        except TypeError as error:  # pybind11's way to say that it got a null pointer
            failure = self.failure("start")
            if self.gpu is None or is_jetson():
                raise failure from error
            advice = reinstall_advice(self.name, int(self.gpu.driver.split(".")[0]))
            raise CzslError(f"{failure} The driver is for CUDA {self.gpu.driver}. {advice}") from error

    def failure(self, action: str) -> CzslError:
        """Make the error "could not `action`" for a call that returned False or None.

        TensorRT tells only its logger why, so this quotes the logger's latest errors, and clears them.
        """
        errors = self.logger.errors
        reason = "; ".join(errors) or "it gave no reason"
        errors.clear()
        return CzslError(f"{self.name} {self.api.__version__} could not {action}: {reason.rstrip('.')}.")


def is_installed(name: str) -> bool:
    """Tell whether the library of `tensorrt` or `tensorrt-rtx` is installed, without importing it."""
    return importlib.util.find_spec(MODULES[name]) is not None


def _installed_name(name: str) -> str:
    """Resolve `auto`, and check that the library is installed."""
    if name == "auto":
        for candidate in MODULES:
            if is_installed(candidate):
                return candidate
        raise CzslError(f"TensorRT is not installed. {install_hint('tensorrt')}, or the extra tensorrt-rtx.")
    if name not in MODULES:
        raise CzslError(f"Engines are built by {' or '.join(MODULES)}, not '{name}'.")
    if not is_installed(name):
        advice = install_hint(name)
        if name == "tensorrt" and platform.machine() == "aarch64":  # where the extra leaves TensorRT out
            advice = _JETSON_ADVICE if is_jetson() else "Run: pip install tensorrt, or for CUDA 12, tensorrt-cu12."
        raise CzslError(f"{name} is not installed. {advice}")
    return name


def _major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def _rtx_supports(api: Any, gpu: Gpu) -> bool:
    architecture = "SM" + gpu.compute_capability.replace(".", "")
    return hasattr(api.ComputeCapability, architecture)


@functools.cache  # TensorRT keeps the first logger that it is given, which must outlive all its objects
def _logger(api: Any) -> Any:
    class Logger(api.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif severity == api.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", message)

    return Logger()
