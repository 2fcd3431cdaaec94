"""The images of nothing relevant, such as an empty belt, that a model learns to reject."""

from pathlib import Path

import numpy as np
from PIL import Image

from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.log import log
from czsl_core.types import Array

# A mean embedding gains little from more.
_MAX_BACKGROUND_PHOTOS = 100
# The rows and columns of a drawn frame's shading: none, a gradient, and stripes either way.
_SHADINGS = ((1, 1), (2, 2), (1, 16), (16, 1))
_DRAWN_FRAMES = 64


def find_background(folder: Path) -> list[Path]:
    """List a folder's photos of nothing relevant, or an evenly spaced sample if there are many."""
    paths = find_photos(folder) if folder.is_dir() else []
    if not paths:
        raise CzslError(f"No photos were found in {folder}. Give --background a folder of photos.")
    if len(paths) > _MAX_BACKGROUND_PHOTOS:
        log.info("Using %d of the %d background photos", _MAX_BACKGROUND_PHOTOS, len(paths))
        paths = [paths[index] for index in np.linspace(0, len(paths) - 1, _MAX_BACKGROUND_PHOTOS).astype(int)]
    return paths


def draw_empty_frames(size: int) -> list[Array]:
    """Draw plain, shaded and striped frames [size, size, 3] in dull colours, with a sensor's noise."""
    random = np.random.RandomState(0)
    frames = []
    for index in range(_DRAWN_FRAMES):
        colour = random.uniform(0, 255) + random.uniform() * random.normal(0, 50, 3)
        grid = _SHADINGS[index % len(_SHADINGS)]
        resampling = Image.Resampling.BICUBIC if grid == (2, 2) else Image.Resampling.NEAREST
        shading = Image.fromarray(random.normal(0, 25, grid).astype(np.float32)).resize((size, size), resampling)
        noise = random.normal(0, random.uniform(0, 4), (size, size, 3))
        frames.append((colour + np.asarray(shading)[..., None] + noise).clip(0, 255).astype(np.uint8))
    return frames
