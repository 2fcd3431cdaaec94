"""Reads the frames of video files with OpenCV."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from czsl_core.errors import ImageError, require_opencv
from czsl_core.images.decoding import ImageSource
from czsl_core.log import log

_VIDEO = re.compile(r"(?i)\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|3gp|ts|mts|m2ts|mjpe?g|h26[45]|hevc)$")
# OpenCV reports a damaged frame as it does the end, so the end is this many failures in a row, or for this long.
_MAX_FAILURES = 250
_MAX_FAILING_SECONDS = 2.0
# Some containers only estimate their number of frames.
_MIN_FRACTION_READ = 0.9
# How FFmpeg's code for planar YUV of over 8 bits starts. Its last byte is the number of bits.
_DEEP_YUV = b"Y3"
_FIRST_UPRIGHT_OPENCV = (4, 7)


@dataclass(frozen=True, eq=False)
class Frame:
    """One image from a file, a video or a camera.

    Attributes:
        source: The name of the file or the camera.
        image: The image, or the error if the source gave none. From a video or a camera, it is an RGB array.
        index: The frame's number in a video or a camera's stream.
        seconds: Its time from the start, if that is known.
        dropped: How many of a camera's frames were dropped just before this one.
    """

    source: str
    image: ImageSource | ImageError
    index: int | None = None
    seconds: float | None = None
    dropped: int | None = None


def is_video(name: str) -> bool:
    """Tell whether a name has a video file's extension."""
    return bool(_VIDEO.search(name))


def video_frames(name: str, every: int) -> Iterator[Frame]:
    """Decode one in `every` frames of a video. A damaged frame or an unreadable file gives a frame with the error."""
    cv2 = require_opencv()
    if not os.access(name, os.R_OK):
        yield Frame(name, ImageError(f"{name} cannot be read: it does not exist, or permission is denied."))
        return
    capture = cv2.VideoCapture(str(Path(name).absolute()))  # FFmpeg would take a relative `a:b.mp4` for a protocol
    count = 0
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # some releases leave it off
        _warn_of_wrong_pixels(cv2, capture, name)
        for index in grab_frames(capture):
            for skipped in range(count, index):
                yield _damaged_frame(name, skipped)
            count = index + 1
            if index % every == 0:
                yield _retrieve(cv2, capture, name, index)
        if not count:
            yield Frame(name, ImageError(f"{name} holds no video that OpenCV reads. Convert it to H.264 in MP4."))
            return
        listed = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        if count < _MIN_FRACTION_READ * listed:
            log.warning("%s ended after %d of the %d frames that it lists. It may be cut off.", name, count, listed)
    finally:
        capture.release()


def grab_frames(capture: Any) -> Iterator[int]:
    """Advance through an open `cv2.VideoCapture`, and yield the index of each frame that is ready to be retrieved.

    A damaged frame is skipped, but still takes an index.
    """
    last_index = -1
    last_time = time.monotonic()
    for index in itertools.count():
        if capture.grab():
            yield index
            last_index = index
            last_time = time.monotonic()
        elif index - last_index >= _MAX_FAILURES or time.monotonic() - last_time > _MAX_FAILING_SECONDS:
            return


def _warn_of_wrong_pixels(cv2: Any, capture: Any, name: str) -> None:
    pixel_format = int(capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)).to_bytes(4, "little", signed=True)
    if pixel_format.startswith(_DEEP_YUV):
        log.warning(
            "%s has %d bits per colour, as HDR video does. OpenCV gives HDR the wrong colours, so record in SDR.",
            name,
            pixel_format[3],
        )
    version = tuple(int(number) for number in cv2.__version__.split(".")[:2])
    if version < _FIRST_UPRIGHT_OPENCV and capture.get(cv2.CAP_PROP_ORIENTATION_META) in (90, 270):
        log.warning("%s is a portrait video, which OpenCV %s may turn upside down. Upgrade it.", name, cv2.__version__)


def _retrieve(cv2: Any, capture: Any, name: str, index: int) -> Frame:
    milliseconds = capture.get(cv2.CAP_PROP_POS_MSEC)
    is_decoded, pixels = capture.retrieve()
    if not is_decoded:
        return _damaged_frame(name, index)
    has_timestamp = milliseconds > 0 or index == 0  # a raw stream has none
    seconds = round(milliseconds / 1000, 3) if has_timestamp else None
    return Frame(name, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels), index, seconds)


def _damaged_frame(name: str, index: int) -> Frame:
    return Frame(name, ImageError(f"Frame {index} of {name} is damaged."), index)
