"""Decodes an image from any kind of source to upright 8-bit RGB, for both training and inference."""

import contextlib
import io
import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError

from czsl_core.errors import CzslError, ImageError, first_line, require
from czsl_core.images.discovery import is_photo
from czsl_core.images.pixels import FULL_DEPTH, TIFF_BITS_PER_SAMPLE, stated_bit_depth, to_8_bits, to_upright_rgb
from czsl_core.limits import MAX_IMAGE_BYTES, MAX_IMAGE_SIDE, MAX_PIXELS
from czsl_core.types import Array

_HEIF_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypmif1")
# Pillow's raw modes for 16-bit colour, and those that read the other byte of each value. "N" is the machine's own
# order, which is little-endian wherever ONNX Runtime runs. Grey with alpha has no other order, but has four bytes.
_LOW_BYTE_MODES = {
    f"{channels};16{order}": f"{channels};16{other}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB")
} | {"LA;16B": "RGBA"}
# Further frames of other formats, such as a phone's JPEG or HEIC, are depth maps and previews.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
# Pillow would have Ghostscript or Windows run these, or what they wrap, and a server must not.
_PROGRAMS = ("EPS", "IPTC", "WMF")
_MAX_TIFF_PAGES = 64  # the levels of a pyramid, and thumbnails
_TIFF_SUBFILE_TYPE = 254  # nonzero in its lowest and third bits for a thumbnail and a mask
_TIFF_PLANES = 284
_TIFF_SAMPLE_FORMAT = 339
_BRAND_BYTES = 40
_UNNAMED = "The image"
_SEVERAL_FRAMES = "it has several frames, and an answer is for one. Save each as a file of its own"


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
        if image.format in _PROGRAMS:
            raise ValueError(f"it is {image.format}, which is not a photo's format. Convert it to JPEG or PNG")
        if image.format == "TIFF":
            _seek_picture(image)
            _check_tiff_samples(image)
        elif image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
            raise ValueError(_SEVERAL_FRAMES)
        _check_pixel_count(file.name, image.width, image.height)
        if least_side:
            image.draft(None, (least_side, least_side))
        if any(_raw_mode(tile) in _LOW_BYTE_MODES for tile in image.tile):
            _load_16_bit_colour(image, file, bit_depth)
        image.load()
        return to_upright_rgb(image, to_srgb, bit_depth)


def check_array(pixels: Array) -> Array:
    """Return a uint8 image as RGB [height, width, 3], or as grey [height, width] or [height, width, 1].

    A fourth channel is dropped, since a camera's is only padding.
    """
    is_rgb_or_grey = pixels.ndim >= 2 and pixels.shape[2:] in ((3,), (4,), (1,), ())
    if pixels.dtype != np.uint8 or not is_rgb_or_grey or not pixels.size:
        raise ImageError(
            "An array must be uint8 RGB of shape [height, width, 3 or 4], or grey of shape [height, width], "
            f"not {pixels.dtype} {list(pixels.shape)}."
        )
    height, width = pixels.shape[:2]
    _check_pixel_count("The array", width, height)
    return pixels[..., :3] if pixels.shape[2:] == (4,) else pixels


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
    if max(width, height) > MAX_IMAGE_SIDE:
        raise ImageError(f"{name} is {width} x {height}, and the limit for a side is {MAX_IMAGE_SIDE:,}. Crop it.")


def _register_heif(name: str) -> None:
    try:
        require("pillow_heif", "heif").register_heif_opener()
    except CzslError as error:
        raise ImageError(f"{name} is a HEIC image, and {error}") from error


def _seek_picture(image: Any) -> None:
    """Go to a TIFF's one picture, past any thumbnails and smaller copies of it."""
    pages = []
    for page in itertools.islice(ImageSequence.Iterator(image), _MAX_TIFF_PAGES):
        is_picture = not image.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & 0b101
        pages.append((is_picture, page.width * page.height))
    _, area = best = max(pages)
    # Not every program marks its thumbnails, but none has half of the picture's pixels.
    if sum(page > (best[0], area / 2) for page in pages) > 1:
        raise ValueError(_SEVERAL_FRAMES)
    image.seek(pages.index(best))


def _check_tiff_samples(image: Any) -> None:
    """Refuse the samples that Pillow misreads without an error."""
    tags = image.tag_v2
    bits = max(tags.get(TIFF_BITS_PER_SAMPLE, (1,)))
    if set(tags.get(_TIFF_SAMPLE_FORMAT, (1,))) != {1} or bits > FULL_DEPTH:
        raise ValueError("its pixels are signed, floating-point or of 32 bits. Convert it to 8 or 16 unsigned bits")
    if bits > 8 and len(image.getbands()) > 1:
        if tags.get(_TIFF_PLANES, 1) != 1:
            raise ValueError("its 16-bit colours are in separate planes. Save it interleaved, or as PNG")
        if not all(_raw_mode(tile) in _LOW_BYTE_MODES for tile in image.tile):
            raise ValueError("its 16-bit colours are CMYK or premultiplied. Save it as RGB")


def _raw_mode(tile: Any) -> str:
    """Read the raw mode of one of Pillow's tiles, which is its last item or the first of that."""
    arguments = tile[-1]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _load_16_bit_colour(image: Any, file: ImageFile, bit_depth: int | None) -> None:
    """Load 16-bit colour at its true depth. Pillow keeps only each value's high byte, so it is made to read both."""
    is_grey = _raw_mode(image.tile[0]) == "LA;16B"
    with Image.open(io.BytesIO(file.data)) as swapped:
        swapped.seek(image.tell())
        swapped.tile = [_reading_low_bytes(tile) for tile in swapped.tile]
        low_bytes = np.asarray(swapped)[..., [1, 1, 1, 3] if is_grey else slice(None)]
    samples = np.asarray(image).astype(np.uint16) << 8 | low_bytes
    depth = stated_bit_depth(image) or bit_depth
    planes = [to_8_bits(samples[..., :3], depth)]
    if image.mode == "RGBA":  # an opaque alpha is often 65,535 whatever the colours' depth
        alpha = samples[..., 3:]
        planes.append(to_8_bits(alpha, depth if depth and not alpha.max() >> depth else FULL_DEPTH))
    image.paste(Image.fromarray(np.concatenate(planes, axis=2)))


def _reading_low_bytes(tile: Any) -> Any:
    *head, arguments = tile
    raw_mode = _LOW_BYTE_MODES[_raw_mode(tile)]
    fields = (*head, raw_mode if isinstance(arguments, str) else (raw_mode, *arguments[1:]))
    return fields if type(tile) is tuple else tile._make(fields)  # a named tuple in later releases of Pillow
