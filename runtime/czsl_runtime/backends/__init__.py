"""Chooses and opens a backend by name."""

from czsl_core.errors import CzslError
from czsl_runtime.backends.base import Backend
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.bundle import Bundle


def open_backend(bundle: Bundle, name: str) -> Backend:
    if name not in ("auto", "onnx-cpu"):
        raise CzslError(f"There is no backend '{name}'. Use auto or onnx-cpu.")
    return OnnxCpu(bundle)
