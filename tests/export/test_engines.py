"""Real TensorRT-RTX builds, which need no GPU."""

import onnx
import pytest

from czsl_core import CzslError
from czsl_export.graph.scorer import scorer_graph
from czsl_runtime import EngineOptions, build
from czsl_runtime.backends.trt.builder import build_plan, parse
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import Bundle
from tests.support.scorers import FUSIONS, random_scorer

# Every engine that TensorRT-RTX serialises starts with these bytes.
MAGIC = b"vtrt"


@pytest.fixture(scope="module")
def trt():
    return TensorRT.load("tensorrt-rtx", needs_gpu=False)


def parsed(trt, graph):
    """The network's inputs and outputs, and the types that its layers produce."""
    builder = trt.api.Builder(trt.logger)
    network, _parser = parse(trt, builder, graph)
    inputs = [network.get_input(i) for i in range(network.num_inputs)]
    outputs = [network.get_output(i) for i in range(network.num_outputs)]
    layers = [network.get_layer(i) for i in range(network.num_layers)]
    convolutions = {x.get_output(0).dtype.name for x in layers if x.type == trt.api.LayerType.CONVOLUTION}
    return *({t.name: (t.dtype.name, tuple(t.shape)) for t in tensors} for tensors in (inputs, outputs)), convolutions


@pytest.mark.parametrize(("tower", "size", "queries"), [("resnet", 64, 4), ("clip", 32, 3)])
@pytest.mark.parametrize(("precision", "inner"), [("fp32", "FLOAT"), ("fp16", "HALF")])
def test_bundles_build(trt, bundles, tmp_path, tower, size, queries, precision, inner):
    bundle = bundles(tower, precision)
    assert parsed(trt, bundle / "encoder.onnx") == (
        {"pixels": ("UINT8", (-1, size, size, 3))},
        {"queries": ("FLOAT", (-1, queries, Bundle.open(bundle).scorer.width))},
        {inner},
    )
    result = build(bundle, "tensorrt-rtx", out=tmp_path / "out.engine", engine=EngineOptions(cache=tmp_path))
    assert not result.cached
    assert (tmp_path / "out.engine").read_bytes() == next(tmp_path.glob("encoder-*.engine")).read_bytes()
    assert result.encoder.read_bytes()[:4] == result.scorer.read_bytes()[:4] == MAGIC


@pytest.mark.parametrize("fusion", FUSIONS)
def test_each_fusion_rule_builds(trt, tmp_path, fusion):
    scorer = random_scorer(FUSIONS[fusion])
    onnx.save(scorer_graph(scorer, 6), tmp_path / "scorer.onnx")
    inputs, outputs, _ = parsed(trt, tmp_path / "scorer.onnx")
    assert inputs.pop("queries") == ("FLOAT", (-1, scorer.fusion.queries, 8))
    kinds = {"float32": "FLOAT", "int32": "INT32"}
    assert inputs == {name: (kinds[value.dtype.name], value.shape) for name, value in scorer.graph_inputs().items()}
    assert outputs == {"scores": ("FLOAT", (-1, 6)), "columns": ("INT32", (-1, 6))}
    assert build_plan(trt, tmp_path / "scorer.onnx", 4, tmp_path / "timings")[:4] == MAGIC


def test_a_graph_that_tensorrt_rejects_gives_its_reason(trt, tmp_path):
    model = scorer_graph(random_scorer(FUSIONS["pairs"]), 6)
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, tmp_path / "scorer.onnx")
    with pytest.raises(CzslError, match=r"cannot read .*scorer\.onnx: .+"):
        build_plan(trt, tmp_path / "scorer.onnx", 1, tmp_path / "timings")


def test_out_is_replaced_only_with_force(stored_bundle, tmp_path):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(CzslError, match="--force"):
        build(stored_bundle, "tensorrt-rtx", out=tmp_path / "mine")
    assert (tmp_path / "mine").read_text() == "mine"
