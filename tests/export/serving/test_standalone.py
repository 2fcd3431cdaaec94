import configparser
import dataclasses
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from PIL import Image

from czsl_core import CheckFailed, CzslError
from czsl_export import export_standalone, relabel
from czsl_export.graph import single_file
from czsl_runtime import EngineOptions, Predictor
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import Bundle
from czsl_runtime.frame_size import FrameSize
from tests.support.files import contents
from tests.support.triton_schema import triton_schema


def predictions_and_pixels(bundle, pictures):
    with Predictor(bundle, "onnx-cpu") as predictor:
        predictions = predictor.predict(pictures[:7])
    preprocessing = Bundle.open(bundle).manifest.framing
    return predictions, np.stack([preprocessing.load(path) for path in pictures[:7]])


def run(graph, inputs):
    session = onnxruntime.InferenceSession(graph.read_bytes())  # from bytes, so that no other file can be read
    names = [value.name for value in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, inputs), strict=True))
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    return outputs, metadata


def builds(graph):
    trt = TensorRT.load("tensorrt-rtx", needs_gpu=False)
    return build_plan(trt, graph, EngineOptions(max_batch=4), graph.with_name("timings")).startswith(b"vtrt")


@pytest.mark.parametrize(("tower", "precision"), [("resnet", "fp32"), ("clip", "fp16")])
def test_a_single_file_predicts_as_the_bundle_does_and_builds(cli, bundles, runs, pictures, tmp_path, tower, precision):
    file = tmp_path / "model.onnx"
    assert cli("export", runs(tower), "--out", file, "--single-file", "--precision", precision).status == 0
    assert list(tmp_path.iterdir()) == [file]
    onnx.checker.check_model(file, full_check=True)
    predictions, pixels = predictions_and_pixels(bundles(tower, precision), pictures)
    outputs, metadata = run(file, {"pixels": pixels})
    for row, prediction in enumerate(predictions):
        named = [(metadata["states"][s], metadata["objects"][o]) for s, o in outputs["pairs"][row, :5]]
        assert named == [(pair.state, pair.object) for pair in prediction]
        assert outputs["scores"][row, :5] == pytest.approx([pair.score for pair in prediction], abs=1e-3)
        assert outputs["confidences"][row, :5] == pytest.approx([pair.confidence for pair in prediction], abs=1e-3)
        assert outputs["objects"][row].max() == pytest.approx(prediction.object.confidence, abs=1e-3)
    assert metadata["framing"]["size"] == pixels.shape[1]
    assert builds(file)


@pytest.mark.parametrize("form", ["fp16", "int8", "shortlist"])
def test_int8_and_compact_scorers_join_and_build(bundles, runs, tmp_path, form):
    bundle = bundles("clip", "int8", backend="tensorrt")
    scorer = Bundle.open(bundle).scorer
    pairs = [scorer.vocabulary.name(pair) for pair in scorer.pairs]
    relabel(bundle, runs("clip"), pairs, tmp_path / "b", scorer=form)
    assert builds(*export_standalone(tmp_path / "b", tmp_path / "model.onnx"))


def test_an_uncalibrated_bundle_gives_no_confidences(stored_bundle, pictures, tmp_path):
    (file,) = export_standalone(stored_bundle, tmp_path / "model.onnx")
    _, pixels = predictions_and_pixels(stored_bundle, pictures)
    outputs, _ = run(file, {"pixels": pixels})
    assert list(outputs) == ["pairs", "scores"]


def test_a_wrong_graph_is_not_written(confident_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(single_file, "_confidences", lambda op, _, scores, top_k: op("Softmax", scores, axis=1))
    with pytest.raises(CheckFailed, match="confidences are not the bundle's"):
        export_standalone(confident_bundle, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["confident", "bundle-format-1-relabelled"])
def test_tritons_own_schema_reads_the_config_and_it_fits_the_graph(
    cli, confident_bundle, stored_bundle, tmp_path, name
):
    schema = triton_schema()
    bundle = confident_bundle if name == "confident" else stored_bundle.with_name(name)
    assert cli("export", bundle, "--out", tmp_path, "--triton", "--name", "shapes").status == 0
    config = text_format.Parse((tmp_path / "shapes/config.pbtxt").read_text(), schema["ModelConfig"]())
    assert config.name == "shapes"
    assert config.backend == "onnxruntime"
    assert config.HasField("dynamic_batching")
    groups_on_cpu = [group.kind == group.KIND_CPU for group in config.instance_group]
    assert groups_on_cpu == ([] if name == "confident" else [True])
    assert ("cudnn_conv_algo_search" in config.parameters) == (name == "confident")
    assert [sample.batch_size for sample in config.model_warmup] == [1, config.max_batch_size]
    assert all(sample.inputs["pixels"].dims == config.input[0].dims for sample in config.model_warmup)
    types = {"TYPE_UINT8": "uint8", "TYPE_FP32": "float32", "TYPE_INT32": "int32"}

    def declared(tensors):
        return {
            t.name: (types[schema["DataType"].Name(t.data_type)], (config.max_batch_size, *t.dims)) for t in tensors
        }

    inputs = {name: np.zeros(shape, dtype) for name, (dtype, shape) in declared(config.input).items()}
    outputs, metadata = run(tmp_path / "shapes/1/model.onnx", inputs)
    assert declared(config.output) == {name: (value.dtype.name, value.shape) for name, value in outputs.items()}
    labelled = {o.name: (tmp_path / "shapes" / o.label_filename) for o in config.output if o.label_filename}
    assert {name: file.read_text().splitlines() for name, file in labelled.items()} == {
        kind: metadata[kind] for kind in ("states", "objects")
    }


def test_tritons_tensorrt_form_takes_frames_and_names_the_engine_that_it_says_to_build(cli, confident_bundle, tmp_path):
    assert cli("export", confident_bundle, "--out", tmp_path, "--triton-plan", "--frame-size", "160x120").status == 0
    text = (tmp_path / "czsl/config.pbtxt").read_text()
    config = text_format.Parse(text, triton_schema()["ModelConfig"]())
    assert config.platform == "tensorrt_plan"
    assert (config.input[0].name, config.input[0].dims) == ("frames", [120, 160, 3])
    assert f"--saveEngine=1/{config.default_model_filename} " in text
    assert f"--maxShapes=frames:{config.max_batch_size}x120x160x3" in text
    assert builds(tmp_path / "czsl/1/model.onnx")


def test_a_single_file_resizes_its_bundles_frames(stored_bundle, frames, tmp_path):
    bundle = Bundle.open(stored_bundle)
    (tmp_path / "framed").mkdir()
    bundle.copy_with_manifest(tmp_path / "framed", dataclasses.replace(bundle.manifest, frame_size=FrameSize(160, 120)))
    (file,) = export_standalone(tmp_path / "framed", tmp_path / "model.onnx")
    outputs, _ = run(file, {"frames": np.stack(frames)})
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        # The height first, as the graph does. This tiny model is moved by where the rounding falls.
        short = [Image.fromarray(frame).resize((160, 64)).resize((64, 64)) for frame in frames]
        expected = [answer[0].score for answer in predictor.predict(short)]
    assert list(outputs) == ["pairs", "scores"]
    assert outputs["scores"][:, 0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("target", ["single-file", "deepstream"])
def test_every_node_has_a_name_of_its_own_as_onnxruntime_1_19_needs(confident_bundle, tmp_path, target):
    out = tmp_path / "model.onnx" if target == "single-file" else tmp_path / "out"
    frame_size = (160, 120) if target == "single-file" else None
    model, *_ = export_standalone(confident_bundle, out, target, frame_size=frame_size)
    names = [node.name for node in onnx.load(model).graph.node]
    assert all(names)
    assert len(set(names)) == len(names)


def test_a_triton_plan_in_int8_is_quantized_for_tensorrt(cli, runs, shapes, tmp_path):
    result = cli("export", runs("resnet"), "--out", tmp_path, "--triton-plan", "--precision", "int8", "--data", shapes)
    assert result.status == 0, result.err
    (model,) = tmp_path.rglob("*.onnx")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(model).graph.node}


def test_deepstream_refuses_a_model_that_crops(bundles, tmp_path):
    with pytest.raises(CzslError, match="--resize squash"):
        export_standalone(bundles("clip"), tmp_path / "out", "deepstream")
    assert not (tmp_path / "out").exists()


def test_deepstream_gets_float_nchw_and_a_probability_for_each_label(confident_bundle, pictures, tmp_path):
    export_standalone(confident_bundle, tmp_path, "deepstream")
    predictions, pixels = predictions_and_pixels(confident_bundle, pictures)
    config = configparser.ConfigParser()
    config.read(tmp_path / "nvinfer.txt")
    assert config["property"]["secondary-reinfer-interval"] == "0"
    assert config["property"]["scaling-filter"] == "3"
    labels = [line.split(";") for line in (tmp_path / config["property"]["labelfile-path"]).read_text().splitlines()]
    outputs = run(tmp_path / "model.onnx", {"planes": pixels.transpose(0, 3, 1, 2).astype(np.float32)})[0]
    for kind, names, probabilities in zip(("state", "object"), labels, outputs.values(), strict=True):
        assert [names[i] for i in probabilities.argmax(axis=1)] == [
            getattr(prediction, kind).name for prediction in predictions
        ]
    assert builds(tmp_path / "model.onnx")


def test_nothing_is_replaced_unasked(cli, confident_bundle, tmp_path):
    bundle = shutil.copytree(confident_bundle, tmp_path / "b")
    (tmp_path / "mine.onnx").write_text("mine")
    before = contents(tmp_path)
    for flags, message in [
        (("--single-file", "--out", tmp_path / "mine.onnx"), "--force"),
        (("--single-file", "--out", bundle / "encoder.onnx", "--force"), "part of the bundle"),
        (("--single-file", "--out", tmp_path), "ends in .onnx"),
        (("--single-file", "--triton", "--out", tmp_path), "Choose one of"),
        (("--deepstream", "--out", tmp_path, "--frame-size", "64x64"), "Leave out --frame-size"),
        (("--single-file", "--out", tmp_path / "big.onnx", "--frame-size", "8192x8192"), "Lower --frame-size"),
        (("--triton", "--out", tmp_path, "--name", "../up"), "only letters"),
        (("--triton", "--out", tmp_path, "--precision", "fp16"), "--precision is settled"),
    ]:
        result = cli("export", bundle, *flags)
        assert result.status == 2, result.err
        assert message in result.err
    assert contents(tmp_path) == before


def test_a_model_past_the_size_of_one_file_is_refused(stored_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(single_file, "_MOST_BYTES", 1000)
    with pytest.raises(CzslError, match="cannot pass 2 GiB"):
        export_standalone(stored_bundle, tmp_path / "model.onnx")
