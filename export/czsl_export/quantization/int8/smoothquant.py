"""SmoothQuant (Xiao et al., 2023): moves the magnitude of a ViT's outlier channels from activations into weights.

The migration strength is chosen for each layer. Where it costs nothing, each channel is also centred, and its centre
moves into the bias.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, constant_array, find_bias, value_like
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme
from czsl_export.quantization.int8.statistics import TokenStatistics

# The paper's alpha. Here 0 stands for no scaling.
_STRENGTHS = (0.0, 0.5, 0.65, 0.8)
# The error is estimated on this many output channels, at most.
_MAX_OUTPUT_CHANNELS = 256
# Smoothing that needs a Mul node of its own must cut the error to this fraction.
_EXTRA_NODE_ERROR_RATIO = 0.85


@dataclass(frozen=True, eq=False)
class Smoothing:
    """How to transform the input of some linear layers: `(input - centres) / factors`.

    Attributes:
        centres: What is subtracted from each channel [C].
        factors: What each channel is divided by [C]. None leaves the input as it is.
        parameters: The transformed input's scale and zero point.
        error: The relative error of the layers' outputs in int8.
    """

    centres: Array
    factors: Array | None
    parameters: QuantizationParameters
    error: float


def choose_smoothing(layers: list[Layer], statistics: TokenStatistics, scheme: QuantizationScheme) -> Smoothing:
    """Simulate int8 at each migration strength, and choose the best.

    Args:
        layers: Linear layers that read the same input.
        statistics: That input's statistics.
        scheme: The device's scheme.

    Returns:
        The smoothing with the least error, allowing for the cost of an extra node.
    """
    all_weights = np.concatenate([layer.weight for layer in layers], axis=1)
    stride = math.ceil(all_weights.shape[1] / _MAX_OUTPUT_CHANNELS)
    weight = all_weights[:, ::stride]
    exact_output = statistics.sample @ weight

    can_fold = _foldable_layer_norm(layers) is not None
    can_centre = can_fold and all(_has_bias(layer) for layer in layers)
    centres = (statistics.low + statistics.high) / 2 if can_centre else np.zeros_like(statistics.low)
    sample = statistics.sample - centres
    low = statistics.low - centres
    high = statistics.high - centres
    input_peaks = np.maximum(-low, high).clip(1e-5)
    weight_peaks = np.abs(all_weights).max(axis=1).clip(1e-5)

    options = []
    for strength in _STRENGTHS:
        factors = _smoothing_factors(input_peaks, weight_peaks, strength)
        parameters = scheme.parameters_for_range(float((low / factors).min()), float((high / factors).max()))
        int8_input = scheme.fake_quantize(sample / factors, parameters)
        int8_weight = scheme.fake_quantize_weights(weight * factors[:, None], axis=1)
        error = _output_error(int8_input @ int8_weight + centres @ weight, exact_output)
        changes_input = strength != 0 or can_centre
        options.append(Smoothing(centres, factors if changes_input else None, parameters, error))

    def cost(option: Smoothing) -> float:
        saves_a_node = option.factors is None and not can_fold
        return option.error * _EXTRA_NODE_ERROR_RATIO if saves_a_node else option.error

    return min(options, key=cost)


def apply_smoothing(encoder: EncoderGraph, layers: list[Layer], smoothing: Smoothing) -> None:
    """Transform the layers' input, and undo that in their weights and biases, so that their outputs stay the same.

    Args:
        encoder: The graph, which is changed in place.
        layers: Linear layers that read the same input. Their `weight` is updated too.
        smoothing: The result of `choose_smoothing` for them.
    """
    centres = smoothing.centres
    factors = smoothing.factors
    if factors is None:
        return
    graph = encoder.model.graph
    smoothed_input = _smooth_input(encoder, layers, centres, factors)
    for layer in layers:
        if centres.any():
            last_node, bias = find_bias(layer)
            new_bias = add_constant(graph, "smoothed", constant_array(bias) + centres @ layer.weight)
            last_node.replace_input_with(last_node.inputs.index(bias), new_bias)
        layer.weight = layer.weight * factors[:, None]
        layer.node.replace_input_with(0, smoothed_input)
        layer.node.replace_input_with(1, add_constant(graph, "smoothed", layer.stored_weight))


def _smoothing_factors(input_peaks: Array, weight_peaks: Array, strength: float) -> Array:
    if strength == 0:
        return np.ones_like(input_peaks)
    factors = input_peaks**strength / weight_peaks ** (1 - strength)
    return (factors / np.median(factors)).clip(1e-2, 1e2)


def _smooth_input(encoder: EncoderGraph, layers: list[Layer], centres: Array, factors: Array) -> ir.Value:
    """Fold the transform into the LayerNorm before the layers, or else add a Mul. Return the value to read."""
    graph = encoder.model.graph
    layer_input = layers[0].input
    norm = _foldable_layer_norm(layers)
    if norm is not None:
        gain = np.asarray(constant_array(norm.inputs[1]))
        offset = np.asarray(constant_array(norm.inputs[2]))
        norm.replace_input_with(1, add_constant(graph, "smoothed", gain / factors))
        norm.replace_input_with(2, add_constant(graph, "smoothed", (offset - centres) / factors))
        return layer_input

    reciprocals = add_constant(graph, "smoothing", 1 / factors)
    multiply = ir.node("Mul", [layer_input, reciprocals], outputs=[value_like(layer_input, "smoothed")])
    graph.insert_before(layers[0].node, multiply)
    encoder.backbone_nodes.append(multiply)
    return multiply.outputs[0]


def _foldable_layer_norm(layers: list[Layer]) -> ir.Node | None:
    """Find a LayerNorm that feeds only these layers, and so can shift and scale their input at no cost."""
    layer_input = layers[0].input
    norm = layer_input.producer()
    if norm is None or norm.op_type != "LayerNormalization":
        return None
    if set(layer_input.consumers()) != {layer.node for layer in layers}:
        return None
    arrays = [constant_array(value) for value in norm.inputs[1:]]
    has_gain_and_offset = len(arrays) == 2 and all(array is not None and array.ndim == 1 for array in arrays)
    return norm if has_gain_and_offset else None


def _has_bias(layer: Layer) -> bool:
    _, bias = find_bias(layer)
    return bias is not None


def _output_error(actual: Array, exact: Array) -> float:
    """Compute the relative error overall and that of the mean token, and return the worse.

    A few huge tokens must neither be clipped nor hide the rest.
    """
    token_errors = np.linalg.norm(actual - exact, axis=1)
    token_norms = np.linalg.norm(exact, axis=1).clip(1e-12)
    overall = np.linalg.norm(token_errors) / np.linalg.norm(token_norms)
    per_token = np.mean(token_errors / token_norms)
    return float(max(overall, per_token))
