"""Resizes an image to a model's uint8 input, for both training and inference.

Scaling and normalization are not done here. They are part of the model.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from czsl_core.errors import CzslError
from czsl_core.images.decoding import ImageFile, ImageSource, check_array, decode, read_file
from czsl_core.images.filters import Interpolation as Interpolation
from czsl_core.images.pixels import FULL_DEPTH
from czsl_core.images.shrinking import CAN_SHRINK, shrink
from czsl_core.limits import MAX_IMAGE_SIZE
from czsl_core.types import Array

Resize = Literal["crop", "pad", "squash"]

_MAX_CROP_ASPECT = 32
_MIN_FAST_SCALE = 2
# A JPEG decoded at reduced size keeps this many times the target's side, so that the resize still antialiases.
_DECODE_MARGIN = 1.5


class Layout(NamedTuple):
    """The size that an image is resized to, and the corner of the part that is cut out. A negative one pads."""

    width: int
    height: int
    left: int
    top: int


@dataclass(frozen=True)
class Preprocessing:
    """The transform from an image to a model's input.

    Attributes:
        size: The input's height, in pixels.
        resize: `crop` scales the image to cover the input and keeps the centre. `pad` scales it to fit and pads
            with black. `squash` scales each side by itself, which may change the aspect ratio.
        interpolation: The resampling filter.
        fast_decode: Whether to decode a large JPEG at a half, a quarter or an eighth of its size.
        to_srgb: Whether to apply an image's colour profile. Models that were stored without this key do not.
        bit_depth: How many bits of a 16-bit image are in use, unless its file says. None takes all 16, and
            refuses an image that may have fewer.
        fast_resize: Whether an image whose sides both shrink at least twofold is resized to nearly Pillow's pixels with
            vector instructions. Models that were stored without this key use Pillow alone.
        width: The input's width, or None if it is square.
    """

    size: int
    resize: Resize
    interpolation: Interpolation = "bicubic"
    fast_decode: bool = True
    to_srgb: bool = False
    bit_depth: int | None = None
    fast_resize: bool = False
    width: int | None = None

    def __post_init__(self) -> None:
        for side in self.shape:
            if not 1 <= side <= MAX_IMAGE_SIZE:
                raise CzslError(f"A model's image size must be from 1 to {MAX_IMAGE_SIZE}, not {side}.")
        check_bit_depth(self.bit_depth)

    @property
    def shape(self) -> tuple[int, int]:
        """The input's height H and width W."""
        return self.size, self.size if self.width is None else self.width

    def load(self, source: ImageSource) -> Array:
        """Decode and resize an image to uint8 RGB [H, W, 3]. An array that has this shape is not copied."""
        if isinstance(source, np.ndarray) and source.shape[2:] in ((3,), (4,)):
            source = check_array(source)
            height, width, _ = source.shape
            if (height, width) == self.shape:
                return np.ascontiguousarray(source)
            if self._shrinks_fast(width, height):
                return self._shrink(source)
        return self.apply(self.decode(source))

    def decode(self, source: ImageSource, full_size: bool = False) -> Image.Image:
        """Decode an image to upright RGB, at reduced size if `fast_decode` allows and `full_size` is not set."""
        least_side = round(_DECODE_MARGIN * max(self.shape)) if self.fast_decode and not full_size else None
        return decode(source, least_side, to_srgb=self.to_srgb, bit_depth=self.bit_depth)

    def snapshot(self, source: ImageSource) -> ImageFile | Image.Image | Array:
        """Copy an image's present content, so that its owner may reuse the array, the PIL image or the file.

        A file is only read. It is decoded later, which may be on another thread.
        """
        if isinstance(source, np.ndarray):
            return check_array(source).copy()
        if not isinstance(source, Image.Image):
            return read_file(source)
        image = self.decode(source)
        return image.copy() if image is source else image

    def apply(self, image: Image.Image) -> Array:
        """Resize a decoded RGB image to uint8 [H, W, 3]."""
        if self._shrinks_fast(*image.size):
            return self._shrink(np.asarray(image))

        resampling = Image.Resampling[self.interpolation.upper()]
        rows, columns = self.shape
        short, long = sorted(image.size)
        if self.resize == "crop" and long > _MAX_CROP_ASPECT * short:  # enlarging all of a strip could take gigabytes
            width, height = image.size
            across = min(width, height * columns / rows)
            down = min(height, width * rows / columns)
            centre = ((width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2)
            return np.asarray(image.resize((columns, rows), resampling, centre))

        width, height, left, top = self.layout(*image.size)
        resized = image.resize((width, height), resampling)
        if resized.size != (columns, rows):
            resized = resized.crop((left, top, left + columns, top + rows))  # Pillow pads with black
        return np.asarray(resized)

    def layout(self, width: int, height: int) -> Layout:
        """Plan the resize of an image, rounding as open_clip's three resize modes do so that the pixels are equal."""
        rows, columns = self.shape
        if self.resize == "squash":
            return Layout(columns, rows, 0, 0)
        if self.resize == "pad":
            ratio = max(width / columns, height / rows)
            width = max(round(width / ratio), 1)
            height = max(round(height / ratio), 1)
            return Layout(width, height, -((columns - width) // 2), -((rows - height) // 2))
        width, height = max(rows * width // height, columns), max(columns * height // width, rows)
        return Layout(width, height, round((width - columns) / 2), round((height - rows) / 2))

    def _shrinks_fast(self, width: int, height: int) -> bool:
        if not (self.fast_resize and CAN_SHRINK):
            return False
        layout = self.layout(width, height)
        return width >= _MIN_FAST_SCALE * layout.width and height >= _MIN_FAST_SCALE * layout.height

    def _shrink(self, image: Array) -> Array:
        rows, columns = self.shape
        width, height, left, top = self.layout(image.shape[1], image.shape[0])
        resized = shrink(image, width, height, self.interpolation)
        kept = resized[max(top, 0) :, max(left, 0) :][:rows, :columns]
        pixels = np.zeros((rows, columns, 3), dtype=np.uint8)
        pixels[max(-top, 0) :, max(-left, 0) :][: kept.shape[0], : kept.shape[1]] = kept
        return pixels


def check_bit_depth(bit_depth: int | None) -> None:
    """Validate a caller's bit depth, if one is given."""
    if bit_depth is not None and not 8 <= bit_depth <= FULL_DEPTH:
        raise CzslError(f"The bit depth must be from 8 to {FULL_DEPTH}, not {bit_depth}.")
