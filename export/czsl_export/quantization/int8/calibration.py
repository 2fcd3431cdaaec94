"""int8 calibration: decides from photos which layers are quantized, and each activation's scale and zero point."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, find_layers, layer_name
from czsl_export.quantization.int8.bias_correction import correct_convolution_bias
from czsl_export.quantization.int8.placement import QuantizedInputs, find_feature_maps, place_qdq
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme
from czsl_export.quantization.int8.sensitivity import LayerGroup, drop_sensitive_groups
from czsl_export.quantization.int8.smoothquant import apply_smoothing, choose_smoothing
from czsl_export.quantization.int8.statistics import FeatureMapStatistics, TokenStatistics, collect_statistics

# A layer whose output would have a larger relative error stays in float.
_MAX_LAYER_ERROR = 0.08
# The fractions of a feature map's observed range that are tried as its quantized range.
_CLIP_RATIOS = np.geomspace(1, 0.2, 12)


@dataclass(frozen=True)
class Int8Calibration:
    """What to quantize, and how.

    Attributes:
        scheme: The device's scheme.
        layers: The layers that become int8.
        inputs: The node inputs that get QDQ nodes, with the scale and zero point of each.
        float_layers: The names of the layers that stay in float.
    """

    scheme: QuantizationScheme
    layers: list[Layer]
    inputs: QuantizedInputs
    float_layers: tuple[str, ...]


def calibrate_int8(encoder: EncoderGraph, photos: Array, scheme: QuantizationScheme) -> Int8Calibration:
    """Choose the layers to quantize, and calibrate their activations.

    Args:
        encoder: The fp32 graph. SmoothQuant and the convolutions' bias correction are applied to it in place.
        photos: The calibration set, as preprocessed pixels [N, H, W, 3].
        scheme: The device's scheme.

    Returns:
        What `quantize_graph` needs.

    Raises:
        CzslError: No layer can be quantized, or an activation is not finite.
    """
    layers = find_layers(encoder.backbone_nodes)
    convolutions = [layer for layer in layers if not layer.is_linear]
    linear_by_input: defaultdict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.is_linear:
            linear_by_input[layer.input].append(layer)

    feature_maps = find_feature_maps(encoder, convolutions, scheme)
    token_statistics, map_statistics = collect_statistics(encoder.model, list(linear_by_input), feature_maps, photos)

    map_parameters = {value: _min_error_parameters(map_statistics[value].sample, scheme) for value in feature_maps}
    int8_convolutions = _select_convolutions(convolutions, map_statistics, map_parameters, scheme)
    for layer in int8_convolutions:
        correct_convolution_bias(encoder.model.graph, layer, map_statistics[layer.input].mean, scheme)
    inputs = place_qdq(encoder, int8_convolutions, map_parameters, scheme)

    int8_layers = list(int8_convolutions)
    for group in _select_linear_layers(encoder, linear_by_input, token_statistics, photos, scheme):
        for layer in group.layers:
            int8_layers.append(layer)
            inputs[layer.node, 0] = group.parameters

    if not int8_layers:
        raise CzslError("No layer of this image encoder can be quantized to int8. Use --precision fp16.")
    float_names = [layer_name(layer.node) for layer in layers if layer not in int8_layers]
    return Int8Calibration(scheme, int8_layers, inputs, float_layers=tuple(dict.fromkeys(float_names)))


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
    encoder: EncoderGraph,
    layers_by_input: dict[ir.Value, list[Layer]],
    statistics: dict[ir.Value, TokenStatistics],
    photos: Array,
    scheme: QuantizationScheme,
) -> list[LayerGroup]:
    """Select the linear layers that become int8, and smooth them. Those that share an input are decided together."""
    groups = []
    for value, layers in layers_by_input.items():
        smoothing = choose_smoothing(layers, statistics[value], scheme)
        if smoothing.error <= _MAX_LAYER_ERROR:
            apply_smoothing(encoder, layers, smoothing)
            groups.append(LayerGroup(layers, smoothing.parameters))
    return drop_sensitive_groups(encoder, groups, photos, scheme)


def _min_error_parameters(sample: Array, scheme: QuantizationScheme) -> QuantizationParameters:
    """Find the scale and zero point with the least squared error, which may clip rare large values."""
    low = float(sample.min())
    high = float(sample.max())
    options = [scheme.parameters_for_range(ratio * low, ratio * high) for ratio in _CLIP_RATIOS.tolist()]
    return min(options, key=lambda option: _relative_error(scheme.fake_quantize(sample, option), sample))


def _relative_error(actual: Array, exact: Array) -> float:
    exact_norm = max(float(np.linalg.norm(exact)), 1e-12)
    return float(np.linalg.norm(actual - exact) / exact_norm)
