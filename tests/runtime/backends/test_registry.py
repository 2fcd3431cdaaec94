import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest

from czsl_core import CheckFailed, CzslError
from czsl_runtime import EngineOptions, Predictor, build
from czsl_runtime.backends import cuda, onnx_cuda_loader, registry
from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import check_backend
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
        (cudaError_t.cudaErrorInsufficientDriver, 12060, r"uninstall -y tensorrt .*czsl-export\[tensorrt-cu12\]"),
        (cudaError_t.cudaErrorInsufficientDriver, 11040, "Upgrade it to one for CUDA 12"),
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
    monkeypatch.setattr(onnx_cuda_loader, "is_installed", lambda: False)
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
    monkeypatch.setattr(onnx_cuda_loader, "is_installed", lambda: True)
    with pytest.raises(
        CzslError, match=r"installed over onnxruntime-gpu.*pip uninstall -y onnxruntime onnxruntime-gpu"
    ):
        Predictor(stored_bundle, "onnx-cuda")


def test_onnx_cuda_uploads_the_matrices_once_and_keeps_a_graph_for_each_size(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "onnx-cuda") as predictor:
        uploads = gpu.ort.uploads
        assert gpu.ort.graphs == {"1", "2", "4", "8"}  # a later capture could be broken by any other thread
        predictor.predict(pictures[:19], batch_size=19)
    assert gpu.ort.uploads == uploads
    assert gpu.ort.graphs == {"1", "2", "4", "8"}


def test_onnx_cuda_is_checked_before_it_serves(gpu, stored_bundle):
    gpu.ort.corrupt = lambda value: value.update_inplace(value.numpy() * 2)
    with pytest.raises(CheckFailed, match="onnx-cuda does not give"):
        Predictor(stored_bundle, "onnx-cuda")


def test_an_onnxruntime_whose_graphs_go_stale_runs_without_them(gpu, stored_bundle, pictures, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.29.0")
    with Predictor(stored_bundle, "onnx-cuda") as predictor:
        assert len(predictor.predict(pictures[:9])) == 9
    assert gpu.ort.graphs == set()


def test_an_old_onnxruntime_warns_of_an_old_bundles_opset(gpu, cli, stored_bundle, pictures, monkeypatch):
    for version, warns in (("1.23.2", True), ("1.27.0", False)):
        monkeypatch.setattr(onnxruntime, "__version__", version)
        assert ("on the CPU" in cli("predict", stored_bundle, pictures[0], "--backend", "onnx-cuda").err) == warns


def test_the_self_check_notices_a_capture_that_a_later_one_damaged(gpu, stored_bundle, monkeypatch):
    backend = registry.open_backend(Bundle.open(stored_bundle), "onnx-cuda", checked=False)
    real_infer = backend.infer
    sizes = []

    def infer(frames, with_queries):
        gpu.ort.has_stale_captures = lambda: 1 in sizes
        outputs = real_infer(frames, with_queries)
        sizes.append(len(frames))
        return outputs

    monkeypatch.setattr(backend, "infer", infer)
    assert not all(check.passed for check in check_backend(Bundle.open(stored_bundle), backend))
    backend.close()


def test_when_capture_is_refused_onnx_cuda_says_so_and_runs(gpu, cli, stored_bundle, pictures):
    gpu.ort.has_every_kernel = False
    result = cli("predict", stored_bundle, pictures[0], "--backend", "onnx-cuda")
    assert result.status == 0
    assert "runs part of encoder.onnx on the CPU. It therefore runs without CUDA graphs" in result.err


@pytest.mark.parametrize(("backend", "warnings"), [("tensorrt", 1), ("onnx-cuda", 1), ("onnx-cpu", 0)])
def test_a_gpu_warns_once_that_fp32_is_slow(gpu, cli, stored_bundle, pictures, backend, warnings):
    assert cli("predict", stored_bundle, *pictures[:9], "--backend", backend).err.count("no tensor cores") == warnings


def test_a_tensorrt_for_another_cuda_gets_advice_by_the_driver(gpu, stored_bundle):
    gpu.trt.fail = lambda method: method == "start"
    with pytest.raises(CzslError, match=r"error: 35\. The driver is for CUDA 12\.6.*\[tensorrt-cu12\]"):
        Predictor(stored_bundle, "tensorrt")


@pytest.mark.parametrize(
    ("is_jetson", "missing", "too_new"),
    [(True, "--system-site-packages", r"\[jetpack6\]"), (False, "pip install tensorrt", r"\[tensorrt-cu12\]")],
)
def test_not_every_arm_machine_is_a_jetson(gpu, stored_bundle, tmp_path, monkeypatch, is_jetson, missing, too_new):
    monkeypatch.setattr(cuda, "JETSON_RELEASE_FILE", tmp_path if is_jetson else tmp_path / "absent")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    gpu.cuda.fail = lambda name: cudaError_t.cudaErrorInsufficientDriver if name == "cudaGetDeviceCount" else None
    with pytest.raises(CzslError, match=too_new):
        Predictor(stored_bundle, "tensorrt")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(CzslError, match=missing):
        Predictor(stored_bundle, "tensorrt")


@pytest.mark.parametrize("backend", registry.GPU_BACKENDS)
def test_a_second_gpu_serves_any_thread_and_leaves_its_device_as_it_was(gpu, stored_bundle, frames, backend):
    gpu.cuda.device_count = 2
    with Predictor(stored_bundle, backend, engine=EngineOptions(device=1)) as predictor, ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(predictor.predict, frames).result()) == len(frames)
        pool.submit(predictor.restrict, objects=["star"]).result()
        assert pool.submit(lambda: gpu.cuda.current_device).result() == gpu.cuda.current_device == 0
    builds = {build.device for build in gpu.trt.builds + gpu.rtx.builds}
    assert builds | gpu.ort.devices | set(gpu.cuda.device_of.values()) == {1}


def test_a_gpu_that_is_not_there_is_refused(gpu, stored_bundle):
    with pytest.raises(CzslError, match="There is no GPU 1"):
        Predictor(stored_bundle, "tensorrt", engine=EngineOptions(device=1))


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
