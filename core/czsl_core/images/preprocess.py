"""Decodes an image and resizes it to a model's square uint8 input, for both training and inference.

Scaling and normalization are not done here. They are part of the model.
"""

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
# A JPEG decoded at reduced size keeps this many times the target's side, so that the resize still antialiases.
_DECODE_MARGIN = 1.5
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = 1


@dataclass(frozen=True)
class Preprocessing:
    """The transform from an image to a model's input.

    Attributes:
        size: The side of the square input, in pixels.
        resize: `crop` scales the short side to `size` and keeps the centre. `pad` scales the long side and pads
            with black. `squash` scales both sides, which changes the aspect ratio.
        interpolation: The resampling filter.
        fast_decode: Whether to decode a large JPEG at a half, a quarter or an eighth of its size.
    """

    size: int
    resize: Resize
    interpolation: Interpolation = "bicubic"
    fast_decode: bool = True

    def load(self, source: ImageSource) -> Array:
        """Decode an image and resize it.

        Args:
            source: A path, a file's bytes, a PIL image or a uint8 RGB array [height, width, 3].

        Returns:
            uint8 RGB [size, size, 3].

        Raises:
            ImageError: The image cannot be read, or is too large.
        """
        return self.apply(self.decode(source))

    def decode(self, source: ImageSource) -> Image.Image:
        """Decode an image, at reduced size where `fast_decode` allows.

        Args:
            source: A path, a file's bytes, a PIL image or a uint8 RGB array [height, width, 3].

        Returns:
            An upright RGB image, ready for `apply`.

        Raises:
            ImageError: The image cannot be read, or is too large.
        """
        least_side = round(_DECODE_MARGIN * self.size) if self.fast_decode else None
        return decode(source, least_side)

    def apply(self, image: Image.Image) -> Array:
        """Resize a decoded image, rounding as open_clip's three resize modes do so that the pixels are equal.

        Args:
            image: An RGB image of any size.

        Returns:
            uint8 RGB [size, size, 3].
        """
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.resize == "squash":
            square = image.resize((self.size, self.size), resampling)
        elif self.resize == "pad":
            square = _resize_and_pad(image, self.size, resampling)
        else:
            square = _resize_and_crop(image, self.size, resampling)
        return np.asarray(square)


def decode(source: ImageSource, least_side: int | None = None) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF rotation applied and any transparency on white.

    Args:
        source: A path, a file's bytes, a PIL image or a uint8 RGB array [height, width, 3].
        least_side: If given, a JPEG file may be decoded at reduced size, with both sides at least this many pixels.

    Returns:
        The upright RGB image.

    Raises:
        ImageError: The image cannot be read, or is too large.
    """
    if isinstance(source, np.ndarray):
        return Image.fromarray(check_array(source))
    if not isinstance(source, (str, os.PathLike, bytes, Image.Image)):
        raise ImageError(f"An image is a path, bytes, a PIL image or an array, not {type(source).__name__}.")
    name = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "The image"
    try:
        if isinstance(source, Image.Image):
            _check_pixel_count(name, source.width, source.height)
            return _to_upright_rgb(source)
        return _decode_file(source, name, least_side)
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
    """Validate an image that is given as an array.

    Args:
        pixels: What should be uint8 RGB [height, width, 3].

    Returns:
        The same array.

    Raises:
        ImageError: It has another type or shape, is empty, or is too large.
    """
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ImageError(
            f"An array must be uint8 RGB of shape [height, width, 3], not {pixels.dtype} {list(pixels.shape)}."
        )
    height, width = pixels.shape[:2]
    _check_pixel_count("The array", width, height)
    return pixels


def _resize_and_pad(image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
    ratio = max(image.size) / size
    width = max(round(image.width / ratio), 1)
    height = max(round(image.height / ratio), 1)
    resized = image.resize((width, height), resampling)
    canvas = Image.new("RGB", (size, size))
    canvas.paste(resized, ((size - width) // 2, (size - height) // 2))
    return canvas


def _resize_and_crop(image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
    width, height = image.size
    short, long = sorted(image.size)
    if long > _MAX_CROP_ASPECT * short:  # enlarging all of a thin strip could take gigabytes
        centre = ((width - short) / 2, (height - short) / 2, (width + short) / 2, (height + short) / 2)
        return image.resize((size, size), resampling, centre)
    resized = image.resize((size * width // short, size * height // short), resampling)
    left = round((resized.width - size) / 2)
    top = round((resized.height - size) / 2)
    return resized.crop((left, top, left + size, top + size))


def _decode_file(source: str | os.PathLike[str] | bytes, name: str, least_side: int | None) -> Image.Image:
    """Decode a file from its path or its bytes, checking the size limits first."""
    size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"{name} has {size / 1e6:.0f} MB, and the limit is {MAX_IMAGE_BYTES / 1e6:.0f} MB.")
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with Image.open(file) as image:
        _check_pixel_count(name, image.width, image.height)
        if least_side:
            image.draft(None, (least_side, least_side))
        return _to_upright_rgb(image)


def _check_pixel_count(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        limit = f"{MAX_PIXELS / 1e6:.0f} megapixels"
        raise ImageError(f"{name} is {width} x {height}, which is over the limit of {limit}. Scale it down.")


def _to_upright_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to RGB. `decode` completes the message of a ValueError with the image's name."""
    image.load()
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of no known range. Convert it to 8 or 16 bits")
    if image.getexif().get(_EXIF_ORIENTATION, _UPRIGHT) != _UPRIGHT:  # checking first saves a copy
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, leaving the image white
        top_bits = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(top_bits.astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
