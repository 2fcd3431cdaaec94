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
from czsl_export.graph.ir_utils import (
    Layer,
    add_constant,
    constant_array,
    find_bias,
    set_weight,
    update_bias,
    value_like,
)
from czsl_export.quantization.int8.fuse_attention import value_projection_output
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme
from czsl_export.quantization.int8.statistics import TokenStatistics

# The paper's alpha. Here 0 stands for no scaling.
_STRENGTHS = (0.0, 0.5, 0.65, 0.8)
# The error is estimated on this many output channels, at most.
_MAX_OUTPUT_CHANNELS = 256
# Smoothing that needs a Mul node of its own must cut the error to this fraction.
_EXTRA_NODE_ERROR_RATIO = 0.85

# With 16 bits to spend, the range is widened by this factor, for photos unlike those measured.
_TWO_PASS_MARGIN = 2.0


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """The linear layers that read one input, with that input's statistics and what `find_source` found for it."""

    layers: list[Layer]
    statistics: TokenStatistics
    source: ir.Node | Layer | None


@dataclass(frozen=True, eq=False)
class Smoothing:
    """How to transform the input of some linear layers: `(input - centres) / factors`.

    Attributes:
        centres: What is subtracted from each channel [C].
        factors: What each channel is divided by [C]. None leaves the input as it is.
        parameters: The transformed input's scale and zero point.
        error: The relative error of the layers' outputs in int8.
        two_pass: Whether that assumes a second pass, on what the input's rounding left over.
    """

    centres: Array
    factors: Array | None
    parameters: QuantizationParameters
    error: float
    two_pass: bool

    def apply(self, tokens: Array) -> Array:
        """Transform `tokens` [..., C]."""
        return tokens if self.factors is None else (tokens - self.centres) / self.factors


def find_source(layers: list[Layer], all_layers: list[Layer]) -> ir.Node | Layer | None:
    """Find what can shift and scale some layers' shared input at no cost, if anything can.

    That is a LayerNorm, or an attention's value projection among `all_layers`, which feeds only these layers.
    """
    layer_input = layers[0].input
    if set(layer_input.consumers()) != {layer.node for layer in layers}:
        return None
    norm = layer_input.producer()
    if norm is not None and norm.op_type == "LayerNormalization":
        arrays = [constant_array(value) for value in norm.inputs[1:]]
        has_gain_and_offset = len(arrays) == 2 and all(array is not None and array.ndim == 1 for array in arrays)
        return norm if has_gain_and_offset else None

    # An attention's output is a weighted mean of its values, so a shift and a scale pass through it.
    values = value_projection_output(layer_input)
    for layer in all_layers:
        last_node, bias = find_bias(layer)
        if last_node.outputs[0] is values and bias is not None and layer.weight.shape[1] == len(layers[0].weight):
            return layer
    return None


def choose_smoothing(group: LayerGroup, scheme: QuantizationScheme, two_pass: bool = False) -> Smoothing:
    """Simulate int8 at each migration strength, and choose the least error, allowing for the cost of an extra node.

    With `two_pass`, a second pass will make up for the input's rounding, so that only the weights' matters.
    """
    layers = group.layers
    statistics = group.statistics
    all_weights = np.concatenate([layer.weight for layer in layers], axis=1)
    stride = math.ceil(all_weights.shape[1] / _MAX_OUTPUT_CHANNELS)
    weight = all_weights[:, ::stride]
    exact_output = statistics.sample @ weight

    can_fold = group.source is not None
    can_centre = can_fold and all(_has_bias(layer) for layer in layers)
    centres = (statistics.low + statistics.high) / 2 if can_centre else np.zeros_like(statistics.low)
    margin = _TWO_PASS_MARGIN if two_pass else 1.0
    sample = statistics.sample - centres
    low = margin * (statistics.low - centres)
    high = margin * (statistics.high - centres)
    mean = statistics.mean - centres
    input_peaks = np.maximum(-low, high).clip(1e-5)
    weight_peaks = np.abs(all_weights).max(axis=1).clip(1e-5)

    options = []
    for strength in _STRENGTHS:
        factors = _smoothing_factors(input_peaks, weight_peaks, strength)
        parameters = scheme.parameters_for_range(float((low / factors).min()), float((high / factors).max()))
        int8_input = sample / factors if two_pass else scheme.fake_quantize(sample / factors, parameters)
        int8_weight = scheme.fake_quantize_weights(weight * factors[:, None], axis=1)
        # Bias correction makes the mean input's output exact.
        int8_output = (int8_input - mean / factors) @ int8_weight + statistics.mean @ weight
        error = _output_error(int8_output, exact_output)
        changes_input = strength != 0 or can_centre
        options.append(Smoothing(centres, factors if changes_input else None, parameters, error, two_pass))

    def cost(option: Smoothing) -> float:
        saves_a_node = option.factors is None and not can_fold
        return option.error * _EXTRA_NODE_ERROR_RATIO if saves_a_node else option.error

    return min(options, key=cost)


def apply_smoothing(encoder: EncoderGraph, group: LayerGroup, smoothing: Smoothing) -> None:
    """Transform the layers' input, and undo that in their weights and biases, so that their outputs stay the same.

    Both the graph and each layer's `weight` are changed in place.
    """
    centres = smoothing.centres
    factors = smoothing.factors
    if factors is None:
        return
    graph = encoder.model.graph
    smoothed_input = _smooth_input(encoder, group, centres, factors)
    for layer in group.layers:
        if centres.any():
            update_bias(graph, layer, shift=centres @ layer.weight)
        set_weight(graph, layer, layer.weight * factors[:, None])
        layer.node.replace_input_with(0, smoothed_input)


def _smoothing_factors(input_peaks: Array, weight_peaks: Array, strength: float) -> Array:
    if strength == 0:
        return np.ones_like(input_peaks)
    factors = input_peaks**strength / weight_peaks ** (1 - strength)
    return (factors / np.median(factors)).clip(1e-2, 1e2)


def _smooth_input(encoder: EncoderGraph, group: LayerGroup, centres: Array, factors: Array) -> ir.Value:
    """Fold the transform into the source, or else add a Mul. Return the value to read."""
    graph = encoder.model.graph
    source = group.source
    layer_input = group.layers[0].input
    if isinstance(source, Layer):
        set_weight(graph, source, source.weight / factors)
        update_bias(graph, source, shift=-centres, scale=1 / factors)
        return layer_input
    if source is not None:
        gain = np.asarray(constant_array(source.inputs[1]))
        offset = np.asarray(constant_array(source.inputs[2]))
        source.replace_input_with(1, add_constant(graph, "smoothed", gain / factors))
        source.replace_input_with(2, add_constant(graph, "smoothed", (offset - centres) / factors))
        return layer_input

    reciprocals = add_constant(graph, "smoothing", 1 / factors)
    multiply = ir.node("Mul", [layer_input, reciprocals], outputs=[value_like(layer_input, "smoothed")])
    graph.insert_before(group.layers[0].node, multiply)
    encoder.backbone_nodes.append(multiply)
    return multiply.outputs[0]


def _has_bias(layer: Layer) -> bool:
    _, bias = find_bias(layer)
    return bias is not None


def _output_error(actual: Array, exact: Array) -> float:
    """Compute the overall relative error and the mean of each token's own, and return the worse.

    A few huge tokens must neither be clipped nor hide the rest.
    """
    token_errors = np.linalg.norm(actual - exact, axis=1)
    token_norms = np.linalg.norm(exact, axis=1).clip(1e-12)
    overall = np.linalg.norm(token_errors) / np.linalg.norm(token_norms)
    per_token = np.mean(token_errors / token_norms)
    return float(max(overall, per_token))
