"""What a bundle is compared with at batch 1: the bare tower, and its run in eager PyTorch."""

import tempfile
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from czsl_benchmarks.timing import Latency, measure_interleaved
from czsl_core.errors import CzslError
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import LoadedModel, predictor_for
from czsl_train.eager import Eager, load_run
from czsl_train.run import Run
from czsl_train.towers.base import VisionTower
from czsl_train.tracing import trace


class BareTower(nn.Module):
    """The pretrained network alone: no colour scaling, no extra depths, no heads."""

    def __init__(self, tower: VisionTower) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, images: Tensor) -> Tensor:
        return self.tower.bare(images)


def compare(bundle: Bundle, model: LoadedModel, run: Run, encoded: bytes, seconds: float) -> dict[str, Latency]:
    if model.backend.name != "onnx-cpu":
        raise CzslError("--run compares on the CPU. Add --backend onnx-cpu.")
    eager = load_run(run, bundle.manifest.world, device="cpu")
    assert isinstance(eager.backend, Eager)
    tower, pixels = eager.backend.model.tower, model.framing.load(encoded)[None]
    images = tower.normalise(torch.tensor(pixels)).contiguous()
    with tempfile.TemporaryDirectory() as folder:
        graph = trace(BareTower(tower).eval(), images.repeat(2, 1, 1, 1), "images", ["features"])
        ir.save(graph, Path(folder) / "tower.onnx", external_data="tower.data")
        session, feed = cpu_session(Path(folder) / "tower.onnx"), {"images": images.numpy()}
        ours, theirs = predictor_for(model), predictor_for(eager)
        return measure_interleaved(
            {
                "bare_tower": lambda: session.run(None, feed),
                "pixels_to_top_k": lambda: model.backend.infer(pixels),
                "image_to_top5": lambda: ours.predict([encoded]),
                "eager_image_to_top5": lambda: theirs.predict([encoded]),
            },
            seconds,
        )
