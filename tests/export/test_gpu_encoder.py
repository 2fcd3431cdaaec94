"""A bundle that is made with no flags has an encoder for a CPU and one for a GPU."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import czsl
from czsl_export import bundle_writer
from czsl_runtime import Predictor, build
from czsl_runtime.bundle import ENCODER, GPU_ENCODER, Bundle
from tests.support.cuda_operators import assert_runs_on_every_gpu_runtime
from tests.support.triton_schema import triton_schema


@pytest.fixture(scope="module")
def default(runs, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default") / "bundle"
    czsl.export(runs("clip"), folder, data=shapes)
    return folder


def kind(path):
    graph = onnx.load(path).graph
    is_fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)
    has_convolutions = sum(node.op_type == "Conv" for node in graph.node) > 1
    return "fp16" if is_fp16 else "fp32", "convolutions" if has_convolutions else "plain"


CPU = ("fp32", "convolutions")
GPU = ("fp16", "plain")


def test_each_encoder_suits_its_processor_and_has_its_parity(default, cli):
    assert (kind(default / ENCODER), kind(default / GPU_ENCODER)) == (CPU, GPU)
    manifest = Bundle.open(default).manifest
    assert manifest.parity.median_query_error < 1e-4 < manifest.gpu_encoder.parity.median_query_error < 0.05
    assert manifest.gpu_encoder.parity.photos == 36
    assert "fp32 on a CPU, and on a GPU fp16" in cli("inspect", default).out
    assert_runs_on_every_gpu_runtime(default)


@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
def test_a_gpu_runs_its_own_encoder_with_no_warning(gpu, default, runs, shapes, backend, caplog):
    result = czsl.verify(default, run=runs("clip"), data=shapes, backend=backend)
    assert result.passed
    assert result.parity.median_query_error > 1e-4
    Predictor(default, backend).close()
    assert not [record for record in caplog.records if record.name == "czsl" and record.levelno >= logging.WARNING]


def test_build_takes_the_gpus_encoder(gpu, default):
    build(default, "tensorrt")
    assert [Path(each.path).name for each in gpu.trt.builds] == [GPU_ENCODER, "scorer.onnx"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"backend": "onnx-cpu"}, CPU),
        ({"backend": "tensorrt"}, GPU),
        ({"precision": "fp32"}, CPU),
        ({"precision": "fp32", "backend": "onnx-cuda"}, ("fp32", "plain")),
    ],
)
def test_a_backend_or_a_precision_gives_one_encoder(runs, tmp_path, options, expected):
    czsl.export(runs("clip"), tmp_path / "bundle", **options)
    assert [kind(path) for path in (tmp_path / "bundle").glob("encoder*")] == [expected]


def test_a_model_that_fp16_spoils_gets_fp32_on_a_gpu(runs, tmp_path, monkeypatch, caplog):
    def spoil(encoder, photos):
        weight = max(encoder.model.graph.initializers.values(), key=lambda value: value.const_value.size)
        weight.const_value = type(weight.const_value)(weight.const_value.numpy() * np.float32("nan"), name=weight.name)
        return ()

    monkeypatch.setattr(bundle_writer, "convert_to_fp16", spoil)
    assert czsl.export(runs("clip"), tmp_path / "bundle").gpu_encoder.precision == "fp32"
    assert kind(tmp_path / "bundle" / GPU_ENCODER) == ("fp32", "plain")
    assert "GPUs get an fp32 encoder" in caplog.text


def test_relabelling_keeps_both_encoders(gpu, default, runs, tmp_path):
    czsl.relabel(default, runs("clip"), [("red", "star"), ("blue", "ring")], tmp_path / "fewer")
    assert (tmp_path / "fewer" / GPU_ENCODER).read_bytes() == (default / GPU_ENCODER).read_bytes()
    assert czsl.verify(tmp_path / "fewer", backend="tensorrt").passed


def test_an_optimized_int8_bundle_runs_on_a_gpu_in_fp16(gpu, runs, shapes, tmp_path, monkeypatch):
    def int8_is_fastest(self, session):
        return 1.0, 1.0 + len(self.measurements)

    monkeypatch.setattr("czsl_export.search.measure.CandidateMeasurer._time", int8_is_fastest)
    result = czsl.optimize(runs("clip"), shapes, tmp_path / "fast", minutes=0, max_auc_drop=50)
    assert result.chosen == "as trained, int8"
    assert kind(tmp_path / "fast" / GPU_ENCODER) == GPU
    assert Bundle.open(tmp_path / "fast").manifest.gpu_encoder.parity.top1_agreement > 0.95
    czsl.relabel(tmp_path / "fast", runs("clip"), [("red", "star"), ("blue", "ring")], tmp_path / "fewer")
    for name in ("fast", "fewer"):
        verification = czsl.verify(tmp_path / name, backend="auto")
        assert (verification.passed, verification.backend) == (True, "tensorrt")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--triton"], [GPU, CPU]),
        (["--triton", "--backend", "onnx-cpu"], [CPU]),
        (["--triton", "--backend", "onnx-cuda"], [GPU]),
        (["--triton-plan"], [GPU]),
        (["--single-file"], [CPU]),
        (["--single-file", "--backend", "tensorrt"], [GPU]),
    ],
)
def test_each_serving_target_gets_the_encoders_that_it_runs(cli, default, tmp_path, flags, expected):
    out = tmp_path / "model.onnx" if "--single-file" in flags else tmp_path
    files = cli("export", default, "--out", out, *flags, "--json").json["files"]
    assert [kind(file) for file in sorted(files) if file.endswith(".onnx")] == expected


def test_triton_gives_gpus_their_file_and_keeps_no_stale_one(cli, default, tmp_path):
    """It looks a GPU's file up by "major.minor" (triton-inference-server/backend, src/backend_model_instance.cc)."""
    cli("export", default, "--out", tmp_path, "--triton")
    config = text_format.Parse((tmp_path / "czsl" / "config.pbtxt").read_text(), triton_schema()["ModelConfig"]())
    assert config.cc_model_filenames["8.7"] == config.cc_model_filenames["9.0"] == "model-gpu.onnx"
    cli("export", default, "--out", tmp_path, "--triton", "--backend", "onnx-cpu", "--force")
    assert [path.name for path in (tmp_path / "czsl" / "1").iterdir()] == ["model.onnx"]


def test_deepstream_gets_fp16_from_a_run(cli, runs, tmp_path):
    assert cli("export", runs("resnet"), "--out", tmp_path, "--deepstream").err.count("tensor cores") == 0
    assert kind(tmp_path / "model.onnx")[0] == "fp16"


def test_a_bundle_without_its_gpu_encoder_is_refused(default, tmp_path):
    bundle = Bundle.open(default)
    without = dataclasses.replace(bundle, checksums={k: v for k, v in bundle.checksums.items() if k != GPU_ENCODER})
    with pytest.raises(czsl.CzslError, match=f"has no {GPU_ENCODER}"):
        without.copy_with_manifest(tmp_path, bundle.manifest)
