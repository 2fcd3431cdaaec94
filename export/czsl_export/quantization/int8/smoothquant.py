"""Tames the outlier channels of a ViT's activations by moving their size into the weights.

This is SmoothQuant (Xiao et al., 2023), with its strength chosen for each layer. Where it costs nothing, each channel
is also centred, and its centre moves into the bias.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.types import Array
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, add_constant, constant, like, with_bias
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme

_STRENGTHS = (0.0, 0.5, 0.65, 0.8)
_COLUMNS = 256
# Smoothing that needs a multiplication of its own must cut the error to this share.
_WORTH_A_NODE = 0.85


@dataclass(frozen=True, eq=False)
class Rows:
    """A `sample` [N, C] of a linear layer's inputs, and each channel's range [C] over all of them."""

    sample: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class Smoothing:
    """Inputs lose their `centres` [C], and are divided by `factors` [C].

    `error` is that of the layers' outputs in int8, relative to their size.
    """

    centres: Array
    factors: Array | None
    step: QuantizationParameters
    error: float


def choose_smoothing(layers: list[Layer], rows: Rows, grid: QuantizationScheme) -> Smoothing:
    """For linear layers that read the same input."""
    whole = np.concatenate([layer.weight for layer in layers], axis=1)
    weight = whole[:, :: -(-whole.shape[1] // _COLUMNS)]
    can_centre = _norm_before(layers) and all(with_bias(x.node, x.weight.shape[1])[1] is not None for x in layers)
    centres = (rows.low + rows.high) / 2 if can_centre else np.zeros_like(rows.low)
    sample, low, high, exact = rows.sample - centres, rows.low - centres, rows.high - centres, rows.sample @ weight
    peaks, weight_peaks = np.maximum(-low, high).clip(1e-5), np.abs(whole).max(axis=1).clip(1e-5)
    options = []
    for strength in _STRENGTHS:
        factors = peaks**strength / weight_peaks ** (1 - strength) if strength else np.ones_like(peaks)
        factors = (factors / np.median(factors)).clip(1e-2, 1e2)
        step = grid.step(float((low / factors).min()), float((high / factors).max()))
        rounded = np.multiply(*grid.weights(weight * factors[:, None], axis=1))
        error = _error(grid.rounded(sample / factors, step) @ rounded + centres @ weight, exact)
        options.append(Smoothing(centres, factors if strength or can_centre else None, step, error))
    plain_share = 1.0 if _norm_before(layers) else _WORTH_A_NODE
    return min(options, key=lambda option: option.error * (plain_share if option.factors is None else 1))


def smooth(encoder: EncoderGraph, layers: list[Layer], smoothing: Smoothing) -> None:
    """Shift and scale the layers' input, and undo that in their weights, which leaves their outputs as they were."""
    graph, source, centres, factors = encoder.model.graph, layers[0].source, smoothing.centres, smoothing.factors
    if factors is None:
        return
    if norm := _norm_before(layers):
        gain, offset = (np.asarray(constant(value)) for value in norm.inputs[1:])
        norm.replace_input_with(1, add_constant(graph, "smoothed", gain / factors))
        norm.replace_input_with(2, add_constant(graph, "smoothed", (offset - centres) / factors))
    else:
        inverse = add_constant(graph, "smoothing", 1 / factors)
        divide = ir.node("Mul", [source, inverse], outputs=[like(source, "smoothed")])
        graph.insert_before(layers[0].node, divide)
        encoder.tower.append(divide)
        source = divide.outputs[0]
    for layer in layers:
        last, bias = with_bias(layer.node, layer.weight.shape[1])
        if centres.any():
            moved = add_constant(graph, "smoothed", constant(bias) + centres @ layer.weight)
            last.replace_input_with(last.inputs.index(bias), moved)
        layer.weight = layer.weight * factors[:, None]
        stored = layer.weight.T if layer.is_transposed else layer.weight
        layer.node.replace_input_with(0, source)
        layer.node.replace_input_with(1, add_constant(graph, "smoothed", stored))


def _norm_before(layers: list[Layer]) -> ir.Node | None:
    """The layer normalisation that feeds only these layers, and so can divide at no cost."""
    source = layers[0].source
    norm = source.producer()
    if norm is None or norm.op_type != "LayerNormalization" or set(source.consumers()) != {x.node for x in layers}:
        return None
    parameters = [constant(value) for value in norm.inputs[1:]]
    return norm if len(parameters) == 2 and all(array is not None and array.ndim == 1 for array in parameters) else None


def _error(actual: Array, exact: Array) -> float:
    """Overall or of the mean token, whichever is worse. A few huge tokens must neither be clipped nor hide the rest."""
    errors, sizes = np.linalg.norm(actual - exact, axis=1), np.linalg.norm(exact, axis=1).clip(1e-12)
    return float(max(np.linalg.norm(errors) / np.linalg.norm(sizes), np.mean(errors / sizes)))
