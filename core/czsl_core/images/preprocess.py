"""From any image to the square of uint8 pixels that a model sees, in training and on the device."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from czsl_core.errors import ImageError, first_line
from czsl_core.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from czsl_core.types import Array

ImageSource = str | os.PathLike[str] | bytes | Image.Image | Array
Resize = Literal["crop", "pad", "squash"]
Interpolation = Literal["bicubic", "bilinear"]

_MAX_CROP_ASPECT = 32
# A reduced JPEG keeps this many times the pixels asked for, so that the resize still does the antialiasing.
_DECODE_MARGIN = 1.5


@dataclass(frozen=True)
class Preprocessing:
    """With `fast_decode`, a large JPEG is decoded at a half, a quarter or an eighth of its size."""

    size: int
    resize: Resize
    interpolation: Interpolation = "bicubic"
    fast_decode: bool = True

    def load(self, source: ImageSource) -> Array:
        """Decode and frame an image: uint8 [size, size, 3]."""
        return self.apply(self.decode(source))

    def decode(self, source: ImageSource) -> Image.Image:
        return decode(source, round(_DECODE_MARGIN * self.size) if self.fast_decode else None)

    def apply(self, image: Image.Image) -> Array:
        """Rounds as open_clip's three resize modes do, so that the pixels are equal."""
        size, (width, height) = self.size, image.size
        kernel = Image.Resampling[self.interpolation.upper()]
        short, long = sorted(image.size)
        if self.resize == "squash":
            return np.asarray(image.resize((size, size), kernel))
        if self.resize == "pad":
            ratio = long / size
            fitted = image.resize((max(round(width / ratio), 1), max(round(height / ratio), 1)), kernel)
            canvas = Image.new("RGB", (size, size))
            canvas.paste(fitted, ((size - fitted.width) // 2, (size - fitted.height) // 2))
            return np.asarray(canvas)
        if long > _MAX_CROP_ASPECT * short:  # enlarging all of a thin strip could take gigabytes
            box = ((width - short) / 2, (height - short) / 2, (width + short) / 2, (height + short) / 2)
            return np.asarray(image.resize((size, size), kernel, box))
        fitted = image.resize((size * width // short, size * height // short), kernel)
        left, top = round((fitted.width - size) / 2), round((fitted.height - size) / 2)
        return np.asarray(fitted.crop((left, top, left + size, top + size)))


def decode(source: ImageSource, least_side: int | None = None) -> Image.Image:
    """An upright RGB image from a path, a file's bytes, a PIL image or an RGB array.

    A JPEG file may come back smaller, with both sides still at `least_side` or more.
    """
    if isinstance(source, np.ndarray):
        return Image.fromarray(check_array(source))
    if not isinstance(source, (str, os.PathLike, bytes, Image.Image)):
        raise ImageError(f"An image is a path, bytes, a PIL image or an array, not {type(source).__name__}.")
    name = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "The image"
    try:
        if isinstance(source, Image.Image):
            _check_pixels(name, *source.size)
            return _upright_rgb(source)
        if (size := len(source) if isinstance(source, bytes) else Path(source).stat().st_size) > MAX_IMAGE_BYTES:
            raise ImageError(f"{name} has {size / 1e6:.0f} MB, and the limit is {MAX_IMAGE_BYTES / 1e6:.0f} MB.")
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            _check_pixels(name, *image.size)
            if least_side:
                image.draft(None, (least_side, least_side))
            return _upright_rgb(image)
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is not in an image format that Pillow reads. Convert it to JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name} is over the limit of {MAX_PIXELS / 1e6:.0f} megapixels. Scale it down.") from error
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ImageError(f"{name} cannot be read: {reason}.") from error


def check_array(pixels: Array) -> Array:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ImageError(
            f"An array must be uint8 RGB of shape [height, width, 3], not {pixels.dtype} {list(pixels.shape)}."
        )
    _check_pixels("The array", pixels.shape[1], pixels.shape[0])
    return pixels


def _check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        limit = f"{MAX_PIXELS / 1e6:.0f} megapixels"
        raise ImageError(f"{name} is {width} x {height}, which is over the limit of {limit}. Scale it down.")


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode == "F":
        raise ValueError("its pixels are real numbers of no known range. Convert it to 8 or 16 bits")
    if image.getexif().get(0x0112, 1) != 1:  # the orientation tag; asking first saves a copy
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, leaving the image white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
