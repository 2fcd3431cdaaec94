"""What a bundle is compared with at batch 1: the bare tower, and its run in eager PyTorch."""

import tempfile
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from czsl_core.types import Array
from czsl_export.graph.trace import trace
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import predictor_for
from czsl_runtime.session import Session
from czsl_runtime.timing import Latency, measure_interleaved
from czsl_train.backbones.base import ImageEncoder
from czsl_train.inference.torch_backend import TorchBackend, load_run
from czsl_train.run import Run


class BareTower(nn.Module):
    """The pretrained network alone: no colour scaling, no extra depths, no heads."""

    def __init__(self, tower: ImageEncoder) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, images: Tensor) -> Tensor:
        return self.tower.bare(images)


def export_bare_tower(tower: ImageEncoder, pixels: Array, folder: Path) -> tuple[Path, Array]:
    """The graph from `images` to `features`, and its input for `pixels` [1, H, W, 3]."""
    images = tower.normalise(torch.tensor(pixels)).contiguous()
    graph = trace(BareTower(tower).eval(), images.repeat(2, 1, 1, 1), "images", ["features"])
    ir.save(graph, folder / "tower.onnx", external_data="tower.data")
    return folder / "tower.onnx", images.numpy()


def compare(bundle: Bundle, model: Session, run: Run, encoded: bytes, seconds: float) -> dict[str, Latency]:
    eager = load_run(run, bundle.manifest.world, device="cpu")
    assert isinstance(eager.backend, TorchBackend)
    tower, pixels = eager.backend.model.tower, model.preprocessing.load(encoded)[None]
    with tempfile.TemporaryDirectory() as folder:
        graph, images = export_bare_tower(tower, pixels, Path(folder))
        session, feed = cpu_session(graph), {"images": images}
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
