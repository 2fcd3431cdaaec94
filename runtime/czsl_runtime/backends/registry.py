"""Chooses a backend, opens it, and checks it before it serves."""

from czsl_core.errors import CheckFailed, CzslError, require
from czsl_core.log import log
from czsl_runtime.backends import onnx_cuda
from czsl_runtime.backends.base import Backend
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.backends.trt import loader
from czsl_runtime.backends.trt.backend import TensorRTBackend
from czsl_runtime.backends.trt.cache import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import check_backend

# In the order that `auto` prefers them.
GPU_BACKENDS = ("tensorrt", "tensorrt-rtx", "onnx-cuda")
BACKENDS = (*GPU_BACKENDS, "onnx-cpu")


def is_installed(name: str) -> bool:
    """Whether a GPU backend's library is there, without importing it."""
    return onnx_cuda.is_installed() if name == "onnx-cuda" else loader.is_installed(name)


def probe(name: str) -> None:
    """Raise CzslError, with the cause and the fix, unless the backend has its library and its device."""
    if name == "onnx-cpu":
        require("onnxruntime", "cpu")
    elif name == "onnx-cuda":
        onnx_cuda.load_runtime()
    else:
        loader.TensorRT.load(name)


def open_backend(bundle: Bundle, name: str, engine: EngineOptions | None = None, checked: bool = True) -> Backend:
    """The backend runs or fails. Only `auto` looks further, and only for a missing library or device."""
    engine = engine or EngineOptions()
    if name == "auto":
        name = _first_usable(bundle)
        log.info("Using the backend %s", name)
    if name not in BACKENDS:
        raise CzslError(f"There is no backend '{name}'. Use auto, {', '.join(BACKENDS)}.")
    check_suits(bundle, name)
    if name == "onnx-cpu":
        return OnnxCpu(bundle)
    backend = (
        onnx_cuda.OnnxCuda(bundle, engine.max_batch) if name == "onnx-cuda" else TensorRTBackend(bundle, name, engine)
    )
    try:
        if checked:
            _refuse_if_wrong(bundle, backend)
    except BaseException:
        backend.close()
        raise
    return backend


def check_suits(bundle: Bundle, name: str) -> None:
    """The CPU can run any bundle, if slowly. A GPU runs int8 only through TensorRT, and only in its own form."""
    int8 = bundle.manifest.int8
    if int8 and name != "onnx-cpu" and (int8.form == "cpu" or name not in loader.MODULES):
        raise CzslError(
            f"{name} cannot run this bundle, whose int8 is made for {int8.form}. "
            "Export int8 with --backend tensorrt for TensorRT, or use --precision fp16."
        )


def _first_usable(bundle: Bundle) -> str:
    for name in filter(is_installed, GPU_BACKENDS):
        try:
            check_suits(bundle, name)
            probe(name)
        except CzslError as error:
            log.warning("%s is installed but cannot run. %s", name, error)
        else:
            return name
    return "onnx-cpu"


def _refuse_if_wrong(bundle: Bundle, backend: Backend) -> None:
    failed = [f"{check.name}: {check.detail}" for check in check_backend(bundle, backend) if not check.passed]
    if not failed:
        return
    advice = ["Export with --precision fp32, in case fp16 overflowed."] if bundle.manifest.precision != "fp32" else []
    if backend.name in loader.MODULES:
        advice.append("Some TensorRT releases miscompile ViTs: try build --force, another release, or onnx-cuda.")
    raise CheckFailed(
        f"{backend.name} does not give the bundle's expected outputs, so it is refused ({'; '.join(failed)}). "
        + " ".join([*advice, "verify --backend onnx-cpu tells whether the bundle itself is sound."])
    )
