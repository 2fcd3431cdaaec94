"""Decodes an image from any kind of source to upright 8-bit RGB, for both training and inference."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from czsl_core.errors import CzslError, ImageError, first_line, require
from czsl_core.images.discovery import is_photo
from czsl_core.images.pixels import FULL_DEPTH, stated_bit_depth, to_8_bits, to_upright_rgb
from czsl_core.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from czsl_core.types import Array

_HEIF_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypmif1")
# "N" is the machine's own order, which is little-endian wherever ONNX Runtime runs.
_OTHER_BYTE_ORDER = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
_BRAND_BYTES = 40
_UNNAMED = "The image"


@dataclass(frozen=True)
class ImageFile:
    """A file that has been read and not yet decoded, with the name that error messages give it."""

    name: str
    data: bytes


ImageSource = str | os.PathLike[str] | bytes | ImageFile | Image.Image | Array


def decode(
    source: ImageSource, least_side: int | None = None, *, to_srgb: bool = True, bit_depth: int | None = FULL_DEPTH
) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF rotation applied and any transparency on white.

    The result shares no memory with an array. An image that cannot be read, or is too large, raises `ImageError`. With
    `least_side`, a JPEG file may be decoded at reduced size, with both sides at least that many pixels. `bit_depth` is
    as for `to_8_bits`, and applies unless the file states its own.
    """
    if isinstance(source, np.ndarray):
        pixels = check_array(source)
        if pixels.shape[2:] == (3,):
            return Image.fromarray(pixels)
        return Image.fromarray(pixels.reshape(pixels.shape[:2])).convert("RGB")
    if isinstance(source, Image.Image):
        with _as_image_error(_UNNAMED):
            _check_pixel_count(_UNNAMED, source.width, source.height)
            source.load()
            return to_upright_rgb(source, to_srgb, bit_depth)

    file = read_file(source)
    is_avif = b"avif" in file.data[:_BRAND_BYTES]  # it may share a signature with HEIC, and Pillow reads it
    if file.data[4:12] in _HEIF_SIGNATURES and not is_avif:
        _register_heif(file.name)
    with _as_image_error(file.name), Image.open(io.BytesIO(file.data)) as image:
        _check_pixel_count(file.name, image.width, image.height)
        if least_side:
            image.draft(None, (least_side, least_side))
        if image.mode == "RGB" and any(map(_is_16_bit, image.tile)):
            _load_16_bit_colour(image, file, bit_depth)
        image.load()
        return to_upright_rgb(image, to_srgb, bit_depth)


def check_array(pixels: Array) -> Array:
    """Return an array if it is a uint8 image: RGB [height, width, 3], or grey [height, width] or [height, width, 1]."""
    is_rgb_or_grey = pixels.ndim >= 2 and pixels.shape[2:] in ((3,), (1,), ())
    if pixels.dtype != np.uint8 or not is_rgb_or_grey or not pixels.size:
        raise ImageError(
            "An array must be uint8 RGB of shape [height, width, 3], or grey of shape [height, width], "
            f"not {pixels.dtype} {list(pixels.shape)}."
        )
    height, width = pixels.shape[:2]
    _check_pixel_count("The array", width, height)
    return pixels


def read_file(source: object) -> ImageFile:
    """Read an image's file into memory from a path or from bytes, checking the size limit first."""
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
        status = path.stat()
        _check_byte_count(name, status.st_size)
        if stat.S_ISFIFO(status.st_mode) and is_photo(path.name):  # unlike /dev/stdin, it is unlikely to have a writer
            raise ValueError("it is a pipe, and not a file")
        with path.open("rb") as file:
            data = file.read(-1 if stat.S_ISREG(status.st_mode) else MAX_IMAGE_BYTES + 1)  # a pipe states no size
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


def _register_heif(name: str) -> None:
    try:
        require("pillow_heif", "heif").register_heif_opener()
    except CzslError as error:
        raise ImageError(f"{name} is a HEIC image, and {error}") from error


def _is_16_bit(tile: Any) -> bool:
    """Tell whether one of Pillow's tiles, whose last item holds its raw mode, has 16 bits for each colour."""
    return "RGB;16" in str(tile[-1])


def _load_16_bit_colour(image: Image.Image, file: ImageFile, bit_depth: int | None) -> None:
    """Load 16-bit RGB at its true depth. Pillow keeps only each value's high byte, so it is made to read both."""
    with Image.open(io.BytesIO(file.data)) as swapped:
        swapped.tile = [_with_other_byte_order(tile) for tile in swapped.tile]
        low_bytes = np.asarray(swapped)
    samples = np.asarray(image).astype(np.uint16) << 8 | low_bytes
    image.paste(Image.fromarray(to_8_bits(samples, stated_bit_depth(image) or bit_depth)))


def _with_other_byte_order(tile: Any) -> Any:
    *head, arguments = tile
    raw_mode, *others = (arguments,) if isinstance(arguments, str) else arguments
    swapped = _OTHER_BYTE_ORDER[raw_mode]
    fields = (*head, swapped if isinstance(arguments, str) else (swapped, *others))
    return fields if type(tile) is tuple else tile._make(fields)  # a named tuple in later releases of Pillow
