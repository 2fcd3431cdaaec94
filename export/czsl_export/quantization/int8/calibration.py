"""int8 calibration: decides from photos which layers are quantized, and each activation's scale and zero point."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, find_layers, layer_name
from czsl_export.quantization.int8.bias_correction import correct_convolution_bias, correct_linear_bias
from czsl_export.quantization.int8.placement import QuantizedInputs, find_feature_maps, place_qdq
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme
from czsl_export.quantization.int8.sensitivity import find_sensitive_groups
from czsl_export.quantization.int8.smoothquant import (
    LayerGroup,
    Smoothing,
    apply_smoothing,
    choose_smoothing,
    find_source,
)
from czsl_export.quantization.int8.statistics import FeatureMapStatistics, collect_statistics

# A layer whose output would have a larger relative error needs two passes, or stays in float.
_MAX_LAYER_ERROR = 0.08
_MAX_TWO_PASS_ERROR = 0.02
# The fractions of a feature map's observed range that are tried as its quantized range.
_CLIP_RATIOS = np.geomspace(1, 0.2, 12)


@dataclass(frozen=True)
class Int8Calibration:
    """Which layers become int8, and how.

    Attributes:
        two_pass_layers: Those of `layers` that run again, on what the rounding of their input left over.
        feature_means: The mean [C] of each of the fp32 backbone's outputs, by its name.
    """

    scheme: QuantizationScheme
    layers: list[Layer]
    two_pass_layers: list[Layer]
    inputs: QuantizedInputs
    float_layers: tuple[str, ...]
    feature_means: dict[str, Array]


def calibrate_int8(encoder: EncoderGraph, photos: Array, scheme: QuantizationScheme) -> Int8Calibration:
    """Choose the layers to quantize, and calibrate their activations on the preprocessed `photos` [N, H, W, 3].

    SmoothQuant and each layer's bias correction are applied to the fp32 graph in place.
    """
    layers = find_layers(encoder.backbone_nodes)
    convolutions = [layer for layer in layers if not layer.is_linear]
    linear_by_input: defaultdict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.is_linear:
            linear_by_input[layer.input].append(layer)

    feature_maps = find_feature_maps(encoder, convolutions, scheme)
    features = encoder.feature_values()
    token_values = list(dict.fromkeys([*linear_by_input, *features]))
    token_statistics, map_statistics = collect_statistics(encoder.model, token_values, feature_maps, photos)
    feature_means = {str(value.name): token_statistics[value].mean for value in features}

    map_parameters = {value: _min_error_parameters(map_statistics[value].sample, scheme) for value in feature_maps}
    int8_convolutions = _select_convolutions(convolutions, map_statistics, map_parameters, scheme)
    for layer in int8_convolutions:
        correct_convolution_bias(encoder.model.graph, layer, map_statistics[layer.input].mean, scheme)
    inputs = place_qdq(encoder, int8_convolutions, map_parameters, scheme)

    linear_layers = [layer for layer in layers if layer.is_linear]
    groups = [
        LayerGroup(readers, token_statistics[value], find_source(readers, linear_layers))
        for value, readers in linear_by_input.items()
    ]
    int8_layers = list(int8_convolutions)
    two_pass_layers = []
    for group, smoothing in _select_linear_layers(encoder, groups, photos, scheme).items():
        apply_smoothing(encoder, group, smoothing)
        for layer in group.layers:
            correct_linear_bias(encoder.model.graph, layer, smoothing.apply(group.statistics.mean), scheme)
            inputs[layer.node, 0] = smoothing.parameters
        int8_layers += group.layers
        if smoothing.two_pass:
            two_pass_layers += group.layers

    if not int8_layers:
        raise CzslError("No layer of this image encoder can be quantized to int8. Use --precision fp16.")
    float_names = dict.fromkeys(layer_name(layer.node) for layer in layers if layer not in int8_layers)
    return Int8Calibration(scheme, int8_layers, two_pass_layers, inputs, tuple(float_names), feature_means)


def _select_convolutions(
    convolutions: list[Layer],
    statistics: dict[ir.Value, FeatureMapStatistics],
    parameters: dict[ir.Value, QuantizationParameters],
    scheme: QuantizationScheme,
) -> list[Layer]:
    """Select the convolutions that become int8. Their error is estimated from those of the input and the weights."""
    selected = []
    for layer in convolutions:
        sample = statistics[layer.input].sample
        input_error = _relative_error(scheme.fake_quantize(sample, parameters[layer.input]), sample)
        weight_error = _relative_error(scheme.fake_quantize_weights(layer.weight, axis=0), layer.weight)
        if np.hypot(input_error, weight_error) <= _MAX_LAYER_ERROR:
            selected.append(layer)
    return selected


def _select_linear_layers(
    encoder: EncoderGraph, groups: list[LayerGroup], photos: Array, scheme: QuantizationScheme
) -> dict[LayerGroup, Smoothing]:
    """Select the linear layers that become int8, and choose their smoothing."""
    options = {group: choose_smoothing(group, scheme) for group in groups}
    selected = {group: smoothing for group, smoothing in options.items() if smoothing.error <= _MAX_LAYER_ERROR}
    for group in find_sensitive_groups(encoder, selected, photos, scheme):
        del selected[group]

    # On a CPU, two int8 passes are faster than one in fp32. On a GPU, they are no faster than one in fp16.
    if not scheme.symmetric:
        for group in [group for group in groups if group not in selected]:
            smoothing = choose_smoothing(group, scheme, two_pass=True)
            if smoothing.error <= _MAX_TWO_PASS_ERROR:
                selected[group] = smoothing
    return selected


def _min_error_parameters(sample: Array, scheme: QuantizationScheme) -> QuantizationParameters:
    """Find the scale and zero point with the least squared error, which may clip rare large values."""
    low = float(sample.min())
    high = float(sample.max())
    options = [scheme.parameters_for_range(ratio * low, ratio * high) for ratio in _CLIP_RATIOS.tolist()]
    return min(options, key=lambda option: _relative_error(scheme.fake_quantize(sample, option), sample))


def _relative_error(actual: Array, exact: Array) -> float:
    exact_norm = max(float(np.linalg.norm(exact)), 1e-12)
    return float(np.linalg.norm(actual - exact) / exact_norm)
