import dataclasses
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from czsl import evaluate, verify
from czsl_core import CheckFailed
from czsl_export import bundle_writer, export
from czsl_export.graph.encoder import encoder_graph
from czsl_export.quantization import fp16
from czsl_runtime import Predictor, build
from czsl_runtime.bundle import Bundle, write_arrays
from czsl_runtime.calibration import calibrate
from czsl_runtime.selfcheck import query_errors
from czsl_runtime.session import Session
from czsl_train import train
from czsl_train.model import Model
from czsl_train.run import Run
from tests.support.files import contents
from tests.support.towers import save_hugging_face_vit


@pytest.mark.parametrize("tower", ["resnet", "clip"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bundle_agrees_with_its_run(bundles, runs, shapes, tower, precision):
    result = verify(bundles(tower, precision), run=runs(tower), data=shapes, backend="onnx-cpu")
    assert result.passed
    assert result.parity.photos == 36
    assert result.parity.median_query_error < (1e-4 if precision == "fp32" else 2e-2)


def test_a_transformers_vit_exports_and_builds(shapes, config, tmp_path):
    backbone = save_hugging_face_vit(tmp_path / "vit")
    train(shapes, tmp_path / "run", dataclasses.replace(config, backbone=str(backbone)))
    assert export(tmp_path / "run", tmp_path / "bundle", precision="fp16").parity.median_query_error < 2e-2
    operators = {node.op_type for node in onnx.load(tmp_path / "bundle" / "encoder.onnx").graph.node}
    assert not operators & {"IsNaN", "Where"}  # a mask, with which TensorRT cannot build DINOv2 in fp16
    assert not build(tmp_path / "bundle", "tensorrt-rtx").cached


def test_a_vits_batch_is_not_baked_in(bundles, pictures):
    scores = []
    with Predictor(bundles("clip"), "onnx-cpu") as predictor:
        for batch_size in (1, 3, 17):
            predictions = predictor.predict(pictures, batch_size=batch_size)
            scores.append([pair.score for prediction in predictions for pair in prediction])
    assert np.ptp(scores, axis=0).max() < 1e-3


def test_the_encoder_does_not_depend_on_the_label_set(bundles):
    open_world = Bundle.open(bundles(world="open"))
    closed_world = Bundle.open(bundles(world="closed"))
    assert open_world.checksums["encoder.onnx"] == closed_world.checksums["encoder.onnx"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bundle_holds_no_path_and_no_photo(bundles, runs, precision):
    photo = Run.open(runs("clip")).validation().pixels[0].tobytes()
    for data in contents(bundles("clip", precision)).values():
        for private in (str(runs("clip").parents[1]).encode(), b"site-packages", b"czsl_train/", photo):
            assert private not in data


def test_the_bias_is_calibrated_on_validation(bundles, runs, shapes):
    bundle = Bundle.open(bundles())
    validation = Run.open(runs("resnet")).validation()
    point = bundle.manifest.calibration.validation
    sweep = bundle.scorer.sweep(validation.queries, validation.labels)
    assert bundle.manifest.calibration.uncalibrated is None
    assert sweep.curve().at(bundle.scorer.bias) == point
    assert point.hm >= sweep.metrics().best_hm > 0
    # The run's queries come from fp16 tokens, so from image files one of the 24 seen or 12 unseen photos may flip.
    deployed = evaluate(bundles(), shapes, split="val", world="open", backend="onnx-cpu").deployed
    assert deployed.bias == point.bias
    assert round(24 * abs(deployed.seen - point.seen) + 12 * abs(deployed.unseen - point.unseen)) <= 1


@pytest.mark.parametrize(
    ("precision", "scorer", "calibrated_forms"),
    [
        ("fp32", "dense", ["dense"]),
        ("fp16", "dense", ["dense"]),
        # Compression and int8 shift the scores, so each needs one calibration of its own.
        ("fp32", "int8", ["dense", "int8"]),
        ("int8", "dense", ["dense", "dense"]),
    ],
)
def test_an_export_opens_its_bundle_once_and_repeats_no_calibration(
    runs, shapes, tmp_path, precision, scorer, calibrated_forms
):
    run = runs("resnet")
    counted = mock.Mock(wraps=calibrate)
    with (
        mock.patch.object(Bundle, "open", wraps=Bundle.open) as open_bundle,
        mock.patch.object(Session, "of", wraps=Session.of) as open_session,
        mock.patch("czsl_export.inference.deployment.calibrate", counted),
        mock.patch("czsl_export.bundle_writer.calibrate", counted),
    ):
        manifest = export(run, tmp_path / "bundle", precision=precision, scorer=scorer, data=shapes)
    assert open_bundle.call_count == 1
    assert open_session.call_count == 1
    assert [call.args[0].form for call in counted.call_args_list] == calibrated_forms
    assert manifest.parity is not None
    assert manifest == Bundle.open(tmp_path / "bundle").manifest


def test_an_export_checks_the_matrices_that_it_wrote(runs, tmp_path, monkeypatch):
    def write_reversed_pairs(folder, scorer, expected):
        matrices = {**scorer.matrices, "pairs": scorer.matrices["pairs"][::-1]}
        write_arrays(folder, dataclasses.replace(scorer, matrices=matrices), expected)

    monkeypatch.setattr(bundle_writer, "write_arrays", write_reversed_pairs)
    with pytest.raises(CheckFailed, match="matrices"):
        export(runs("resnet"), tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == []


def test_fp16_keeps_norms_softmax_and_heads_in_fp32(shapes, clip_config, tmp_path):
    # Validation might otherwise choose a head weight of 0, which leaves the heads out of the graph.
    train(shapes, tmp_path / "run", clip_config.updated({"head_weight": 1.0, "epochs": 1}))
    export(tmp_path / "run", tmp_path / "bundle", precision="fp16")
    model = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "bundle" / "encoder.onnx"), check_type=True)
    types = {v.name: v.type.tensor_type.elem_type for v in [*model.graph.value_info, *model.graph.output]}

    def produced(op):
        return {onnx.TensorProto.DataType.Name(types[n.output[0]]) for n in model.graph.node if n.op_type == op}

    assert produced("Conv") == {"FLOAT16"}
    assert produced("MatMul") == {"FLOAT16", "FLOAT"}
    assert produced("LayerNormalization") == produced("Softmax") == produced("Sqrt") == {"FLOAT"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp16_leaves_overflowing_layers_in_fp32(runs, tmp_path, monkeypatch):
    """ONNX's reference evaluator really computes in fp16, which ONNX Runtime on a CPU does not."""
    run = Run.open(runs("clip"))
    model = Model.load(run)
    pixels = run.validation().pixels[:3]
    mlp = model.tower.network.transformer.resblocks[0].mlp
    mlp.c_fc.weight *= 1e3
    mlp.c_proj.weight *= 1e3

    def convert():
        encoder = encoder_graph(model)
        kept = fp16.convert_to_fp16(encoder, pixels)
        encoder.save(tmp_path / "encoder.onnx")
        (queries,) = ReferenceEvaluator(onnx.load(tmp_path / "encoder.onnx")).run(None, {"pixels": pixels})
        return kept, np.median(query_errors(queries, model.encode(pixels)))

    kept, error = convert()
    assert any("resblocks.0.mlp.c_proj" in name for name in kept)
    assert not any("resblocks.0.attn" in name for name in kept)
    assert error < 0.05
    monkeypatch.setattr(fp16, "OVERFLOW_LIMIT", np.inf)
    assert np.isnan(convert()[1])


def test_large_weights_go_to_a_second_file(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("czsl_export.graph.encoder._SINGLE_FILE_BYTES", 0)
    export(runs("resnet"), tmp_path / "bundle")
    moved = (tmp_path / "bundle").rename(tmp_path / "moved")
    assert "encoder.onnx.data" in Bundle.open(moved).checksums
    assert verify(moved, backend="onnx-cpu").passed


def test_a_wrong_export_is_refused_and_the_old_bundle_stays(runs, bundles, tmp_path, monkeypatch):
    def wrong_graph(model):
        other = Model.load(Run.open(runs("resnet")))
        other.tower.mean += 30
        return encoder_graph(other)

    shutil.copytree(bundles(), tmp_path / "bundle")
    before = contents(tmp_path)
    monkeypatch.setattr(bundle_writer, "encoder_graph", wrong_graph)
    with pytest.raises(CheckFailed, match="disagrees with its run"):
        export(runs("resnet"), tmp_path / "bundle", force=True)
    assert contents(tmp_path) == before
