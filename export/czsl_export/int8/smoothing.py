"""Tames the outlier channels of a ViT's activations by moving their size into the weights.

This is SmoothQuant (Xiao et al., 2023), with its strength and a clipping range chosen for each layer.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.vocabulary import Array
from czsl_export.encoder_graph import EncoderGraph
from czsl_export.int8.grids import Grid, Step
from czsl_export.int8.layers import Layer, add_constant, constant, like

_STRENGTHS, _CLIPS = (0.0, 0.5, 0.8), (1.0, 0.7, 0.45)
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
    """Inputs are divided by `factors` [C]. `error` is that of the layers' outputs in int8, relative to their size."""

    factors: Array | None
    step: Step
    error: float


def choose_smoothing(layers: list[Layer], rows: Rows, grid: Grid) -> Smoothing:
    """For linear layers that read the same input."""
    whole = np.concatenate([layer.weight for layer in layers], axis=1)
    weight = whole[:, :: -(-whole.shape[1] // _COLUMNS)]
    exact = rows.sample @ weight
    peaks, weight_peaks = np.maximum(-rows.low, rows.high).clip(1e-5), np.abs(whole).max(axis=1).clip(1e-5)
    options = []
    for strength in _STRENGTHS:
        factors = peaks**strength / weight_peaks ** (1 - strength) if strength else np.ones_like(peaks)
        factors = (factors / np.median(factors)).clip(1e-2, 1e2)
        rounded = np.multiply(*grid.weights(weight * factors[:, None], axis=1))
        low, high = float((rows.low / factors).min()), float((rows.high / factors).max())
        for clip in _CLIPS:
            step = grid.step(max(low, -clip * max(-low, high)), min(high, clip * max(-low, high)))
            error = _error(grid.rounded(rows.sample / factors, step) @ rounded, exact)
            options.append(Smoothing(factors if strength else None, step, error))
    plain_share = 1.0 if _norm_before(layers) else _WORTH_A_NODE
    return min(options, key=lambda option: option.error * (plain_share if option.factors is None else 1))


def smooth(encoder: EncoderGraph, layers: list[Layer], factors: Array) -> None:
    """Rescale the layers' input and weights, which leaves their outputs as they were."""
    graph, source = encoder.model.graph, layers[0].source
    if norm := _norm_before(layers):
        for index, value in enumerate(norm.inputs[1:], start=1):
            norm.replace_input_with(index, add_constant(graph, "smoothed", np.asarray(constant(value)) / factors))
    else:
        inverse = add_constant(graph, "smoothing", 1 / factors)
        divide = ir.node("Mul", [source, inverse], outputs=[like(source, "smoothed")])
        graph.insert_before(layers[0].node, divide)
        encoder.tower.append(divide)
        source = divide.outputs[0]
    for layer in layers:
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
    return norm if all(array is not None and array.ndim == 1 for array in parameters) else None


def _error(actual: Array, exact: Array) -> float:
    """Overall or of the mean token, whichever is worse. A few huge tokens must neither be clipped nor hide the rest."""
    errors, sizes = np.linalg.norm(actual - exact, axis=1), np.linalg.norm(exact, axis=1).clip(1e-12)
    return float(max(np.linalg.norm(errors) / np.linalg.norm(sizes), np.mean(errors / sizes)))
