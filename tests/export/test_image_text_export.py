"""Each family of image-text backbone through export and TensorRT."""

import onnx
import onnxruntime
import pytest

from czsl_export import export
from czsl_runtime import build
from czsl_train import train
from tests.support.cuda_operators import assert_runs_on_every_gpu_runtime
from tests.support.image_text import save_open_clip, save_transformers


@pytest.fixture
def trained(clip_config, shapes, tmp_path):
    def run(save, family, head_weight=1.0):
        settings = {"backbone": str(save(tmp_path / "model", family)), "epochs": 1, "head_weight": head_weight}
        train(shapes, tmp_path / "run", clip_config.updated(settings))
        return tmp_path / "run"

    return run


@pytest.mark.parametrize(
    ("save", "family"),
    [
        (save_transformers, "siglip"),
        (save_transformers, "clip"),
        (save_open_clip, "siglip"),
        (save_open_clip, "pe-core"),
        (save_open_clip, "convnext"),
    ],
)
def test_it_exports_in_fp16_and_builds(trained, tmp_path, save, family):
    assert export(trained(save, family), tmp_path / "b", precision="fp16").parity.median_query_error < 2e-2
    assert_runs_on_every_gpu_runtime(tmp_path / "b")
    assert not build(tmp_path / "b", "tensorrt-rtx").cached


def test_mobileclip_is_folded_and_exports_in_fp16(trained, tmp_path):
    assert export(trained(save_open_clip, "mobileclip"), tmp_path / "b", precision="fp16").parity.top1_agreement > 0.8
    assert_runs_on_every_gpu_runtime(tmp_path / "b")
    graph = onnx.load(tmp_path / "b" / "encoder.onnx").graph
    assert any("reparam_conv" in tensor.name for tensor in graph.initializer)
    assert not any("conv_scale" in tensor.name for tensor in graph.initializer)
    assert not build(tmp_path / "b", "tensorrt-rtx").cached


def test_siglip_in_int8_has_fused_attention_and_no_heads_that_were_weighted_out(trained, shapes, tmp_path):
    run = trained(save_transformers, "siglip", head_weight=0.0)
    assert export(run, tmp_path / "b", precision="int8", data=shapes).int8.layers >= 20
    operators = [node.op_type for node in onnx.load(tmp_path / "b" / "encoder.onnx").graph.node]
    assert operators.count("QAttention") >= 3
    assert "GreaterOrEqual" not in operators  # which chooses the experts


def test_siglip_in_int8_builds(trained, shapes, tmp_path):
    export(trained(save_transformers, "siglip"), tmp_path / "b", precision="int8", backend="tensorrt-rtx", data=shapes)
    assert not build(tmp_path / "b", "tensorrt-rtx").cached


def test_siglips_gelu_is_fused(trained, tmp_path):
    export(trained(save_transformers, "siglip"), tmp_path / "b")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "b" / "encoder.onnx", options)
    assert "Tanh" not in {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
