import numpy as np
import onnx
import pytest

from czsl_core.options import EngineOptions
from czsl_core.vocabulary import Vocabulary
from czsl_export.graph import convolutions
from czsl_export.graph.encoder import encoder_graph
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.loader import TensorRT
from tests.support.cuda_operators import assert_runs_on_every_gpu_runtime
from tests.support.image_text import save_open_clip, save_transformers
from tests.support.models import untrained_model


@pytest.mark.parametrize("save", [save_transformers, save_open_clip])
def test_convolutions_give_the_same_queries_in_standard_onnx(clip_config, tmp_path, monkeypatch, save):
    monkeypatch.setattr(convolutions, "_HIDDEN_CHANNELS", 48)  # so that the parts are unequal
    config = clip_config.updated({"backbone": str(save(tmp_path / "model", "siglip"))})
    model = untrained_model(config, Vocabulary(("dry", "old"), ("cat", "hat")), [(0, 0), (1, 1)]).eval()
    for name, parameter in model.tower.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    encoder = encoder_graph(model)
    convolutions.convert_to_convolutions(encoder)
    encoder.save(tmp_path / "encoder.onnx")

    path = tmp_path / "encoder.onnx"
    size = model.backbone.preprocessing.size
    pixels = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    (queries,) = cpu_session(path).run(None, {"pixels": pixels})
    expected = model.encode(pixels)
    assert np.linalg.norm(queries - expected) < 1e-5 * np.linalg.norm(expected)
    assert sum(node.op_type == "Conv" for node in onnx.load(path).graph.node) > 6 * len(model.tower.blocks())

    assert_runs_on_every_gpu_runtime(tmp_path)
    trt = TensorRT.load("tensorrt-rtx", needs_gpu=False)
    assert build_plan(trt, path, EngineOptions(max_batch=2), tmp_path / "timings")
