"""TensorRT or TensorRT-RTX, and the GPU that it will build for."""

import functools
import importlib.util
import platform
from collections import deque
from dataclasses import dataclass
from typing import Any

from czsl_core.errors import CzslError, install_hint, require
from czsl_core.log import log
from czsl_runtime.backends.cuda import Cuda, Gpu

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_OLDEST = (10, 3)
_JETSON_ADVICE = "To use JetPack's, make the environment with: python3 -m venv --system-site-packages"


@dataclass(frozen=True)
class TensorRT:
    """`gpu` is None only for TensorRT-RTX, which can build without one."""

    name: str
    api: Any
    gpu: Gpu | None

    @classmethod
    def load(cls, name: str, needs_gpu: bool = True) -> "TensorRT":
        if name == "auto":
            name = next((n for n in MODULES if is_installed(n)), "")
            if not name:
                raise CzslError(f"TensorRT is not installed. {install_hint('tensorrt')}, or the extra tensorrt-rtx.")
        if name not in MODULES:
            raise CzslError(f"Engines are built by {' or '.join(MODULES)}, not '{name}'.")
        if not is_installed(name):
            on_jetson = name == "tensorrt" and platform.machine() == "aarch64"
            raise CzslError(f"{name} is not installed. {_JETSON_ADVICE if on_jetson else install_hint(name)}")
        try:
            gpu = Cuda(name).gpu()  # first, because with no driver TensorRT fails obscurely
        except CzslError:
            if needs_gpu or name != "tensorrt-rtx":
                raise
            gpu = None
        api = require(MODULES[name], name)
        if name == "tensorrt" and tuple(map(int, api.__version__.split(".")[:2])) < _OLDEST:
            raise CzslError(f"TensorRT {api.__version__} is too old. Use 10.3 or later, which JetPack 6.1 has.")
        if (
            name == "tensorrt-rtx"
            and gpu
            and not hasattr(api.ComputeCapability, f"SM{gpu.compute_capability.replace('.', '')}")
        ):
            if needs_gpu:
                raise CzslError(
                    f"TensorRT-RTX does not support the {gpu.name}. Use tensorrt. {install_hint('tensorrt')}"
                )
            gpu = None
        return cls(name, api, gpu)

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt-rtx"

    @property
    def logger(self) -> Any:
        return _logger(self.api)

    def failure(self, action: str) -> CzslError:
        """TensorRT signals failure by returning False or None, and tells only its logger why."""
        errors = self.logger.errors
        reason = "; ".join(errors) or "it gave no reason"
        errors.clear()
        return CzslError(f"{self.name} {self.api.__version__} could not {action}: {reason.rstrip('.')}.")


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(MODULES[name]) is not None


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
                log.debug("TensorRT: %s", message)

    return Logger()
