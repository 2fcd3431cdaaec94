"""Chooses the precision of an image encoder: 16 bits where that is faster and agrees with fp32."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from czsl_core.log import log
from czsl_train.backbones.base import Features
from czsl_train.devices import inference_dtype
from czsl_train.training.feature_cache import PRECISION_NAMES, NotFiniteError

_SAMPLE_PHOTOS = 16
# With fewer, encoding the sample twice would take much of what 16 bits save.
_MIN_PHOTOS = 256
# How far embeddings or tokens may move, as a share of their norm. int8 moves them by 8%, for a tenth of a point of AUC.
_TOLERANCE = 0.05


def choose_precision(
    photos: Sequence[Path], device: torch.device, encode: Callable[[Sequence[Path], torch.dtype], Features]
) -> torch.dtype:
    """Compare a sample of the photos in both precisions, and log the choice.

    The sample depends only on the set of photos, so a later run chooses alike.
    """
    dtype = inference_dtype(device)
    if dtype == torch.float32 or len(photos) < _MIN_PHOTOS:
        return torch.float32
    ordered = sorted(set(photos))
    sample = [ordered[index] for index in np.linspace(0, len(ordered) - 1, _SAMPLE_PHOTOS, dtype=int)]
    name = PRECISION_NAMES[dtype]
    reference = encode(sample, torch.float32)
    try:
        error = _rms_error(encode(sample, dtype), reference)
    except NotFiniteError:
        log.info("The image encoder overflows in %s, so it runs in fp32", name)
        return torch.float32
    agrees = error <= _TOLERANCE
    message = "In %s, the features of %d photos differ by %.1f%% from fp32's, so the image encoder runs in %s"
    log.info(message, name, len(sample), 100 * error, name if agrees else "fp32")
    return dtype if agrees else torch.float32


def _rms_error(features: Features, reference: Features) -> float:
    """Take the root mean square of the photos' relative errors, in the embeddings or the tokens, whichever is worse."""
    errors = []
    for values, exact in zip(features, reference, strict=True):
        errors.append((values - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1))
    return float(torch.stack(errors).square().mean(dim=1).sqrt().max())
