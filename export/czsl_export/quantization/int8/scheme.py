"""Quantization schemes: how scales and zero points are computed and values are rounded, for each kind of device."""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array
from czsl_runtime.manifest import Int8Form

_WEIGHT_LIMIT = 127


@dataclass(frozen=True)
class QuantizationParameters:
    """An activation's scale and zero point: `value = scale * (integer - zero_point)`."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class QuantizationScheme:
    """How one kind of device quantizes. Activations are quantized per tensor, and weights per channel, symmetrically.

    Attributes:
        symmetric: If true, activations are int8 with a zero point of 0, and the graph is laid out for TensorRT.
            Otherwise they are uint8 over their own range, and the graph is laid out for ONNX Runtime's CPU kernels.
        pair_limit: The largest magnitude of the sum of two quantized weights that a kernel adds in 16 bits.
    """

    symmetric: bool
    pair_limit: int
    min_scale: float

    def parameters_for_range(self, low: float, high: float) -> QuantizationParameters:
        """Compute the scale and zero point that cover an activation's range, extended to include 0."""
        low = min(low, 0.0)
        high = max(high, 0.0)
        if self.symmetric:
            scale = max(-low / 127, high / 127, self.min_scale)
            return QuantizationParameters(scale, zero_point=0)
        scale = max((high - low) / 255, self.min_scale)
        return QuantizationParameters(scale, zero_point=round(-low / scale))

    def fake_quantize(self, values: Array, parameters: QuantizationParameters) -> Array:
        """Quantize activations and dequantize them again, as a pair of QDQ nodes does."""
        scale = np.float32(parameters.scale)
        steps = np.rint(values / scale)
        if self.symmetric:
            return steps.clip(-128, 127) * scale
        return steps.clip(-parameters.zero_point, 255 - parameters.zero_point) * scale

    def quantize_weights(self, weights: Array, axis: int, dtype: type = np.float32) -> tuple[Array, Array]:
        """Quantize a matrix, or a convolution's kernels [out, in, ...], to int8.

        Each output channel, along `axis`, gets a scale of type `dtype`. The scales broadcast against the weights.
        """
        is_matrix = weights.ndim == 2
        # How a convolution's weights are paired depends on the kernel that runs it, so any two must fit.
        limit = _WEIGHT_LIMIT if is_matrix else self.pair_limit // 2
        other_axes = tuple(other for other in range(weights.ndim) if other != axis)
        scales = np.abs(weights).max(axis=other_axes, keepdims=True) / limit
        if is_matrix and self.pair_limit < 2 * limit:
            # Rounding may add 1 to a pair.
            scales = np.maximum(scales, _pair_peaks(weights, axis) / (self.pair_limit - 1))
        scales = np.maximum(scales, self.min_scale).astype(dtype)
        scaled = weights / scales
        rounded = np.rint(scaled) if is_matrix else _round_kernels(scaled)
        return rounded.clip(-limit, limit).astype(np.int8), scales

    def fake_quantize_weights(self, weights: Array, axis: int) -> Array:
        """Quantize a layer's weights, whose output channels lie along `axis`, and dequantize them again."""
        quantized, scales = self.quantize_weights(weights, axis)
        return quantized * scales


SCHEMES: dict[Int8Form, QuantizationScheme] = {
    # Without VNNI, x86 adds two neighbouring products in 16 bits and saturates. 255 * 128 still fits.
    "cpu": QuantizationScheme(symmetric=False, pair_limit=128, min_scale=1e-8),
    # The scales are fp16, and this is its smallest normal number.
    "tensorrt": QuantizationScheme(symmetric=True, pair_limit=2 * _WEIGHT_LIMIT, min_scale=2.0**-14),
}


def _pair_peaks(matrix: Array, axis: int) -> Array:
    """Find each output channel's largest sum of the weights of inputs 2k and 2k + 1.

    A large weight seldom has a large neighbour, so this limit leaves a matrix nearly all 8 bits.
    """
    rows = matrix if axis == 1 else matrix.T
    sums = rows[:-1:2] + rows[1::2]
    return np.expand_dims(np.abs(sums).max(axis=0, initial=0), 1 - axis)


def _round_kernels(kernels: Array) -> Array:
    """Round [out, in, ...] so that each kernel's errors cancel, as in SQuant (Guo et al., 2022).

    Neighbouring pixels are alike, so it is the sum of a kernel's errors that reaches the output.
    """
    flat = kernels.reshape(*kernels.shape[:2], -1)
    floors = np.floor(flat)
    fractions = flat - floors
    # Each kernel rounds up its largest fractions, as many as keep its sum.
    round_up_count = np.rint(fractions.sum(axis=2, keepdims=True))
    largest_first = np.argsort(-fractions, axis=2)
    ranks = np.argsort(largest_first, axis=2)
    rounds_up = ranks < round_up_count
    return (floors + rounds_up).reshape(kernels.shape)
