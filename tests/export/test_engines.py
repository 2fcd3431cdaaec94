"""Real TensorRT-RTX builds, which need no GPU."""

import onnx
import pytest

from czsl_core import CzslError
from czsl_export.graph.scorer import scorer_graph
from czsl_runtime import EngineOptions, build
from czsl_runtime.backends.trt.builder import build_plan, parse
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import Bundle
from tests.support.cuda_operators import assert_runs_on_every_gpu_runtime
from tests.support.scorers import FUSIONS, random_scorer

# Every engine that TensorRT-RTX serialises starts with these bytes.
MAGIC = b"vtrt"


@pytest.fixture(scope="module")
def trt():
    return TensorRT.load("tensorrt-rtx", needs_gpu=False)


def types_and_shapes(tensors):
    return {tensor.name: (tensor.dtype.name, tuple(tensor.shape)) for tensor in tensors}


def describe_network(trt, graph):
    """The network's inputs and outputs, and the types that its convolutions produce."""
    builder = trt.api.Builder(trt.logger)
    network, _parser = parse(trt, builder, graph)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    convolutions = [layer for layer in layers if layer.type == trt.api.LayerType.CONVOLUTION]
    convolution_types = {layer.get_output(0).dtype.name for layer in convolutions}
    return types_and_shapes(inputs), types_and_shapes(outputs), convolution_types


@pytest.mark.parametrize(("backbone", "size", "queries"), [("resnet", 64, 4), ("clip", 32, 3)])
@pytest.mark.parametrize(("precision", "compute_type"), [("fp32", "FLOAT"), ("fp16", "HALF")])
def test_bundles_build(trt, bundles, tmp_path, backbone, size, queries, precision, compute_type):
    bundle = bundles(backbone, precision)
    inputs, outputs, convolution_types = describe_network(trt, bundle / "encoder.onnx")
    assert inputs == {"pixels": ("UINT8", (-1, size, size, 3))}
    assert outputs == {"queries": ("FLOAT", (-1, queries, Bundle.open(bundle).scorer.width))}
    assert convolution_types == {compute_type}
    assert_runs_on_every_gpu_runtime(bundle)

    result = build(bundle, "tensorrt-rtx", out=tmp_path / "out.engine", engine=EngineOptions(cache=tmp_path))
    assert not result.cached
    assert (tmp_path / "out.engine").read_bytes() == next(tmp_path.glob("encoder-*.engine")).read_bytes()
    assert result.encoder.read_bytes()[:4] == result.scorer.read_bytes()[:4] == MAGIC


@pytest.mark.parametrize("fusion", FUSIONS)
def test_each_fusion_rule_builds(trt, tmp_path, fusion):
    scorer = random_scorer(FUSIONS[fusion])
    onnx.save(scorer_graph(scorer, 6), tmp_path / "scorer.onnx")
    inputs, outputs, _ = describe_network(trt, tmp_path / "scorer.onnx")
    assert inputs.pop("queries") == ("FLOAT", (-1, scorer.fusion.queries, 8))
    types = {"float32": "FLOAT", "int32": "INT32"}
    arrays = {name: value for name, value in scorer.graph_inputs().items() if name not in ("states", "objects")}
    assert inputs == {name: (types[value.dtype.name], value.shape) for name, value in arrays.items()}
    assert outputs == {"scores": ("FLOAT", (-1, 6)), "columns": ("INT32", (-1, 6))}
    assert build_plan(trt, tmp_path / "scorer.onnx", EngineOptions(max_batch=4), tmp_path / "timings")[:4] == MAGIC


def test_a_graph_that_tensorrt_rejects_gives_its_reason(trt, tmp_path):
    model = scorer_graph(random_scorer(FUSIONS["pairs"]), 6)
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, tmp_path / "scorer.onnx")
    with pytest.raises(CzslError, match=r"cannot read .*scorer\.onnx: .+"):
        build_plan(trt, tmp_path / "scorer.onnx", EngineOptions(max_batch=1), tmp_path / "timings")


def test_out_is_replaced_only_with_force(stored_bundle, tmp_path):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(CzslError, match="--force"):
        build(stored_bundle, "tensorrt-rtx", out=tmp_path / "mine")
    assert (tmp_path / "mine").read_text() == "mine"
