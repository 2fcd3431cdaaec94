import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers
from onnx import numpy_helper

from czsl import verify
from czsl_core import CzslError
from czsl_export import export
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import add_constant
from czsl_export.graph.opset import IR_VERSION, OPSET
from czsl_export.quantization.int8 import convert_to_int8, heads, sensitivity, smoothquant
from czsl_export.quantization.int8.scheme import SCHEMES
from czsl_runtime import Predictor, build
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_train import train


def load_encoder(bundle):
    return onnx.load(bundle / "encoder.onnx").graph


def int8_weights(graph):
    arrays = map(numpy_helper.to_array, graph.initializer)
    return [array for array in arrays if array.dtype == np.int8 and array.ndim > 1]


def largest_pair(weights):
    """Bound what x86 without VNNI adds in 16 bits: two neighbouring rows of a matrix, or any two of a convolution."""
    weights = weights.astype(int)
    if weights.ndim > 2:
        return 2 * np.abs(weights).max()
    return max(np.abs(weights[:-1:2] + weights[1::2]).max(), np.abs(weights).max())


@pytest.mark.parametrize(("backbone", "attention_blocks"), [("resnet", 0), ("clip", 2)])
def test_the_cpu_form_follows_its_run_and_cannot_saturate(bundles, runs, shapes, backbone, attention_blocks):
    bundle = bundles(backbone, "int8")
    manifest = Bundle.open(bundle).manifest
    graph = load_encoder(bundle)
    weights = int8_weights(graph)
    fused = sum(node.op_type == "QAttention" for node in graph.node)
    assert fused == attention_blocks
    # A fused attention holds its three projections as one matrix.
    assert len(weights) + 2 * fused == manifest.int8.layers
    assert 255 * max(map(largest_pair, weights)) < 2**15
    assert 1e-4 < manifest.parity.median_query_error < 0.1
    assert verify(bundle, run=runs(backbone), data=shapes).passed


@pytest.mark.parametrize("backbone", ["resnet", "clip"])
def test_the_tensorrt_form_is_symmetric_and_builds(bundles, backbone):
    bundle = bundles(backbone, "int8", backend="tensorrt")
    graph = load_encoder(bundle)
    weights = int8_weights(graph)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    qdq_nodes = [node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    zero_points = [constants[node.input[2]] for node in qdq_nodes]
    assert len(zero_points) > len(weights) >= 8
    assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)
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
    integers, scales = SCHEMES["cpu"].quantize_weights(weight, axis=0)
    errors = integers - weight / scales
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(2, 3))).max() <= 0.5 + 1e-4


@pytest.mark.parametrize("axis", [0, 1])
def test_a_matrix_uses_8_bits_and_cannot_saturate(axis):
    matrix = np.random.default_rng(0).laplace(size=(255, 64)).astype(np.float32)
    matrix[:2, 0] = 50
    integers, scales = SCHEMES["cpu"].quantize_weights(matrix if axis else matrix.T, axis)
    integers, scales = (integers, scales) if axis else (integers.T, scales.T)
    assert largest_pair(integers) <= 128
    assert np.median(np.abs(integers).max(axis=0)) > 110
    assert np.abs(integers - matrix / scales).max() <= 0.5 + 1e-4


def quantize_two_layers(channel_gains, token_gains):
    """Quantize a harmless layer, and one whose input has outliers. Return the record, the int8 passes and the error."""
    random = np.random.default_rng(0)
    float_type = ir.TensorType(ir.DataType.FLOAT)
    pixels = ir.Value(name="pixels", type=float_type, shape=ir.Shape([1, 16, 32]))
    graph = ir.Graph([pixels], [], nodes=[], opset_imports={"": OPSET}, name="layers")

    def add_node(op_type, name, value, array):
        constant = add_constant(graph, "c", array.astype(np.float32))
        output = ir.Value(name=name, type=float_type)
        graph.append(ir.node(op_type, [value, constant], outputs=[output], name=name))
        return output

    weight = random.normal(size=(32, 32))
    harmless = add_node("MatMul", "harmless", pixels, weight)
    skewed = add_node("Mul", "skewed", harmless, token_gains[:, None] * channel_gains)
    pooled = add_node("MatMul", "pooled", skewed, weight / channel_gains[:, None])
    graph.outputs.append(add_node("Mul", "queries", pooled, np.ones(32)))
    encoder = EncoderGraph(ir.Model(graph, ir_version=IR_VERSION), list(graph))
    photos = random.normal(size=(16, 16, 32)).astype(np.float32)

    def run():
        session = cpu_session(ir.to_proto(encoder.model).SerializeToString())
        return session.run(None, {"pixels": photos[:1]})[0]

    exact = run()
    record, _ = convert_to_int8(encoder, photos, "cpu")
    error = np.linalg.norm(run() - exact) / np.linalg.norm(exact)
    passes = sum(node.op_type == "MatMulIntegerToFloat" for node in encoder.model.graph)
    return record, passes, error


def test_outlier_channels_are_smoothed(monkeypatch):
    channel_gains = np.ones(32)
    channel_gains[3] = 80
    record, passes, error = quantize_two_layers(channel_gains, np.ones(16))
    assert record.layers == passes == 2
    assert record.float_layers == ()
    assert error < 0.05

    monkeypatch.setattr(smoothquant, "_STRENGTHS", (0.0,))
    unsmoothed, _, _ = quantize_two_layers(channel_gains, np.ones(16))
    assert unsmoothed.float_layers == ("pooled",)


def test_a_layer_with_huge_tokens_gets_a_second_pass():
    token_gains = np.ones(16)
    token_gains[5] = 200
    record, passes, error = quantize_two_layers(np.ones(32), token_gains)
    assert (record.layers, record.float_layers, passes) == (2, (), 3)
    assert error < 0.02


def test_a_layer_that_moves_the_queries_too_much_gets_a_second_pass(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MAX_SENSITIVE_FRACTION", 0.5)
    _, lenient_passes, lenient_error = quantize_two_layers(np.ones(32), np.ones(16))
    monkeypatch.setattr(sensitivity, "_MAX_GROUP_ERROR", 1e-3)
    _, strict_passes, strict_error = quantize_two_layers(np.ones(32), np.ones(16))
    assert (lenient_passes, strict_passes) == (2, 3)
    assert strict_error < 0.9 * lenient_error


def test_quantized_heads_follow_the_run_whatever_the_batch(runs, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "_MIN_WEIGHTS", 0)
    manifest = export(runs("resnet"), tmp_path / "b", precision="int8", data=shapes)
    assert manifest.parity.median_query_error < 0.1
    graph = load_encoder(tmp_path / "b")
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in graph.node) > 8

    session = cpu_session(tmp_path / "b" / "encoder.onnx")
    pixels = Bundle.open(tmp_path / "b").expected().pixels
    (together,) = session.run(None, {"pixels": pixels})
    (alone,) = session.run(None, {"pixels": pixels[:1]})
    np.testing.assert_allclose(together[:1], alone, atol=0.01 * np.abs(alone).max())


def test_dinov2s_layer_scales_are_folded_and_its_gelu_can_be_fused(config, shapes, tmp_path):
    torch.manual_seed(0)
    backbone = tmp_path / "dinov2"
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(layerscale_value=0.3, **sizes)).save_pretrained(backbone)
    (backbone / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1]}')
    train(shapes, tmp_path / "run", config.updated({"backbone": str(backbone), "image_size": 32, "epochs": 1}))

    bundle = tmp_path / "bundle"
    manifest = export(tmp_path / "run", bundle)
    assert manifest.parity.median_query_error < 1e-4
    assert not [tensor for tensor in load_encoder(bundle).initializer if "lambda" in tensor.name]

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(bundle / "encoder.onnx", options)
    assert "Erf" not in {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
