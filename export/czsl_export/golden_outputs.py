"""Makes the synthetic test images and the expected outputs with which a bundle checks itself."""

import numpy as np
import torch
from PIL import Image, ImageDraw

from czsl_core.types import Array
from czsl_runtime.bundle import Expected
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.selfcheck import query_errors
from czsl_train.backbones.base import Features
from czsl_train.model import Model

_IMAGES_DRAWN = 10
_IMAGES_KEPT = 4
_NOISE_TRIALS = 32
_RELATIVE_NOISE = 0.02


def expected_outputs(pixels: Array, queries: Array, scorer: Scorer) -> Expected:
    """Compute what a bundle must output, bias included, for test images [N, H, W, 3] with `queries` [N, Q, D]."""
    return Expected(pixels, queries, scorer.scores(queries) + scorer.offsets())


def stable_test_images(model: Model) -> tuple[Array, Array]:
    """Draw synthetic images, and return those [N, H, W, 3] that noise affects least, with their queries [N, Q, D].

    Near a tie between two experts, rounding alone can change the queries, and a good engine would be refused.
    """
    random = np.random.default_rng(0)
    height, width = model.backbone.preprocessing.shape
    pixels = np.stack([_draw_image((width, height), random) for _ in range(_IMAGES_DRAWN)])

    generator = torch.Generator().manual_seed(0)
    largest_change = np.zeros(len(pixels))
    with torch.no_grad():
        features = model.tower(torch.from_numpy(pixels))
        queries = model.heads(features).numpy()
        for _ in range(_NOISE_TRIALS):
            noisy_features = Features(*(_add_noise(tensor, generator) for tensor in features))
            noisy_queries = model.heads(noisy_features).numpy()
            largest_change = np.maximum(largest_change, query_errors(noisy_queries, queries))
    kept = np.argsort(largest_change)[:_IMAGES_KEPT]
    return pixels[kept], queries[kept]


def _add_noise(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(tensor.shape, generator=generator)
    return tensor * (1 + _RELATIVE_NOISE * noise)


def _draw_image(size: tuple[int, int], random: np.random.Generator) -> Array:
    """Draw shapes on a smooth background, which is closer to a photo than noise is."""
    background = Image.fromarray(random.integers(0, 256, (3, 3, 3), dtype=np.uint8))
    image = background.resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for draw_shape in (draw.ellipse, draw.rectangle) * 3:
        corners = np.sort(random.integers(0, size, (2, 2)), axis=0)
        colour = tuple(random.integers(0, 256, 3).tolist())
        draw_shape(corners.ravel().tolist(), fill=colour)
    return np.asarray(image)
