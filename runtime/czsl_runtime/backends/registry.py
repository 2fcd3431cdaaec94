"""The table of backends, and the code that chooses one, opens it and checks it."""

from collections.abc import Callable
from dataclasses import dataclass

from czsl_core.errors import CheckFailed, CzslError, require
from czsl_core.log import log
from czsl_core.options import EngineOptions
from czsl_runtime.backends import onnx_cuda_loader
from czsl_runtime.backends.base import Backend
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.backends.onnx_cuda import OnnxCuda
from czsl_runtime.backends.trt import loader
from czsl_runtime.backends.trt.backend import TensorRTBackend
from czsl_runtime.bundle import Bundle
from czsl_runtime.manifest import Int8Form
from czsl_runtime.selfcheck import check_backend


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """What must be known about a backend before it is opened.

    Attributes:
        name: What users call it. It must equal the `name` of the opened backend.
        on_gpu: Whether it runs on a GPU. If so, its outputs are checked on opening, and it refuses any int8 bundle
            that is not in its `int8_form`.
        int8_form: The quantization scheme that suits it, or None if it has no int8.
        is_installed: Tells whether its library is there, without importing it. `auto` silently skips it if not.
        probe: Raises CzslError, with the cause and the fix, unless it has its library and its device.
        open: Loads a bundle on it.
        advice: What to suggest if its outputs are wrong.
    """

    name: str
    on_gpu: bool
    int8_form: Int8Form | None
    is_installed: Callable[[], bool]
    probe: Callable[[], object]
    open: Callable[[Bundle, EngineOptions], Backend]
    advice: str = ""


def _tensorrt_spec(name: str) -> BackendSpec:
    return BackendSpec(
        name=name,
        on_gpu=True,
        int8_form="tensorrt",
        is_installed=lambda: loader.is_installed(name),
        probe=lambda: loader.TensorRT.load(name),
        open=lambda bundle, engine: TensorRTBackend(bundle, name, engine),
        advice="Some TensorRT releases miscompile ViTs: try build --force, another release, or onnx-cuda.",
    )


# In the order that `auto` prefers them. The last is its fallback, and is not probed.
_SPECS = (
    _tensorrt_spec("tensorrt"),
    _tensorrt_spec("tensorrt-rtx"),
    BackendSpec(
        name="onnx-cuda",
        on_gpu=True,
        int8_form=None,
        is_installed=lambda: onnx_cuda_loader.is_installed(),
        probe=lambda: (onnx_cuda_loader.load_runtime(), Cuda("gpu")),
        open=OnnxCuda,
    ),
    BackendSpec(
        name="onnx-cpu",
        on_gpu=False,
        int8_form="cpu",
        is_installed=lambda: True,
        probe=lambda: require("onnxruntime", "cpu"),
        open=lambda bundle, engine: OnnxCpu(bundle, engine.threads),
    ),
)
BACKENDS = tuple(spec.name for spec in _SPECS)
GPU_BACKENDS = tuple(spec.name for spec in _SPECS if spec.on_gpu)


def backend_spec(name: str) -> BackendSpec:
    """Look up one of `BACKENDS`."""
    for spec in _SPECS:
        if spec.name == name:
            return spec
    raise CzslError(f"There is no backend '{name}'. Use auto, {', '.join(BACKENDS)}.")


def probe(name: str) -> None:
    """Raise a CzslError with the cause and the fix, unless a backend has its library and its device."""
    backend_spec(name).probe()


def open_backend(bundle: Bundle, name: str, engine: EngineOptions | None = None, checked: bool = True) -> Backend:
    """Load a bundle on a backend, which the caller must close. A backend that is named never falls back to another.

    `auto` takes the first that has its library and its device and supports the bundle. If `checked`, a GPU backend must
    first reproduce the bundle's expected outputs, or this raises CheckFailed.
    """
    if name == "auto":
        name = _first_usable(bundle)
        log.info("Using the backend %s", name)
    spec = backend_spec(name)
    bundle = as_run_by(bundle, name)
    check_supported(bundle, name)
    try:
        backend = spec.open(bundle, engine or EngineOptions())
    except Exception:
        bundle.require_unchanged()  # the graphs of two bundles can fail together in any way
        raise
    try:
        bundle.require_unchanged()
        if checked and spec.on_gpu:
            _check_outputs(bundle, backend, spec)
    except BaseException:
        backend.close()
        raise
    if checked and spec.on_gpu:
        warn_if_slow_on_a_gpu(bundle)
    return backend


def as_run_by(bundle: Bundle, name: str) -> Bundle:
    """View a bundle with the image encoder that a backend runs."""
    return bundle.for_gpu() if backend_spec(name).on_gpu else bundle


def warn_if_slow_on_a_gpu(bundle: Bundle) -> None:
    """Warn of an image encoder that was exported in fp32."""
    if bundle.manifest.precision == "fp32":
        log.warning(
            "This fp32 encoder gets no tensor cores or fused attention on a GPU. "
            "For speed, export it again without --precision and --backend."
        )


def check_supported(bundle: Bundle, name: str) -> None:
    """Check that a backend supports a bundle's quantization. A CPU can run any bundle, if slowly."""
    spec = backend_spec(name)
    int8 = bundle.manifest.int8
    if int8 and spec.on_gpu and int8.form != spec.int8_form:
        raise CzslError(
            f"{name} cannot run this bundle, whose int8 is made for {int8.form}. "
            "Export int8 with --backend tensorrt for TensorRT, or use --precision fp16."
        )


def _first_usable(bundle: Bundle) -> str:
    *preferred, fallback = _SPECS
    for spec in preferred:
        if not spec.is_installed():
            continue
        try:
            check_supported(as_run_by(bundle, spec.name), spec.name)
            spec.probe()
        except CzslError as error:
            log.warning("%s is installed but cannot run. %s", spec.name, error)
        else:
            return spec.name
    return fallback.name


def _check_outputs(bundle: Bundle, backend: Backend, spec: BackendSpec) -> None:
    failures = [f"{check.name}: {check.detail}" for check in check_backend(bundle, backend) if not check.passed]
    if not failures:
        return
    sentences = [f"{spec.name} does not give the bundle's expected outputs, so it is refused ({'; '.join(failures)})."]
    if bundle.manifest.precision != "fp32":
        sentences.append(f"Export with --precision fp32 --backend {spec.name}, in case fp16 overflowed.")
    if spec.advice:
        sentences.append(spec.advice)
    sentences.append("To check the bundle itself, run verify --backend onnx-cpu.")
    raise CheckFailed(" ".join(sentences))
