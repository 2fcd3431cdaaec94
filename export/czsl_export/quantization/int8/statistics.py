"""Collects the statistics of activations that int8 calibration needs, in one pass over the photos."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.activations import capture_activations

_RANDOM_TOKENS_PER_PHOTO = 6
_VALUES_PER_PHOTO = 2048


@dataclass(frozen=True, eq=False)
class TokenStatistics:
    """Describes a linear layer's input.

    Attributes:
        sample: Some of its tokens [N, C].
        low: Each channel's minimum [C] over all tokens.
        high: Each channel's maximum [C] over all tokens.
        mean: Each channel's mean [C] over all tokens.
    """

    sample: Array
    low: Array
    high: Array
    mean: Array


@dataclass(frozen=True, eq=False)
class FeatureMapStatistics:
    """Describes a feature map around a convolution.

    Attributes:
        sample: Some of its values [N], from all channels.
        mean: The map [1, C, H, W], averaged over the photos.
    """

    sample: Array
    mean: Array


def collect_statistics(
    model: ir.Model, linear_inputs: list[ir.Value], feature_maps: list[ir.Value], photos: Array
) -> tuple[dict[ir.Value, TokenStatistics], dict[ir.Value, FeatureMapStatistics]]:
    """Run the model on the calibration photos, and sample its activations with a fixed seed.

    Args:
        model: The fp32 encoder.
        linear_inputs: Activations whose last axis is the channel.
        feature_maps: Activations around convolutions.
        photos: Preprocessed pixels [N, H, W, 3].

    Returns:
        The statistics of each of `linear_inputs`, and of each of `feature_maps`.

    Raises:
        CzslError: An activation is not finite.
    """
    random = np.random.default_rng(0)
    values = list(dict.fromkeys([*linear_inputs, *feature_maps]))
    tokens_by_photo: defaultdict[ir.Value, list[TokenStatistics]] = defaultdict(list)
    map_samples: defaultdict[ir.Value, list[Array]] = defaultdict(list)
    map_means: dict[ir.Value, Array] = {}

    for arrays in capture_activations(model, values, photos):
        activations = dict(zip(values, arrays, strict=True))
        for value in linear_inputs:
            tokens_by_photo[value].append(_sample_tokens(activations[value], random))
        for value in feature_maps:
            flat = activations[value].ravel()
            indices = random.integers(len(flat), size=_VALUES_PER_PHOTO)
            map_samples[value].append(flat[indices])
            map_means[value] = map_means.get(value, 0) + activations[value] / len(photos)

    token_statistics = {value: _merge(tokens_by_photo[value]) for value in linear_inputs}
    map_statistics = {
        value: FeatureMapStatistics(np.concatenate(map_samples[value]), map_means[value]) for value in feature_maps
    }
    return token_statistics, map_statistics


def measure_means(model: ir.Model, values: list[ir.Value], photos: Array, fuse: bool) -> dict[ir.Value, Array]:
    """Average some activations over the photos, and over their tokens.

    Args:
        model: The encoder, in any precision.
        values: Activations [..., N, C].
        photos: Preprocessed pixels [N, H, W, 3].
        fuse: As in `capture_activations`.

    Returns:
        The mean [..., C] of each, without any axes of length 1 before C.
    """
    values = list(dict.fromkeys(values))
    sums: dict[ir.Value, Array] = {}
    for arrays in capture_activations(model, values, photos, fuse):
        for value, array in zip(values, arrays, strict=True):
            sums[value] = sums.get(value, 0) + np.atleast_2d(array).mean(axis=-2, dtype=np.float64)
    return {value: np.atleast_1d((total / len(photos)).squeeze()).astype(np.float32) for value, total in sums.items()}


def _sample_tokens(activation: Array, random: np.random.Generator) -> TokenStatistics:
    tokens = activation.reshape(-1, activation.shape[-1])
    # The class token and the largest token matter more than their number suggests.
    class_token = 0
    largest_token = np.abs(tokens).max(axis=1).argmax()
    random_tokens = random.integers(len(tokens), size=_RANDOM_TOKENS_PER_PHOTO)
    sample = tokens[[class_token, largest_token, *random_tokens]]
    return TokenStatistics(sample, low=tokens.min(axis=0), high=tokens.max(axis=0), mean=tokens.mean(axis=0))


def _merge(parts: list[TokenStatistics]) -> TokenStatistics:
    return TokenStatistics(
        sample=np.concatenate([part.sample for part in parts]),
        low=np.min([part.low for part in parts], axis=0),
        high=np.max([part.high for part in parts], axis=0),
        mean=np.mean([part.mean for part in parts], axis=0),
    )
