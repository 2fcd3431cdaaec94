"""The GPU parts of bench, doctor and gpu-check, on mocks of the GPU libraries."""

import functools
import json
import os

import open_clip
import pytest

from benchmarks.scripts import gpu_baselines, gpu_check
from czsl import bench, doctor
from czsl_benchmarks.speed import latency
from czsl_benchmarks.system import jetson
from czsl_core import CzslError
from czsl_core.data.synthetic import draw_dataset
from czsl_core.isolation import isolated
from czsl_runtime import Predictor
from tests.support.towers import TINY_CLIP


@pytest.fixture
def no_cold_start(monkeypatch):
    """A new process would not have the mocks."""
    monkeypatch.setattr(latency, "_cold_start", lambda *_: 1.0)


def make_jetson(root, monkeypatch, rails):
    sensors = root / "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon2"
    files = {root / "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0"}
    files[root / "nvpmodel"] = "#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0"
    for channel, label in enumerate(rails, start=1):
        files[sensors / f"in{channel}_label"] = label
        files[sensors / f"in{channel}_input"] = "5000"
        files[sensors / f"curr{channel}_input"] = str(1000 * channel)
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (root / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", f"{root}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(jetson, "ROOT", root)


def test_bench_reports_trtexecs_stages(gpu, no_cold_start, cli, stored_bundle):
    result = bench(stored_bundle, backend="tensorrt", batch_sizes=[1, 20], seconds=0.01)
    # On the mock's clock a copy takes 0.25 and an engine 1.
    stages = {name: stage.median for name, stage in result.batches[0].gpu.items() if name != "enqueue"}
    assert stages == {"upload": 0.25, "compute": 2.25, "download": 0.5, "latency": 3.0}
    assert result.batches[1].gpu is None
    assert result.conditions == {"transfers": True, "cuda_graph": True, "spin_wait": True}
    assert result.gpu_memory_mb > 0.1
    assert result.batches[0].millijoules_per_image is None
    assert result.machine.jetson is None
    shown = cli("bench", stored_bundle, "--seconds", 0.01).out
    for text in ("Stand-in GPU", "GPU compute", "1080p", "Cold start", "Resize", "p99"):
        assert text in shown


def test_benchs_conditions_are_what_the_backend_did(gpu, no_cold_start, stored_bundle):
    conditions = bench(stored_bundle, backend="tensorrt", batch_sizes=[1], seconds=0.01).conditions
    assert conditions["cuda_graph"] == ("cudaGraphLaunch" in gpu.cuda.calls)
    assert conditions["transfers"] == (
        gpu.cuda.calls.count("cudaMemcpyAsync") > 2 * gpu.cuda.calls.count("cudaGraphLaunch")
    )
    conditions = bench(stored_bundle, backend="onnx-cuda", batch_sizes=[1], seconds=0.01).conditions
    assert conditions["cuda_graph"] == bool(gpu.ort.graphs)
    assert conditions["spin_wait"] is None


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        (["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"], 5),
        (["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], 30),
        (["VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"], 30),
        (["OTHER"], None),
    ],
)
def test_on_a_jetson_bench_adds_power_mode_and_energy(
    no_cold_start, stored_bundle, tmp_path, monkeypatch, rails, watts
):
    make_jetson(tmp_path, monkeypatch, rails)
    result = bench(stored_bundle, backend="onnx-cpu", batch_sizes=[2], seconds=0.01)
    (batch,) = result.batches
    assert result.machine.jetson.power_mode == "15W"
    if watts is None:
        assert batch.millijoules_per_image is None
    else:
        assert batch.millijoules_per_image == pytest.approx(1000 * watts / batch.images_per_second)


def test_doctor_gives_a_command_for_each_backend_that_fails(no_gpu, cli, stored_bundle):
    result = cli("doctor", stored_bundle, "--json")
    findings = {finding["name"]: finding for finding in result.json["backends"]}
    assert result.status == 0
    assert findings.pop("onnx-cpu")["detail"] == "It gives the bundle's expected outputs."
    assert len(findings) == 3
    for finding in findings.values():
        assert not finding["works"]
        assert "pip install" in finding["detail"] or "sudo" in finding["detail"]


def test_doctor_finds_a_backend_that_computes_wrongly(gpu, cli, stored_bundle):
    gpu.rtx.corrupt = lambda name, array: array * 2 if name == "queries" else array
    assert [finding.works for finding in doctor(stored_bundle).backends] == [True, False, True, True]
    assert "Stand-in GPU" in cli("doctor").out


def test_doctor_times_each_backend_and_saves_a_report_without_labels(gpu, no_cold_start, cli, stored_bundle, tmp_path):
    gpu.rtx.corrupt = lambda name, array: array * 2 if name == "queries" else array
    out = tmp_path / "board.json"
    arguments = ("doctor", stored_bundle, "--out", out, "--seconds", 0.01)
    assert "From a 1080p frame" in cli(*arguments).out
    report = json.loads(out.read_text())
    assert [finding["benchmark"] is not None for finding in report["backends"]] == [True, False, True, True]
    assert [check["name"] for check in report["backends"][1]["checks"] if not check["passed"]] == ["encoder"]
    tensorrt, _, onnx_cuda, cpu = (finding["bare_encoder"] for finding in report["backends"])
    assert (tensorrt["latency"]["median"], tensorrt["layers"], tensorrt["fused_attention"]) == (1.25, 2, 1)
    assert (onnx_cuda["layers"] > 20, onnx_cuda["fused_attention"], cpu) == (True, 0, None)
    assert '"star"' not in out.read_text()
    assert "--force" in cli(*arguments).err
    assert "Give doctor a bundle" in cli("doctor", "--out", tmp_path / "other.json").err


def test_isolation_survives_a_crash_and_passes_errors_on():
    assert isolated(os.getpid) != os.getpid()
    with pytest.raises(CzslError, match="crashed with status 9"):
        isolated(os._exit, 9)
    with pytest.raises(CzslError, match="nowhere does not exist"):
        isolated(Predictor, "nowhere")


def test_gpu_check_measures_every_backend_and_records_failures(gpu, no_cold_start, capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", TINY_CLIP)
    monkeypatch.setattr(gpu_check, "draw_dataset", functools.partial(draw_dataset, train=2, held_out=1))
    monkeypatch.setattr(gpu_baselines.time_gpu_eager, "__defaults__", ("cpu",))
    gpu.rtx.corrupt = lambda name, array: array * 2 if name == "queries" else array
    status = gpu_check.main(["--out", str(tmp_path), "--architecture", "tiny", "--seconds", "0.01"])
    stored = json.loads((tmp_path / "stand-in-gpu-tiny.json").read_text())
    assert status == 1
    assert list(stored["errors"]) == ["tensorrt-rtx fp32", "tensorrt-rtx fp16", "tensorrt-rtx int8"]
    assert len(stored["baselines"]) == 4
    variants = [(row["backend"], row["precision"], row["compute_over_plain_engine"]) for row in stored["variants"]]
    assert variants == [
        ("tensorrt", "fp32", 2.25 / 1.25),
        ("onnx-cuda", "fp32", None),
        ("tensorrt", "fp16", 2.25 / 1.25),
        ("onnx-cuda", "fp16", None),
        ("tensorrt", "int8", 2.25 / 1.25),
    ]
    assert "1.80, missed" in capsys.readouterr().out


def test_gpu_check_without_a_gpu_writes_nothing(no_gpu, tmp_path):
    assert gpu_check.main(["--out", str(tmp_path)]) == 2
    assert list(tmp_path.iterdir()) == []
