"""Imports onnxruntime-gpu, and loads graphs on its CUDA provider."""

import contextlib
import ctypes
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from czsl_core.errors import CzslError, first_line, install_hint, require
from czsl_runtime.backends.cuda import DRIVER_ADVICE, VISIBILITY_ADVICE

PROVIDER = "CUDAExecutionProvider"


class CaptureRefused(CzslError):
    """ONNX Runtime cannot make a CUDA graph, because it runs some of the operators on the CPU."""


def is_installed() -> bool:
    """Tell whether onnxruntime-gpu is installed, without importing it."""
    try:
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return False
    return True


def load_runtime() -> Any:
    """Import and return `onnxruntime`, after checking that it can use a GPU."""
    ort = require("onnxruntime", "gpu")
    if PROVIDER not in ort.get_available_providers():
        # Both packages own the same files, so both must go before either can be reinstalled.
        fix = f"Run: pip uninstall -y onnxruntime onnxruntime-gpu. {install_hint('gpu')}"
        if is_installed():
            raise CzslError(f"onnxruntime was installed over onnxruntime-gpu, and removed its CUDA provider. {fix}")
        raise CzslError(f"This onnxruntime is the CPU package, with no CUDA provider. {fix}")
    _probe_driver()  # the provider is listed even where there is no GPU
    if hasattr(ort, "preload_dlls"):
        with contextlib.redirect_stdout(sys.stderr):
            ort.preload_dlls()  # finds CUDA and cuDNN where pip put them
    return ort


def _probe_driver() -> None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise CzslError(f"No NVIDIA driver was found. {DRIVER_ADVICE}") from None
    if status := driver.cuInit(0):
        raise CzslError(f"No NVIDIA GPU can be used (CUDA error {status}). {VISIBILITY_ADVICE}")


def cuda_session(ort: Any, graph: Path, provider_options: dict[str, str], profile: Path | None = None) -> Any:
    """Load an ONNX graph on the CUDA provider, which must start. `ort` is the module that `load_runtime` returns.

    With `profile`, which starts a file's name, the session is profiled until its `end_profiling`.
    """
    options = ort.SessionOptions()
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile)
    options.log_severity_level = 3
    try:
        session = ort.InferenceSession(str(graph), options, providers=[(PROVIDER, provider_options)], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no base class
        if "graph capture" in str(error):
            raise CaptureRefused(f"onnxruntime-gpu {ort.__version__} runs part of {graph.name} on the CPU.") from error
        raise CzslError(
            f"onnxruntime-gpu {ort.__version__} cannot load {graph.name}: {first_line(error)}. "
            "Upgrade it, or use --backend tensorrt."
        ) from error
    # When the provider does not load, ONNX Runtime only logs that and goes on with the CPU.
    if session.get_providers()[0] != PROVIDER:
        raise CzslError(
            f"onnxruntime-gpu {ort.__version__} could not start its CUDA provider, and would run on the CPU. "
            "It usually lacks CUDA or cuDNN. Run: pip install 'onnxruntime-gpu[cuda,cudnn]'. "
            "If the driver is for CUDA 12, install the extra gpu-cu12 first."
        )
    session.disable_fallback()
    return session
