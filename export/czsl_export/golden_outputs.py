"""The synthetic inputs that a bundle checks itself with."""

import numpy as np
import torch
from PIL import Image, ImageDraw

from czsl_core.types import Array
from czsl_runtime.bundle import Expected
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.selfcheck import query_errors
from czsl_train.backbones.base import Features
from czsl_train.model import Model

_CANDIDATES, _KEPT, _TRIALS, _NOISE = 10, 4, 32, 0.02


def expected_outputs(pixels: Array, queries: Array, scorer: Scorer) -> Expected:
    return Expected(pixels, queries, scorer.scores(queries) + scorer.offsets())


def steady_pictures(model: Model) -> tuple[Array, Array]:
    """The pictures whose queries move least under noise, and those queries.

    Near a tie between two experts, rounding alone can change the queries, and a good engine would be refused.
    """
    random = np.random.default_rng(0)
    pixels = np.stack([_picture(model.backbone.preprocessing.size, random) for _ in range(_CANDIDATES)])
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        features = model.tower(torch.from_numpy(pixels))
        queries, movement = model.heads(features).numpy(), np.zeros(len(pixels))
        for _ in range(_TRIALS):
            noisy = Features(*(f * (1 + _NOISE * torch.randn(f.shape, generator=generator)) for f in features))
            movement = np.maximum(movement, query_errors(model.heads(noisy).numpy(), queries))
    kept = np.argsort(movement)[:_KEPT]
    return pixels[kept], queries[kept]


def _picture(size: int, random: np.random.Generator) -> Array:
    """Blobs on a smooth ground, which is closer to a photo than noise is."""
    ground = Image.fromarray(random.integers(0, 256, (3, 3, 3), dtype=np.uint8))
    image = ground.resize((size, size), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle) * 3:
        corners = np.sort(random.integers(0, size, (2, 2)), axis=0)
        shape(corners.ravel().tolist(), fill=tuple(random.integers(0, 256, 3).tolist()))
    return np.asarray(image)
