"""Decodes an image from any kind of source to upright 8-bit RGB, for both training and inference."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from czsl_core.errors import ImageError, first_line
from czsl_core.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from czsl_core.types import Array

_EXIF_ORIENTATION = 0x0112
_UPRIGHT = 1
_UNNAMED = "The image"


@dataclass(frozen=True)
class ImageFile:
    """A file that has been read and not yet decoded, with the name that error messages give it."""

    name: str
    data: bytes


ImageSource = str | os.PathLike[str] | bytes | ImageFile | Image.Image | Array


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
    if isinstance(source, Image.Image):
        with _as_image_error(_UNNAMED):
            _check_pixel_count(_UNNAMED, source.width, source.height)
            return _to_upright_rgb(source)

    file = _read_file(source)
    with _as_image_error(file.name), Image.open(io.BytesIO(file.data)) as image:
        _check_pixel_count(file.name, image.width, image.height)
        if least_side:
            image.draft(None, (least_side, least_side))
        return _to_upright_rgb(image)


def snapshot(source: ImageSource) -> ImageFile | Image.Image:
    """Take an image's present content, so that its owner may reuse the array, the PIL image or the file.

    This does only the copying that decoding needs anyway. A file is decoded later, which may be on another thread.

    Args:
        source: A path, a file's bytes, a PIL image or a uint8 RGB array [height, width, 3].

    Returns:
        A source that shares no memory with it.

    Raises:
        ImageError: The image cannot be read, or is too large.
    """
    if not isinstance(source, (np.ndarray, Image.Image)):
        return _read_file(source)
    image = decode(source)  # which copies an array
    return image.copy() if image is source else image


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


def _read_file(source: object) -> ImageFile:
    """Read a path or wrap some bytes, checking the size limit first."""
    if isinstance(source, ImageFile):
        return source
    if isinstance(source, bytes):
        _check_byte_count(_UNNAMED, len(source))
        return ImageFile(_UNNAMED, source)
    if not isinstance(source, (str, os.PathLike)):
        raise ImageError(f"An image is a path, bytes, a PIL image or an array, not {type(source).__name__}.")

    name = os.fspath(source)
    with _as_image_error(name):
        path = Path(name)
        _check_byte_count(name, path.stat().st_size)
        with path.open("rb") as file:
            data = file.read(-1 if path.is_file() else MAX_IMAGE_BYTES + 1)  # a pipe states no size
    _check_byte_count(name, len(data))
    return ImageFile(name, data)


@contextlib.contextmanager
def _as_image_error(name: str) -> Iterator[None]:
    """Turn whatever reading an image raises into an `ImageError` that names it."""
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is not in an image format that Pillow reads. Convert it to JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name} is over the limit of {MAX_PIXELS / 1e6:.0f} megapixels. Scale it down.") from error
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ImageError(f"{name} cannot be read: {reason}.") from error


def _check_byte_count(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"{name} has {size / 1e6:.0f} MB, and the limit is {MAX_IMAGE_BYTES / 1e6:.0f} MB.")


def _check_pixel_count(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        limit = f"{MAX_PIXELS / 1e6:.0f} megapixels"
        raise ImageError(f"{name} is {width} x {height}, which is over the limit of {limit}. Scale it down.")


def _to_upright_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to RGB. `_as_image_error` completes the message of a ValueError with the image's name."""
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
