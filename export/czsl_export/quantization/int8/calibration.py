"""Decides from photos which layers become int8, and over what range each activation is rounded."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_export.graph.activations import layer_name, observe
from czsl_export.graph.encoder import EncoderGraph
from czsl_export.graph.ir_utils import Layer, constant, find_layers
from czsl_export.quantization.int8.bias_correction import correct_bias
from czsl_export.quantization.int8.scheme import QuantizationParameters, QuantizationScheme
from czsl_export.quantization.int8.sensitivity import least_sensitive
from czsl_export.quantization.int8.smoothquant import Rows, choose_smoothing, smooth

# A layer whose output would move by more than this share of its size stays in float.
MAX_LAYER_ERROR = 0.08
_ROWS_A_PHOTO, _VALUES_A_PHOTO = 6, 2048
_CLIPS = np.geomspace(1, 0.2, 12)


@dataclass(frozen=True)
class Plan:
    """`inputs` are those that are rounded, each by its node and position."""

    grid: QuantizationScheme
    layers: list[Layer]
    inputs: dict[tuple[ir.Node, int], QuantizationParameters]
    float_layers: tuple[str, ...]


def calibrate_int8(encoder: EncoderGraph, photos: Array, grid: QuantizationScheme) -> Plan:
    """Also smooths the linear layers in place."""
    layers, groups = find_layers(encoder.tower), defaultdict[ir.Value, list[Layer]](list)
    for layer in filter(lambda layer: layer.is_linear, layers):
        groups[layer.source].append(layer)
    convolutions = [layer for layer in layers if not layer.is_linear]
    rows, samples, means = _sample(encoder, list(groups), _maps(encoder, convolutions, grid), photos)
    steps = {value: _clipped(sample, grid) for value, sample in samples.items()}
    chosen = [x for x in convolutions if _error(x, samples[x.source], steps[x.source], grid) <= MAX_LAYER_ERROR]
    for layer in chosen:
        correct_bias(encoder.model.graph, layer, means[layer.source], grid)
    inputs = _rounded_inputs(encoder, chosen, steps, grid)
    linear = []
    for source, group in groups.items():
        smoothing = choose_smoothing(group, rows[source], grid)
        if smoothing.error <= MAX_LAYER_ERROR:
            smooth(encoder, group, smoothing)
            linear.append((group, smoothing.step))
    for group, step in least_sensitive(encoder, linear, photos, grid):
        chosen += group
        inputs |= {(layer.node, 0): step for layer in group}
    if not chosen:
        raise CzslError("No layer of this tower can be rounded to int8. Use --precision fp16.")
    left = dict.fromkeys(layer_name(layer.node) for layer in layers if layer not in chosen)
    return Plan(grid, chosen, inputs, tuple(left))


def _maps(encoder: EncoderGraph, convolutions: list[Layer], grid: QuantizationScheme) -> list[ir.Value]:
    """The feature maps to round. A CPU's integer convolution also writes integers, which the sums then read."""
    maps = dict.fromkeys(layer.source for layer in convolutions)
    if not grid.symmetric:
        maps |= dict.fromkeys(_activated(layer.node) for layer in convolutions)
        for node in encoder.tower:
            if node.op_type in ("Add", "MaxPool") and all(value in maps for value in node.inputs):
                maps[_activated(node)] = None
    return list(maps)


def _activated(node: ir.Node) -> ir.Value:
    """A node's output, past a ReLU that the rounding makes free."""
    following = node.outputs[0].consumers()
    is_free = len(following) == 1 and following[0].op_type in ("Relu", "Clip")
    return following[0].outputs[0] if is_free else node.outputs[0]


def _rounded_inputs(
    encoder: EncoderGraph,
    convolutions: list[Layer],
    steps: dict[ir.Value, QuantizationParameters],
    grid: QuantizationScheme,
) -> dict[tuple[ir.Node, int], QuantizationParameters]:
    maps, nodes = _maps(encoder, convolutions, grid), {layer.node for layer in convolutions}
    for node in encoder.tower:  # integers pool only if they keep their step
        if node.op_type == "MaxPool" and node.outputs[0] in maps and node.inputs[0] in maps:
            steps[node.outputs[0]] = steps[node.inputs[0]]
    # ONNX Runtime fuses only if every reader takes the integers. TensorRT wants them at convolutions and shortcuts.
    return {
        (node, index): steps[value]
        for value in maps
        for node, index in value.uses()
        if not grid.symmetric or node in nodes or (node.op_type == "Add" and constant(node.inputs[1 - index]) is None)
    }


def _sample(
    encoder: EncoderGraph, sequences: list[ir.Value], maps: list[ir.Value], photos: Array
) -> tuple[dict[ir.Value, Rows], dict[ir.Value, Array], dict[ir.Value, Array]]:
    """The rows of `sequences`, and for each of `maps` a sample of its values and its mean over the photos."""
    means: dict[ir.Value, Array] = {}
    random, values = np.random.default_rng(0), list(dict.fromkeys([*sequences, *maps]))
    rows, lows, highs, samples = (defaultdict[ir.Value, list[Array]](list) for _ in range(4))
    for arrays in observe(encoder.model, values, photos):
        found = dict(zip(values, arrays, strict=True))
        for value in sequences:
            tokens = found[value].reshape(-1, found[value].shape[-1])
            # The class token and the largest token matter more than their number suggests.
            picked = [0, np.abs(tokens).max(axis=1).argmax(), *random.integers(len(tokens), size=_ROWS_A_PHOTO)]
            rows[value].append(tokens[picked])
            lows[value].append(tokens.min(axis=0))
            highs[value].append(tokens.max(axis=0))
        for value in maps:
            flat, means[value] = found[value].ravel(), means.get(value, 0) + found[value] / len(photos)
            samples[value].append(flat[random.integers(len(flat), size=_VALUES_A_PHOTO)])
    ranged = {v: Rows(np.concatenate(rows[v]), np.min(lows[v], axis=0), np.max(highs[v], axis=0)) for v in sequences}
    return ranged, {value: np.concatenate(parts) for value, parts in samples.items()}, means


def _clipped(sample: Array, grid: QuantizationScheme) -> QuantizationParameters:
    """The step with the least squared error, which may clip rare large values."""
    steps = [grid.step(clip * float(sample.min()), clip * float(sample.max())) for clip in _CLIPS.tolist()]
    return min(steps, key=lambda step: _moved(grid.rounded(sample, step), sample))


def _error(layer: Layer, sample: Array, step: QuantizationParameters, grid: QuantizationScheme) -> float:
    """A convolution's, estimated from the rounding of its input and of its weights."""
    weights = np.multiply(*grid.weights(layer.weight, axis=0))
    return float(np.hypot(_moved(grid.rounded(sample, step), sample), _moved(weights, layer.weight)))


def _moved(rounded: Array, exact: Array) -> float:
    return float(np.linalg.norm(rounded - exact) / max(float(np.linalg.norm(exact)), 1e-12))
