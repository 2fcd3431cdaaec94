"""Says where a frame's objects are, in one way for `predict`, `Predictor.scan` and `serve`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.boxes import pixel_edges
from czsl_core.images.decoding import ImageSource
from czsl_core.images.preprocess import Preprocessing
from czsl_core.log import log
from czsl_core.types import Array, Box, StrPath
from czsl_runtime.media.video import Frame
from czsl_runtime.objects.box_files import BoxFile
from czsl_runtime.objects.finding import Finder

# Takes an RGB array [H, W, 3], and gives what `predict_boxes` takes.
Detector = Callable[[Array], Any]


class Scene(NamedTuple):
    """A decoded frame [H, W, 3], the region of it that was searched, and its objects' boxes [N, 4] in whole pixels."""

    image: Array
    region: Box
    boxes: Array

    def crops(self) -> list[Array]:
        """View each box's pixels."""
        return [self.image[top:bottom, left:right] for left, top, right, bottom in self.boxes.tolist()]


class Locator:
    """Takes the arguments `roi`, `find` and `boxes` of `Predictor.scan`. With `roi` alone, that is the one object."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        roi: Sequence[float] | None = None,
        find: ImageSource | None = None,
        boxes: StrPath | Detector | None = None,
    ) -> None:
        if find is not None and boxes is not None:
            raise CzslError("--find and --boxes both say where the objects are. Give one of them.")
        if roi is not None and not (len(roi) == 4 and 0 <= roi[0] < roi[2] and 0 <= roi[1] < roi[3]):
            raise CzslError(f"--roi is left, top, right and bottom in pixels, which {list(roi)} cannot be.")
        if not (boxes is None or callable(boxes) or isinstance(boxes, (str, os.PathLike))):
            raise CzslError("boxes is a detector's file, or a function of an image. For an array, use predict_boxes.")
        self._preprocessing = preprocessing
        self._roi = roi
        self._finder = None if find is None else Finder(self._decode(find))
        self._detector = boxes if callable(boxes) else None
        self._file = BoxFile(Path(boxes)) if isinstance(boxes, (str, os.PathLike)) else None

    def locate(self, frame: Frame, boxes: Array | None = None) -> Scene | ImageError:
        """Decode a frame and find its objects, unless their `boxes` are given. A bad frame gives its error."""
        if isinstance(frame.image, ImageError):
            return frame.image
        try:
            image = self._decode(frame.image)
        except ImageError as error:
            return error
        height, width, _ = image.shape
        if boxes is None and self._file:
            boxes = self._file.boxes(frame, width, height)
        elif boxes is None and self._detector:
            boxes = self._detector(image)
        try:
            return self._scene(image, boxes)
        except CzslError as error:
            message = f"{frame.source}: {error}"
            if frame.index is not None and boxes is None:  # then every later frame would fail too
                raise CzslError(message) from error
            return ImageError(message)

    def warn_if_unused(self) -> None:
        """Warn if a file of boxes was for none of the frames, which looks like an empty scene."""
        if self._file and self._file.is_unused:
            log.warning("--boxes has no box for any of these images or frames, which are matched by their names.")

    def _scene(self, image: Array, boxes: Any) -> Scene:
        height, width, _ = image.shape
        region = (0, 0, width, height)
        if self._roi is not None:
            if self._roi[0] >= width or self._roi[1] >= height:
                raise CzslError(f"--roi lies outside the image, which is {width} x {height}.")
            left, top, right, bottom = pixel_edges([self._roi], width, height)[0]
            region = (left, top, right, bottom)
        if boxes is None:
            return Scene(image, region, self._finder.boxes(image, region) if self._finder else np.array([region]))
        edges = np.array(pixel_edges(boxes, width, height), dtype=int).reshape(-1, 4)
        centres = (edges[:, :2] + edges[:, 2:]) / 2
        return Scene(image, region, edges[((centres >= region[:2]) & (centres <= region[2:])).all(axis=1)])

    def _decode(self, source: ImageSource) -> Array:
        if isinstance(source, np.ndarray) and source.shape[2:] == (3,) and source.dtype == np.uint8:
            return source
        return np.asarray(self._preprocessing.decode(source, full_size=True))
