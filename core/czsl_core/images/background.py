"""Reads the photos of nothing relevant, such as an empty belt, that a model learns to reject."""

from pathlib import Path

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.images.preprocess import Preprocessing
from czsl_core.log import log
from czsl_core.types import Array

# A mean embedding gains little from more, and a run stores them.
_MAX_BACKGROUND_PHOTOS = 100


def read_background(folder: Path, preprocessing: Preprocessing) -> Array:
    """Load a folder's photos of nothing relevant as [n, H, W, 3], or an evenly spaced sample if there are many."""
    paths = find_photos(folder) if folder.is_dir() else []
    if not paths:
        raise CzslError(f"No photos were found in {folder}. Give --background a folder of photos.")
    if len(paths) > _MAX_BACKGROUND_PHOTOS:
        log.info("Using %d of the %d background photos", _MAX_BACKGROUND_PHOTOS, len(paths))
        paths = [paths[index] for index in np.linspace(0, len(paths) - 1, _MAX_BACKGROUND_PHOTOS).astype(int)]
    return np.stack([preprocessing.load(path) for path in paths])
