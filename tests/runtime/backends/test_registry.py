import sys

import onnxruntime
import pytest

from czsl_core import CheckFailed, CzslError
from czsl_runtime import Predictor, build
from czsl_runtime.backends import onnx_cuda, registry
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from tests.support.fake_cuda import cudaError_t


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "onnx-cuda"])
def test_with_no_gpu_a_named_backend_exits_with_2(no_gpu, cli, stored_bundle, pictures, backend):
    result = cli("predict", stored_bundle, pictures[0], "--backend", backend)
    assert result.status == 2
    assert result.out == ""
    assert any(cause in result.err for cause in ("is not installed", "No NVIDIA driver", "no CUDA provider"))


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (cudaError_t.cudaErrorInsufficientDriver, 0, "No NVIDIA driver"),
        (cudaError_t.cudaErrorInsufficientDriver, 12060, r"pip install 'cuda-bindings==12\.\*'"),
        (cudaError_t.cudaErrorNoDevice, 12060, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_driver_is_probed_before_tensorrt(gpu, stored_bundle, status, driver, message):
    gpu.cuda.fail = lambda name: status if name == "cudaGetDeviceCount" else None
    gpu.cuda.driver = driver
    with pytest.raises(CzslError, match=message):
        Predictor(stored_bundle, "tensorrt")


def test_an_old_tensorrt_is_refused(gpu, stored_bundle):
    gpu.install("tensorrt", "8.6.2")
    with pytest.raises(CzslError, match=r"8\.6\.2 is too old"):
        Predictor(stored_bundle, "tensorrt")


def test_auto_says_what_it_chose_and_what_it_passed_over(gpu, cli, stored_bundle, pictures, monkeypatch):
    assert "Using the backend tensorrt\n" in cli("predict", stored_bundle, pictures[0]).err
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(onnx_cuda, "is_installed", lambda: False)
    gpu.cuda.fail = lambda name: cudaError_t.cudaErrorNoDevice
    message = cli("predict", stored_bundle, pictures[0]).err
    assert "Warning: tensorrt-rtx is installed but cannot run. No NVIDIA GPU" in message
    assert "Using the backend onnx-cpu" in message


def test_onnx_cuda_never_falls_back_to_the_cpu(gpu, stored_bundle):
    gpu.ort.provider = "CPUExecutionProvider"
    with pytest.raises(CzslError, match="would run on the CPU"):
        Predictor(stored_bundle, "onnx-cuda")


def test_onnx_cuda_recognises_the_clash_of_packages(stored_bundle, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(onnx_cuda, "is_installed", lambda: True)
    with pytest.raises(
        CzslError, match=r"installed over onnxruntime-gpu.*pip uninstall -y onnxruntime onnxruntime-gpu"
    ):
        Predictor(stored_bundle, "onnx-cuda")


def test_onnx_cuda_uploads_the_matrices_once_and_keeps_a_graph_for_each_size(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "onnx-cuda") as predictor:
        uploads = gpu.ort.uploads
        predictor.predict(pictures[:19], batch_size=19)
    assert gpu.ort.uploads == uploads
    assert gpu.ort.graphs == {"1", "4", "8"}


def test_onnx_cuda_is_checked_before_it_serves(gpu, stored_bundle):
    gpu.ort.corrupt = lambda value: value.update_inplace(value.numpy() * 2)
    with pytest.raises(CheckFailed, match="onnx-cuda does not give"):
        Predictor(stored_bundle, "onnx-cuda")


def test_rtx_builds_for_other_cards_on_a_gpu_that_it_does_not_support(gpu, stored_bundle):
    gpu.cuda.minor = 7
    with pytest.raises(CzslError, match="does not support the Stand-in GPU"):
        Predictor(stored_bundle, "tensorrt-rtx")
    assert build(stored_bundle, "tensorrt-rtx").gpu is None


def test_one_entry_in_the_table_adds_a_backend(cli, stored_bundle, pictures, monkeypatch):
    class Custom(OnnxCpu):
        name = "custom"

    spec = registry.BackendSpec(
        name="custom",
        on_gpu=False,
        int8_form=None,
        is_installed=lambda: True,
        probe=lambda: None,
        open=lambda bundle, engine: Custom(bundle),
    )
    monkeypatch.setattr(registry, "_SPECS", (spec, *registry._SPECS))
    for name in ("custom", "auto"):
        with Predictor(stored_bundle, name) as predictor:
            assert predictor.backend == "custom"
            assert len(predictor.predict(pictures[:2])) == 2
    assert cli("verify", stored_bundle, "--backend", "custom").status == 0
