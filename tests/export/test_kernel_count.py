"""How many kernels the encoder, the heads and the scorer take, by the verbose log of real TensorRT-RTX builds."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from czsl import distill, export, train
from czsl_benchmarks.system.bare_encoder import count_fused_attention
from czsl_core.vocabulary import Vocabulary
from czsl_export.graph.encoder import encoder_graph
from czsl_export.graph.scorer import scorer_graph
from czsl_runtime.backends.trt.builder import parse
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import GPU_ENCODER
from tests.support.image_text import save_transformers
from tests.support.models import untrained_model
from tests.support.scorers import FUSIONS, random_scorer

NOT_KERNELS = {"signal", "wait", "NoOp", "shape_call"}


@pytest.fixture
def list_kernels(monkeypatch):
    trt = TensorRT.load("tensorrt-rtx", needs_gpu=False)
    messages = []
    monkeypatch.setattr(type(trt.logger), "log", lambda self, severity, message: messages.append(message))

    def names(graph):
        messages.clear()
        builder = trt.create("Builder")
        network, _parser = parse(trt, builder, graph)
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.api.ProfilingVerbosity.DETAILED
        config.clear_flag(trt.api.BuilderFlag.TF32)
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.api.ComputeCapability.SM86, 0)
        profile = builder.create_optimization_profile()
        batch_of_one = (1, *tuple(network.get_input(0).shape)[1:])
        profile.set_shape(network.get_input(0).name, batch_of_one, batch_of_one, batch_of_one)
        config.add_optimization_profile(profile)
        assert builder.build_serialized_network(network, config)
        layers = re.findall(r"^Name: (.*?), LayerType: (\w+)", "\n".join(messages), re.MULTILINE)
        return [name for name, layer_type in layers if layer_type not in NOT_KERNELS]

    return names


@pytest.mark.parametrize("student", [None, {"image_size": 48, "aspect_ratio": 0.6, "mlp_share": 0.6}])
def test_a_block_takes_ten_kernels_with_fused_attention(list_kernels, shapes, clip_config, tmp_path, student):
    folder = save_transformers(tmp_path / "siglip", "siglip", hidden_size=128, intermediate_size=512, image_size=64)
    train(shapes, tmp_path / "run", clip_config.updated({"backbone": str(folder), "method": "zero-shot"}))
    if student:
        distill(tmp_path / "run", shapes, tmp_path / "student", student | {"epochs": 1, "max_epoch_steps": 1})
    export(tmp_path / ("student" if student else "run"), tmp_path / "bundle")
    kernels = list_kernels(tmp_path / "bundle" / GPU_ENCODER)
    attentions = [position for position, name in enumerate(kernels) if count_fused_attention([name])]
    assert len(attentions) >= 4
    assert np.diff(attentions[:4]).max() <= 10


def test_the_fused_heads_take_at_most_half_the_kernels_of_the_plain_ones(list_kernels, config, tmp_path, monkeypatch):
    vocabulary = Vocabulary(("dry", "old"), ("cat", "hat"))
    model = untrained_model(config.updated({"fusion": "log"}), vocabulary, [(0, 0), (1, 1)]).eval()

    def count(encoder):
        ir.save(encoder.model, tmp_path / "encoder.onnx")
        return len(list_kernels(tmp_path / "encoder.onnx"))

    encoder = encoder_graph(model)
    with_fused_heads = count(encoder)
    features = encoder.feature_values()
    encoder.model.graph.outputs.clear()
    encoder.model.graph.outputs.extend(features)
    RemoveUnusedNodesPass()(encoder.model)
    backbone = count(encoder)
    monkeypatch.setattr(model, "heads_for_export", lambda: model.heads)
    with_plain_heads = count(encoder_graph(model))
    assert 0 < with_fused_heads - backbone <= (with_plain_heads - backbone) / 2


def test_the_scorer_takes_five_kernels(list_kernels, tmp_path):
    scorer = random_scorer(FUSIONS["log"], states=17, objects=26, width=768)
    onnx.save(scorer_graph(scorer, 16), tmp_path / "scorer.onnx")
    assert 0 < len(list_kernels(tmp_path / "scorer.onnx")) <= 5
