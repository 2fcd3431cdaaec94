import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers
from onnx import numpy_helper

from czsl_benchmarks import verify
from czsl_core import CzslError
from czsl_export import export
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import add_constant
from czsl_export.graph.trace import IR_VERSION, OPSET
from czsl_export.quantization.int8 import convert_to_int8, sensitivity, smoothquant
from czsl_export.quantization.int8.scheme import GRIDS
from czsl_runtime import Predictor, build
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_train import train


def int8_weights(bundle):
    graph = onnx.load(bundle / "encoder.onnx").graph
    arrays = map(numpy_helper.to_array, graph.initializer)
    return [array for array in arrays if array.dtype == np.int8 and array.ndim > 1], graph


@pytest.mark.parametrize("tower", ["resnet", "clip"])
def test_the_cpu_form_follows_its_run_and_cannot_saturate(bundles, runs, shapes, tower):
    bundle = bundles(tower, "int8")
    manifest, (weights, graph) = Bundle.open(bundle).manifest, int8_weights(bundle)
    # CLIP's three projections are one matrix, of the fused attention.
    fused = sum(node.op_type == "QAttention" for node in graph.node)
    assert (len(weights) + 2 * fused, fused) == (manifest.int8.layers, {"resnet": 0, "clip": 2}[tower])
    assert 2 * 255 * max(int(np.abs(array).max()) for array in weights) < 2**15
    assert 1e-4 < manifest.parity.median_query_error < 0.1
    assert verify(bundle, run=runs(tower), data=shapes).passed


@pytest.mark.parametrize("tower", ["resnet", "clip"])
def test_the_tensorrt_form_is_symmetric_and_builds(bundles, tower):
    bundle = bundles(tower, "int8", backend="tensorrt")
    weights, graph = int8_weights(bundle)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zeros) > len(weights) >= 8
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert {node.domain for node in graph.node} == {""}
    assert Bundle.open(bundle).manifest.parity.median_query_error < 0.1
    assert build(bundle, "tensorrt-rtx").encoder.stat().st_size


def test_a_gpu_refuses_the_cpus_form_and_auto_says_so(bundles, gpu, caplog):
    bundle = bundles("resnet", "int8")
    with pytest.raises(CzslError, match="made for cpu"):
        Predictor(bundle, "tensorrt")
    with Predictor(bundle) as predictor:
        assert predictor.backend == "onnx-cpu"
    assert "made for cpu" in caplog.text


def test_int8_needs_photos_and_a_backend_that_has_it(runs, shapes, tmp_path):
    with pytest.raises(CzslError, match="--data"):
        export(runs("resnet"), tmp_path / "b", precision="int8")
    with pytest.raises(CzslError, match="no int8 kernels"):
        export(runs("resnet"), tmp_path / "b", precision="int8", data=shapes, backend="onnx-cuda")


def test_each_kernels_rounding_errors_cancel():
    weight = np.random.default_rng(0).normal(size=(8, 4, 3, 3)).astype(np.float32)
    integers, scales = GRIDS["cpu"].weights(weight, axis=0)
    errors = integers - weight / scales
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(2, 3))).max() <= 0.5 + 1e-4


def two_layers(channel_gains, token_gains):
    """Pixels [1, 16, 32] through a harmless layer, and through one whose input has the given outliers."""
    random, real = np.random.default_rng(0), ir.TensorType(ir.DataType.FLOAT)
    pixels = ir.Value(name="pixels", type=real, shape=ir.Shape([1, 16, 32]))
    graph = ir.Graph([pixels], [], nodes=[], opset_imports={"": OPSET}, name="layers")

    def node(op, name, value, constant):
        operand = (
            add_constant(graph, "c", constant.astype(np.float32)) if isinstance(constant, np.ndarray) else constant
        )
        graph.append(ir.node(op, [value, operand], outputs=[ir.Value(name=name, type=real)], name=name))
        return graph[-1].outputs[0]

    weight = random.normal(size=(32, 32))
    harmless = node("MatMul", "harmless", pixels, weight)
    skewed = node("Mul", "skewed", harmless, token_gains[:, None] * channel_gains)
    pooled = node("MatMul", "pooled", skewed, weight / channel_gains[:, None])
    graph.outputs.append(node("Mul", "queries", pooled, np.ones(32)))
    encoder = EncoderGraph(ir.Model(graph, ir_version=IR_VERSION), list(graph))
    photos = random.normal(size=(16, 16, 32)).astype(np.float32)

    def run():
        return cpu_session(ir.to_proto(encoder.model).SerializeToString()).run(None, {"pixels": photos[:1]})[0]

    exact, int8 = run(), convert_to_int8(encoder, photos, "cpu")[0]
    return int8, np.linalg.norm(run() - exact) / np.linalg.norm(exact)


def test_outlier_channels_are_smoothed(monkeypatch):
    gains = np.where(np.arange(32) == 3, 80.0, 1.0)
    int8, error = two_layers(gains, np.ones(16))
    assert (int8.layers, int8.float_layers) == (2, ())
    assert error < 0.05
    monkeypatch.setattr(smoothquant, "_STRENGTHS", (0.0,))
    assert two_layers(gains, np.ones(16))[0].float_layers == ("pooled",)


def test_a_layer_with_huge_tokens_stays_in_float():
    int8, error = two_layers(np.ones(32), np.where(np.arange(16) == 5, 200.0, 1.0))
    assert (int8.layers, int8.float_layers) == (1, ("pooled",))
    assert error < 0.05


def test_layers_stay_in_float_while_the_queries_move_too_much(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MOST_FLOAT_WORK", 0.5)
    rounded, large = two_layers(np.ones(32), np.ones(16))
    monkeypatch.setattr(sensitivity, "_WANTED_ERROR", 1e-3)
    spared, small = two_layers(np.ones(32), np.ones(16))
    assert (rounded.layers, spared.layers) == (2, 1)
    assert small < 0.85 * large


def test_dinov2s_layer_scales_are_folded_and_its_gelu_can_be_fused(config, shapes, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(layerscale_value=0.3, **sizes)).save_pretrained(tmp_path / "v")
    (tmp_path / "v" / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1]}')
    train(shapes, tmp_path / "run", config.updated({"backbone": str(tmp_path / "v"), "image_size": 32, "epochs": 1}))
    assert export(tmp_path / "run", tmp_path / "b").parity.median_query_error < 1e-4
    assert not [t for t in onnx.load(tmp_path / "b" / "encoder.onnx").graph.initializer if "lambda" in t.name]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "b" / "encoder.onnx", options)
    assert "Erf" not in {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
