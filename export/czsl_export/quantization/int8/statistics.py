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
    """A `sample` [N, C] of a linear layer's input, and each channel's minimum, maximum and mean [C] over all tokens."""

    sample: Array
    low: Array
    high: Array
    mean: Array


@dataclass(frozen=True, eq=False)
class FeatureMapStatistics:
    """A `sample` [N] of a feature map's values from all channels, and its `mean` [1, C, H, W] over the photos."""

    sample: Array
    mean: Array


def collect_statistics(
    model: ir.Model, linear_inputs: list[ir.Value], feature_maps: list[ir.Value], photos: Array
) -> tuple[dict[ir.Value, TokenStatistics], dict[ir.Value, FeatureMapStatistics]]:
    """Run the fp32 encoder on the preprocessed `photos` [N, H, W, 3], and sample its activations with a fixed seed.

    The last axis of `linear_inputs` is the channel. `feature_maps` are the activations around convolutions.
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
    """Average activations [..., N, C] over their tokens, and over the preprocessed `photos` [P, H, W, 3].

    Each mean is [..., C], without any axes of length 1 before C. `fuse` is as in `session_with_outputs`.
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
