"""Measures how preprocessed images are lit and how sharp they are, in a few numbers that drift is told from.

Each is a logarithm, so that a change of light or focus shifts it alike in all images.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from czsl_core.images.prefetch import prefetch_map
from czsl_core.images.preprocess import Preprocessing
from czsl_core.types import Array

# The light is estimated twice. The brightest values hardly depend on the subject, and the mean works if they clip.
FEATURES = ("peak warmth", "peak tint", "peak level", "mean warmth", "mean tint", "mean level", "sharpness")
# From the logarithms of red, green and blue to warmth, tint and level.
_OPPONENTS = np.array([[1, 0, -1], [-1 / 2, 1, -1 / 2], [1 / 3, 1 / 3, 1 / 3]], dtype=np.float32).T
_GRID = 24
_COLOUR_VALUES = 3 * _GRID**2
_LINES = 8
# Sharpness compares the differences between neighbouring pixels with those this far apart.
_FAR = 8
# Keeps the logarithms of a dark or blank image steady.
_DARK = 4
_FLAT = 0.1
_MAX_PHOTOS = 2000
_PREFETCHED_PHOTOS = 16


def sample_pixels(pixels: Array) -> Array:
    """Copy the few values [V] that `measure_samples` reads of an image [H, W, 3]. It takes microseconds."""
    return pixels.take(_positions(*pixels.shape[:2]))


def measure_samples(samples: Array) -> Array:
    """Compute the `FEATURES` [N, F] of `samples` [N, V]."""
    colours = samples[:, :_COLOUR_VALUES].reshape(len(samples), 3, -1)
    peak = np.log(colours.max(axis=2).astype(np.float32) + _DARK) @ _OPPONENTS
    mean = np.log(colours.mean(axis=2, dtype=np.float32) + _DARK) @ _OPPONENTS
    lines = samples[:, _COLOUR_VALUES:].astype(np.int16)
    near, far = (np.abs(lines[:, step:] - lines[:, :-step]).mean(axis=1, dtype=np.float32) for step in (1, _FAR))
    return np.column_stack([peak, mean, np.log((near + _FLAT) / (far + _FLAT))])


def measure_photos(paths: Sequence[Path], preprocessing: Preprocessing) -> Array:
    """Compute the `FEATURES` [N, F] of photos. Of very many, an even sample is read, and the others are NaN."""
    features = np.full((len(paths), len(FEATURES)), np.nan, np.float32)
    rows = np.linspace(0, len(paths) - 1, min(len(paths), _MAX_PHOTOS)).astype(int)
    images = prefetch_map(preprocessing.load, [paths[row] for row in rows], _PREFETCHED_PHOTOS)
    for row, pixels in zip(rows, images, strict=True):
        features[row] = measure_samples(sample_pixels(pixels)[None])[0]
    return features


@lru_cache(maxsize=8)
def _positions(height: int, width: int) -> Array:
    """Index a flat image: a grid of each channel in turn, and then the green of some whole rows and columns."""

    def spaced(length: int, count: int) -> Array:
        return ((np.arange(count) + 0.5) * length / count).astype(int)

    flat = np.arange(height * width * 3).reshape(height, width, 3)
    grid = flat[np.ix_(spaced(height, _GRID), spaced(width, _GRID))].transpose(2, 0, 1)
    rows = flat[spaced(height, _LINES), :, 1]
    columns = flat[:, spaced(width, _LINES), 1].T
    return np.concatenate([grid.ravel(), rows.ravel(), columns.ravel()])
