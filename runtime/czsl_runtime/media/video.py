"""Frames of video files and cameras, through OpenCV."""

import atexit
import itertools
import os
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from czsl_core.errors import CzslError, ImageError, require
from czsl_core.images.preprocess import ImageSource
from czsl_core.log import log

_VIDEO = re.compile(r"(?i)\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|3gp|ts|mts|m2ts|mjpe?g|h26[45]|hevc)$")
_LIVE = re.compile(r"camera:(?P<number>\d+)|(?P<device>/dev/(video|v4l/).+)|gst:(?P<pipeline>.+)|(?i:[a-z]{3,5})://.+")
# OpenCV reports a damaged frame as it does the end, so the end is this many failures in a row, or for this long.
_FAILURES, _FAILING_SECONDS = 250, 2.0
_TIMEOUT_MS = 10_000
# Some containers only estimate their number of frames.
_LEAST_SHARE_READ = 0.9


@dataclass(frozen=True, eq=False)
class Frame:
    """An image and its `source`. `image` is the error, where the source gave none.

    A frame of a video or a camera is an RGB array, and has its `index` and, if known, its `seconds` from the start.
    A camera's tells how many were `dropped` just before it.
    """

    source: str
    image: ImageSource | ImageError
    index: int | None = None
    seconds: float | None = None
    dropped: int | None = None


def is_video(name: str) -> bool:
    return bool(_VIDEO.search(name))


def is_live(name: str) -> bool:
    return _LIVE.fullmatch(name) is not None


def load_opencv() -> Any:
    return require("cv2", "video")


def video_frames(name: str, every: int) -> Iterator[Frame]:
    cv2 = load_opencv()
    if not os.access(name, os.R_OK):
        yield Frame(name, ImageError(f"{name} cannot be read: it does not exist, or is not permitted."))
        return
    capture, count = cv2.VideoCapture(str(Path(name).absolute())), 0  # FFmpeg would take `a:b.mp4` for a protocol
    try:
        for index in _grabbed(capture):
            yield from (_damaged(name, lost) for lost in range(count, index))
            count = index + 1
            if index % every == 0:
                yield _retrieved(cv2, capture, name, index)
        if not count:
            yield Frame(name, ImageError(f"{name} holds no video that OpenCV reads. Convert it to H.264 in MP4."))
        elif count < _LEAST_SHARE_READ * (listed := capture.get(cv2.CAP_PROP_FRAME_COUNT)):
            log.warning("%s ended after %d of the %d frames that it lists. It may be cut off.", name, count, listed)
    finally:
        capture.release()


def live_frames(name: str) -> Iterator[Frame]:
    """Always the newest frame, and none twice. The source ending is an error, since it is not meant to."""
    cv2, shown = load_opencv(), without_secrets(name)
    capture = _open_live(cv2, name)
    if not capture.isOpened():
        advice = "Check that it is connected, and that no other program holds it."
        if name.startswith("gst:"):
            advice = "The pipeline must end in appsink, and OpenCV be built with GStreamer, as JetPack's is."
        elif "://" in name:
            advice = "Check its address, its user and its password, and that this machine can reach it."
        raise CzslError(f"{shown} cannot be opened. {advice}")
    newest, last = _Newest(capture), -1
    try:
        while taken := newest.take():
            index, seconds, pixels = taken
            yield Frame(shown, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), index, round(seconds, 3), index - last - 1)
            last = index
        yield Frame(shown, ImageError(f"{shown} stopped sending frames."))
    finally:
        newest.close()


def _grabbed(capture: Any) -> Iterator[int]:
    """The index of each frame that can be retrieved. A damaged one is passed over, and keeps its index."""
    last, since = -1, time.monotonic()
    for index in itertools.count():
        if capture.grab():
            yield index
            last, since = index, time.monotonic()
        elif index - last >= _FAILURES or time.monotonic() - since > _FAILING_SECONDS:
            return


def _retrieved(cv2: Any, capture: Any, name: str, index: int) -> Frame:
    milliseconds, (is_whole, pixels) = capture.get(cv2.CAP_PROP_POS_MSEC), capture.retrieve()
    if not is_whole:
        return _damaged(name, index)
    seconds = round(milliseconds / 1000, 3) if milliseconds > 0 or not index else None  # a raw stream has no times
    return Frame(name, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), index, seconds)


def _damaged(name: str, index: int) -> Frame:
    return Frame(name, ImageError(f"Frame {index} of {name} is damaged."), index)


def _open_live(cv2: Any, name: str) -> Any:
    found = _LIVE.fullmatch(name)
    assert found
    if found["number"]:
        return cv2.VideoCapture(int(found["number"]))
    if found["device"]:
        return cv2.VideoCapture(name, cv2.CAP_V4L2)
    if found["pipeline"]:
        return cv2.VideoCapture(found["pipeline"], cv2.CAP_GSTREAMER)
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
    return cv2.VideoCapture(name, cv2.CAP_FFMPEG, timeouts)


def without_secrets(name: str) -> str:
    """A camera's address often holds its password, and results are logged and shared."""
    if name.startswith("gst:"):
        name = re.sub(r"(?i)((?:user|pass|pw|token|key|secret|auth)[\w-]*=)\S+", r"\1***", name)
    name = re.sub(r"(?<=://).*@", "", name)
    return re.sub(r"(?i)([?&;/_](?!channel=|subtype=|stream=)[a-z\d.-]+=)[^&]+", r"\1***", name)


class _Newest:
    """Reads without pause on a thread of its own, or frames would grow stale in the driver's queue."""

    def __init__(self, capture: Any) -> None:
        self._changed, self._ended = threading.Condition(), False
        self._frame: tuple[int, float, Any] | None = None
        self._thread = threading.Thread(target=self._read, args=(capture,), name="czsl-camera", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python aborts if it ends while this thread is inside OpenCV

    def take(self) -> tuple[int, float, Any] | None:
        """The index, seconds and pixels of a frame not taken yet. None once there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._frame or self._ended)
            frame, self._frame = self._frame, None
        return frame

    def close(self) -> None:
        self._ended = True
        self._thread.join()
        atexit.unregister(self.close)

    def _read(self, capture: Any) -> None:
        start = time.monotonic()
        try:
            for index in _grabbed(capture):
                is_whole, pixels = capture.retrieve()
                with self._changed:
                    if self._ended:
                        break
                    if is_whole:
                        self._frame = index, time.monotonic() - start, pixels
                        self._changed.notify()
        finally:
            capture.release()
            with self._changed:
                self._ended = True
                self._changed.notify()
