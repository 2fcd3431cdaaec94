"""Reads the newest frames of cameras and network streams with OpenCV."""

import atexit
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from czsl_core.errors import CzslError, ImageError, require_opencv
from czsl_runtime.media.video import Frame, grab_frames

_CAMERA = re.compile(
    r"camera:(?P<number>\d+)"
    r"|(?P<device>/dev/(video|v4l/).+)"
    r"|gst:(?P<pipeline>.+)"
    r"|(?i:[a-z]{3,5})://.+"  # a URL
)
_TIMEOUT_MS = 10_000


def is_camera(name: str) -> bool:
    """Tell whether a name is a live source: `camera:N`, a V4L2 device, a `gst:` pipeline or a URL."""
    return _CAMERA.fullmatch(name) is not None


def camera_frames(name: str) -> Iterator[Frame]:
    """Yield a camera's newest frame each time, and none twice, dropping those that the caller is too slow for.

    A camera is not meant to end, so if it does, the last frame holds an error.
    """
    cv2 = require_opencv()
    shown = redact_credentials(name)
    capture = _open_camera(cv2, name)
    if not capture.isOpened():
        raise CzslError(f"{shown} cannot be opened. {_advice(name)}")
    reader = _CameraReader(capture)
    last_index = -1
    try:
        while newest := reader.take():
            index, seconds, pixels = newest
            rgb = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)
            yield Frame(shown, rgb, index, round(seconds, 3), dropped=index - last_index - 1)
            last_index = index
        yield Frame(shown, ImageError(f"{shown} stopped sending frames."))
    finally:
        reader.close()


def redact_credentials(name: str) -> str:
    """Hide the secrets in a camera's address, since results are logged and shared.

    A URL's user and password are removed, and each parameter that may be secret becomes `***`.
    """
    if name.startswith("gst:"):
        name = re.sub(r"(?i)((?:user|pass|pw|token|key|secret|auth)[\w-]*=)\S+", r"\1***", name)
    name = re.sub(r"(?<=://).*@", "", name)
    return re.sub(r"(?i)([?&;/_](?!channel=|subtype=|stream=)[a-z\d.-]+=)[^&]+", r"\1***", name)


def _open_camera(cv2: Any, name: str) -> Any:
    match = _CAMERA.fullmatch(name)
    assert match
    if match["number"]:
        return cv2.VideoCapture(int(match["number"]))
    if match["device"]:
        return cv2.VideoCapture(name, cv2.CAP_V4L2)
    if match["pipeline"]:
        return cv2.VideoCapture(match["pipeline"], cv2.CAP_GSTREAMER)
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
    return cv2.VideoCapture(name, cv2.CAP_FFMPEG, timeouts)


def _advice(name: str) -> str:
    if name.startswith("gst:"):
        return "The pipeline must end in appsink, and OpenCV be built with GStreamer, as JetPack's is."
    if "://" in name:
        return "Check its address, its user and its password, and that this machine can reach it."
    return "Check that it is connected, and that no other program holds it."


class _CameraReader:
    """Reads continuously on its own thread and keeps the newest frame, or frames would age in the driver's queue."""

    def __init__(self, capture: Any) -> None:
        self._changed = threading.Condition()
        self._ended = False
        self._frame: tuple[int, float, Any] | None = None
        self._thread = threading.Thread(target=self._read, args=(capture,), name="czsl-camera", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python aborts if it ends while this thread is inside OpenCV

    def take(self) -> tuple[int, float, Any] | None:
        """Wait for a new frame, and return its index, seconds and pixels. Return None once the camera has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._frame or self._ended)
            frame = self._frame
            self._frame = None
        return frame

    def close(self) -> None:
        self._ended = True
        self._thread.join()
        atexit.unregister(self.close)

    def _read(self, capture: Any) -> None:
        start = time.monotonic()
        try:
            for index in grab_frames(capture):
                is_decoded, pixels = capture.retrieve()
                with self._changed:
                    if self._ended:
                        break
                    if is_decoded:
                        seconds = time.monotonic() - start
                        self._frame = (index, seconds, pixels)
                        self._changed.notify()
        finally:
            capture.release()
            with self._changed:
                self._ended = True
                self._changed.notify()
