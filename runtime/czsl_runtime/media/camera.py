"""Reads the newest frames of cameras and network streams."""

import atexit
import importlib
import re
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from czsl_core.errors import CzslError, ImageError, first_line
from czsl_core.types import Array
from czsl_runtime.media.video import Decoder, Frame, upright_rgb

_CAMERA = re.compile(
    r"camera:(?P<number>\d+)"
    r"|(?P<device>/dev/(video|v4l/).+)"
    r"|gst:(?P<pipeline>.+)"
    r"|(?i:[a-z]{3,5})://.+"  # a URL
)
_TIMEOUT_SECONDS = 10
# OpenCV reports a damaged frame as it does the end, so the end is this many failures in a row.
_MAX_FAILURES = 25

# For each frame, what converts it to RGB, which is done only for those that are used. None stands for a damaged one.
_Source = Generator[Callable[[], Array] | None, None, None]


def is_camera(name: str) -> bool:
    """Tell whether a name is a live source: `camera:N`, a V4L2 device, a `gst:` pipeline or a URL."""
    return _CAMERA.fullmatch(name) is not None


def camera_frames(name: str) -> Iterator[Frame]:
    """Yield a camera's newest frame each time, and none twice, dropping those that the caller is too slow for.

    A camera is not meant to end, so if it does, the last frame holds an error.
    """
    shown = redact_credentials(name)
    source = _open_camera(name, shown)
    if source is None:
        raise CzslError(f"{shown} cannot be opened. {_advice(name)}")
    reader = _CameraReader(source)
    last_index = -1
    try:
        while newest := reader.take():
            index, seconds, to_rgb = newest
            yield Frame(shown, to_rgb(), index, round(seconds, 3), dropped=index - last_index - 1)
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


def _open_camera(name: str, shown: str) -> _Source | None:
    match = _CAMERA.fullmatch(name)
    assert match
    if match["pipeline"]:
        return _open_with_opencv(match["pipeline"], "CAP_GSTREAMER")
    if match["number"] and sys.platform != "linux":  # FFmpeg knows a camera there only by its name
        return _open_with_opencv(int(match["number"]), "CAP_ANY")
    device = f"/dev/video{match['number']}" if match["number"] else match["device"]
    return _open_with_ffmpeg(device or name, "v4l2" if device else None, shown)


def _open_with_ffmpeg(address: str, kind: str | None, shown: str) -> _Source | None:
    import av

    try:
        options = {"rtsp_flags": "prefer_tcp"}
        container = av.open(
            address, format=kind, container_options=options, timeout=_TIMEOUT_SECONDS, metadata_errors="replace"
        )
    except av.FFmpegError:  # its message has the address's password
        return None
    decoder = Decoder(container, shown)

    def frames() -> _Source:
        with container, suppress(av.FFmpegError):
            yield from (frame and partial(upright_rgb, frame, shown) for frame in decoder)

    return frames()


def _open_with_opencv(address: str | int, api: str) -> _Source | None:
    try:
        cv2: Any = importlib.import_module("cv2")
    except ImportError as error:
        raise CzslError(
            f"This camera needs OpenCV, which cannot be imported ({first_line(error)}). On a Jetson, create the "
            "environment with --system-site-packages, so that it has JetPack's. Elsewhere, pip install opencv-python."
        ) from error
    capture = cv2.VideoCapture(address, getattr(cv2, api))

    def frames() -> _Source:
        failures = 0
        try:
            while failures < _MAX_FAILURES:
                is_read, pixels = capture.read()
                failures = 0 if is_read else failures + 1
                yield partial(cv2.cvtColor, pixels, cv2.COLOR_BGR2RGB) if is_read else None  # it also takes BGRx
        finally:
            capture.release()

    return frames() if capture.isOpened() else None


def _advice(name: str) -> str:
    if name.startswith("gst:"):
        return "The pipeline must end in appsink, and OpenCV be built with GStreamer, as JetPack's is."
    if "://" in name:
        return "Check its address, its user and its password, and that this machine can reach it."
    return "Check that it is connected, and that no other program holds it."


class _CameraReader:
    """Reads continuously on its own thread and keeps the newest frame, or frames would age in the driver's queue."""

    def __init__(self, source: _Source) -> None:
        self._changed = threading.Condition()
        self._ended = False
        self._frame: tuple[int, float, Callable[[], Array]] | None = None
        self._thread = threading.Thread(target=self._read, args=(source,), name="czsl-camera", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python aborts if it ends while this thread is inside a decoder

    def take(self) -> tuple[int, float, Callable[[], Array]] | None:
        """Wait for a new frame, and return its index, seconds and conversion, or None once the camera has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._frame or self._ended)
            frame = self._frame
            self._frame = None
        return frame

    def close(self) -> None:
        self._ended = True
        self._thread.join()
        atexit.unregister(self.close)

    def _read(self, source: _Source) -> None:
        start = time.monotonic()
        try:
            with closing(source):
                for index, to_rgb in enumerate(source):
                    with self._changed:
                        if self._ended:
                            break
                        if to_rgb:
                            self._frame = (index, time.monotonic() - start, to_rgb)
                            self._changed.notify()
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()
