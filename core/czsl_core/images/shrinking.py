"""Shrinks a large image to nearly Pillow's pixels, with the vector instructions of cykooz.resizer."""

import importlib.util

import numpy as np

from czsl_core.images.filters import Interpolation
from czsl_core.images.pixels import swap_red_and_blue
from czsl_core.types import Array

# It has no wheel for Linux on Arm, where Pillow does all resizing.
CAN_SHRINK = importlib.util.find_spec("cykooz_resizer") is not None


def shrink(image: Array, width: int, height: int, interpolation: Interpolation) -> Array:
    """Resize a uint8 image [H, W, 3] to [height, width, 3]. It may be a view, such as a box in a frame."""
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    if image.strides[2] < 0:  # copying a view such as frame[..., ::-1] goes byte by byte
        return swap_red_and_blue(shrink(image[..., ::-1], width, height, interpolation))
    source = ImageData(image.shape[1], image.shape[0], PixelType.U8x3, np.ascontiguousarray(image).tobytes())
    target = ImageData(width, height, PixelType.U8x3)
    kind = FilterType.catmull_rom if interpolation == "bicubic" else FilterType.bilinear
    Resizer().resize(source, target, ResizeOptions(ResizeAlg.convolution(kind)))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)
