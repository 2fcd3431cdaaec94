"""How real numbers round to integers, for each kind of device."""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array
from czsl_runtime.bundle import Int8Form


@dataclass(frozen=True)
class QuantizationParameters:
    """A value is `scale` times the integer's distance from `zero`."""

    scale: float
    zero: int


@dataclass(frozen=True)
class QuantizationScheme:
    """Activations are int8 around 0 if `symmetric`, and else uint8 over their own range."""

    symmetric: bool
    weight_limit: int
    least_scale: float

    def step(self, low: float, high: float) -> QuantizationParameters:
        low, high = min(low, 0.0), max(high, 0.0)
        if self.symmetric:
            return QuantizationParameters(max(-low / 127, high / 127, self.least_scale), 0)
        scale = max((high - low) / 255, self.least_scale)
        return QuantizationParameters(scale, round(-low / scale))

    def rounded(self, values: Array, step: QuantizationParameters) -> Array:
        low, high = (-128, 127) if self.symmetric else (-step.zero, 255 - step.zero)
        return np.rint(values / np.float32(step.scale)).clip(low, high) * np.float32(step.scale)

    def weights(self, values: Array, axis: int, dtype: type = np.float32) -> tuple[Array, Array]:
        """int8 values, and a scale for each channel of `axis` that broadcasts against them."""
        others = tuple(i for i in range(values.ndim) if i != axis)
        peaks = np.abs(values).max(axis=others, keepdims=True)
        scales = np.maximum(peaks / self.weight_limit, self.least_scale).astype(dtype)
        exact = values / scales
        integers = _balanced(exact) if values.ndim > 2 else np.rint(exact)
        return integers.clip(-self.weight_limit, self.weight_limit).astype(np.int8), scales


def _balanced(kernels: Array) -> Array:
    """Round [out, in, ...] so that each kernel's errors cancel, as in SQuant (Guo et al., 2022).

    Neighbouring pixels are alike, so it is the sum of a kernel's errors that reaches the output.
    """
    flat = kernels.reshape(*kernels.shape[:2], -1)
    down = np.floor(flat)
    ups = np.rint((flat - down).sum(axis=2, keepdims=True))
    places = np.argsort(np.argsort(down - flat, axis=2), axis=2)
    return (down + (places < ups)).reshape(kernels.shape)


GRIDS: dict[Int8Form, QuantizationScheme] = {
    # Without VNNI, x86 adds two products in 16 bits and saturates. 2 * 255 * 64 still fits, on any CPU.
    "cpu": QuantizationScheme(symmetric=False, weight_limit=64, least_scale=1e-8),
    # The scales are fp16, and this is its least normal number.
    "tensorrt": QuantizationScheme(symmetric=True, weight_limit=127, least_scale=2.0**-14),
}
