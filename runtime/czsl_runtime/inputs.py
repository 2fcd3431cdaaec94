"""Turns a caller's images into a backend's inputs, on the GPU where the backend has one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from czsl_core.errors import ImageError
from czsl_core.images.boxes import crop_boxes, pixel_edges
from czsl_core.images.decoding import ImageSource
from czsl_core.images.pixels import swap_red_and_blue
from czsl_core.images.prefetch import batched
from czsl_core.types import Array
from czsl_runtime.backends.base import DevicePixels
from czsl_runtime.backends.device_arrays import DeviceArray, view_array
from czsl_runtime.backends.resize_kernel import MAX_CROPS
from czsl_runtime.session import Session

Pixels = Array | DevicePixels
Taken = ImageSource | DevicePixels | ImageError


class InputReader:
    """Reads an image in two steps: it is taken on the caller's thread, and may be preprocessed on another.

    Either step returns an image's error in its place.
    """

    def __init__(self, session: Session) -> None:
        self._backend = session.backend
        self._gpu = session.backend.preprocessor
        self._preprocessing = session.preprocessing

    def take(self, source: ImageSource | ImageError, bgr: bool) -> Taken:
        """Take an image without copying it. One that the GPU preprocesses becomes the finished input."""
        if isinstance(source, ImageError):
            return source
        try:
            image = self._view(source)
            return self._gpu.preprocess(image, bgr)[0] if self._gpu and self._gpu.takes(image) else image
        except ImageError as error:
            return error

    def snapshot(self, source: ImageSource | ImageError, bgr: bool, copies_arrays: bool) -> Taken:
        """Take an image's present content, so that its owner may reuse it."""
        image = self.take(source, bgr)
        is_kept_array = isinstance(image, np.ndarray) and not copies_arrays
        if isinstance(image, (DevicePixels, ImageError)) or is_kept_array:
            return image
        try:
            return self._preprocessing.snapshot(image)
        except ImageError as error:
            return error

    def preprocess(self, image: Taken, is_bgr: bool) -> Pixels | ImageError:
        """Finish an image that has been taken."""
        if isinstance(image, (DevicePixels, ImageError)):
            return image
        try:
            pixels = self._preprocessing.load(image)
        except ImageError as error:
            return error
        if is_bgr:
            return swap_red_and_blue(pixels)  # after resizing, when there is least to copy
        return pixels

    def crops(self, source: ImageSource, boxes: ArrayLike, bgr: bool) -> Iterator[tuple[list[Any], list[list[int]]]]:
        """Yield lists of an image's crops, ready to be taken, with their edges. The GPU gets the image once a list."""
        image = self._view(source)
        if not (self._gpu and self._gpu.takes(image)):
            yield crop_boxes(image, boxes, self._preprocessing)
            return
        height, width = (image.height, image.width) if isinstance(image, DeviceArray) else image.shape[:2]
        for edges in batched(pixel_edges(boxes, width, height), MAX_CROPS):
            yield self._gpu.preprocess(image, bgr, edges), edges

    def on_host(self, pixels: Pixels) -> Array:
        """Return a preprocessed image as an array, which downloads one that is on the GPU."""
        if isinstance(pixels, DevicePixels):
            assert self._gpu is not None
            return self._gpu.download(pixels)
        return pixels

    def _view(self, source: ImageSource) -> Any:
        if self._gpu:
            return self._gpu.view(source)
        image = view_array(source)
        if isinstance(image, DeviceArray):
            raise ImageError(f"The array is on a GPU, and {self._backend.name} takes only those on the host.")
        return image
