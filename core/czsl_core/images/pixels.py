"""Converts an opened image to what its file means: upright, in 8 bits, and in sRGB."""

import contextlib
import functools
import io

import numpy as np
from PIL import Image, ImageCms

from czsl_core.log import log
from czsl_core.types import Array

FULL_DEPTH = 16
TIFF_BITS_PER_SAMPLE = 258

_EXIF_ORIENTATION = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0
_TIFF_MAX_SAMPLE_VALUE = 281
# A 16-bit image with no value above 14 bits is more likely a camera's raw range than a dark picture.
_SUSPECT_DEPTH = 14
# Most files that have a profile have one of the many of sRGB, which differ by about this many levels of 255.
_SAME_COLOUR = 2
_PROBE_COLOURS = 512


def to_upright_rgb(image: Image.Image, to_srgb: bool, bit_depth: int | None) -> Image.Image:
    """Convert a loaded image of any mode to upright RGB, with any transparency on white.

    `image` is not changed, and is itself returned if it needs no conversion. Converting the result again changes
    nothing. The message of a `ValueError` from here continues "cannot be read:".
    """
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of no known range. Convert it to 8 or 16 bits")

    converted = image
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, leaving the image white
        samples = np.asarray(image)
        if samples.min() < 0 or samples.max() >> FULL_DEPTH:
            raise ValueError("its pixels are negative or beyond 16 bits. Convert it to 8 or 16 unsigned bits")
        grey = to_8_bits(samples, stated_bit_depth(image) or bit_depth)
        is_inverted = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO  # Pillow heeds it in 8 bits
        converted = Image.fromarray(~grey if is_inverted else grey)
    if converted.mode in ("RGBA", "LA", "PA") or "transparency" in converted.info:
        background = Image.new("RGBA", converted.size, "white")
        opaque_mode = "L" if converted.mode in ("L", "LA") else "RGB"
        converted = Image.alpha_composite(background, converted.convert("RGBA")).convert(opaque_mode)
    if to_srgb and image.info.get("icc_profile"):
        converted = _apply_profile(converted, image.info["icc_profile"])
    if converted.mode != "RGB":
        converted = converted.convert("RGB")
    transpose = _upright_transpose(image)
    if transpose is not None:
        converted = converted.transpose(transpose)

    if converted is not image:
        converted.info = {}  # its orientation and its profile no longer apply
    return converted


def stated_bit_depth(image: Image.Image) -> int | None:
    """Read how many bits of a 16-bit image are in use, or return None if its file states no depth below 16.

    Other formats than TIFF define their values as full range.
    """
    tags = getattr(image, "tag_v2", {})
    stored = max(tags.get(TIFF_BITS_PER_SAMPLE, (FULL_DEPTH,)))
    largest_value = max(tags.get(_TIFF_MAX_SAMPLE_VALUE, (0,)))
    # Some programs write a picture's brightest value there, which is no depth.
    is_range = largest_value & (largest_value + 1) == 0
    depths = [stored, largest_value.bit_length()] if is_range else [stored]
    return min((depth for depth in depths if 8 <= depth < FULL_DEPTH), default=None)


def to_8_bits(samples: Array, bit_depth: int | None) -> Array:
    """Keep the top 8 of the `bit_depth` bits that 16-bit samples use. None takes all 16, and refuses if in doubt.

    An image is never stretched by its own maximum, which would change with its content.
    """
    used_bits = int(samples.max()).bit_length()
    if bit_depth is None:
        bit_depth = FULL_DEPTH
        if 0 < used_bits <= _SUSPECT_DEPTH:
            raise ValueError(
                f"it uses only {used_bits} of its 16 bits. Give its camera's number of bits as --bit-depth, "
                "or 16 if it is just dark"
            )
    if used_bits > bit_depth:
        raise ValueError(f"it has values of {used_bits} bits, and its bit depth is given as {bit_depth}")
    return (samples >> (bit_depth - 8)).astype(np.uint8)


def swap_red_and_blue(pixels: Array) -> Array:
    """Convert uint8 [height, width, 3] between BGR and RGB, into a new array."""
    swapped = pixels.copy()  # copying a reversed view instead goes three bytes at a time, and is much slower
    swapped[..., 0] = pixels[..., 2]
    swapped[..., 2] = pixels[..., 0]
    return swapped


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Read only the orientation tag. Pillow's `exif_transpose` rewrites the others, and fails on odd ones."""
    with contextlib.suppress(Exception):  # junk can raise nearly anything, and viewers then show the image as stored
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    return None


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    transform = _transform_to_srgb(profile, image.mode)
    return image if transform is None else transform.apply(image)


@functools.lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform for a profile, or return None if it would change nothing."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError as error:
        log.warning("An image's colour profile cannot be used (%s), so its colours are taken for sRGB.", error)
        return None
    colours = np.random.RandomState(0).bytes(_PROBE_COLOURS * Image.getmodebands(mode))
    probe = Image.frombytes(mode, (_PROBE_COLOURS, 1), colours)
    change = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SAME_COLOUR else None
