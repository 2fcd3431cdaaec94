"""Reads the frames of video files with PyAV."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import ImageError
from czsl_core.images.decoding import ImageSource
from czsl_core.limits import MAX_PIXELS
from czsl_core.types import Array

_VIDEO = re.compile(r"(?i)\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|3gp|ts|mts|m2ts|mjpe?g|h26[45]|hevc)$")
# The transfer functions PQ and HLG, by their numbers in ITU-T H.273.
_HDR_TRANSFERS = (16, 18)
_TO_SDR = "zscale=t=bt709:p=bt709:m=bt709:npl=203,format=yuv420p"
# The containers that state their length. FFmpeg only estimates that of the others.
_STATING_LENGTH = ("mov", "matroska", "avi", "flv")
_MICROSECONDS = 1e6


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
    """Decode one in `every` frames of a video. A damaged frame or file gives a frame with the error."""
    import av  # not at the top, since it is slow to import

    if not os.access(name, os.R_OK):
        yield Frame(name, ImageError(f"{name} cannot be read: it does not exist, or permission is denied."))
        return
    try:
        # FFmpeg would take a relative `a:b.mp4` for a protocol, and would follow a playlist's addresses.
        with av.open(
            str(Path(name).absolute()), container_options={"protocol_whitelist": "file"}, metadata_errors="replace"
        ) as video:
            yield from _frames(video, name, every)
    except av.FFmpegError as error:
        message = f"{name} holds no video that can be read, and may be cut off ({error.strerror})."
        yield Frame(name, ImageError(message))
    except ImageError as error:
        yield Frame(name, error)


class Decoder:
    """Decodes the video stream of an open container, and notes how far in time its packets reach.

    Raises:
        ImageError: There is no such stream, or it is HDR.
    """

    def __init__(self, container: Any, name: str) -> None:
        self._container = container
        self.stream = container.streams.best("video")
        if self.stream is None or self.stream.codec_context is None:
            raise ImageError(f"{name} holds no video that can be read. Convert it to H.264 in MP4.")
        if self.stream.codec_context.color_trc in _HDR_TRANSFERS:
            command = f"ffmpeg -i {shlex.quote(name)} -vf {_TO_SDR} sdr.mp4"
            raise ImageError(f"{name} is HDR video, whose colours no model was trained on. Convert it: {command}")
        # By default, a decoder paints over what it cannot read.
        self.stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
        self.reached_seconds = 0.0

    def __iter__(self) -> Iterator[Any]:
        """Yield each `av.VideoFrame`, or None in place of a damaged one."""
        import av

        for packet in self._container.demux():
            if packet.pts is not None or packet.dts is not None:
                end = (packet.dts if packet.pts is None else packet.pts) + (packet.duration or 0)
                self.reached_seconds = max(self.reached_seconds, float(end * packet.time_base))
            if packet.stream is not self.stream:
                continue
            try:
                yield from (None if frame.is_corrupt or packet.is_corrupt else frame for frame in packet.decode())
            except av.FFmpegError:
                yield None


def upright_rgb(frame: Any, name: str) -> Array:
    """Convert an `av.VideoFrame` of the source `name` by its own colour matrix, range and rotation."""
    import av

    try:
        pixels = frame.to_ndarray(format="rgb24", src_color_range=frame.color_range)
    except av.FFmpegError as error:
        kind = f"{frame.format.name} with the colour matrix {int(frame.colorspace)}"
        raise ImageError(f"{name} is {kind}, which FFmpeg cannot convert to RGB. Record in BT.709.") from error
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def _frames(container: Any, name: str, every: int) -> Iterator[Frame]:
    decoder = Decoder(container, name)
    stream = decoder.stream
    start = float((stream.start_time or 0) * stream.time_base)
    index = -1
    for index, frame in enumerate(decoder):
        if frame is None:
            yield Frame(name, ImageError(f"Frame {index} of {name} is damaged."), index)
        elif index % every == 0:
            seconds = None if frame.time is None else round(frame.time - start, 3)  # a raw stream has no times
            yield Frame(name, upright_rgb(frame, name), index, seconds)
    if index < 0:
        raise ImageError(f"{name} holds no video that can be read. Convert it to H.264 in MP4.")

    stated = _stated_seconds(container, stream)
    reached = decoder.reached_seconds
    if stated > reached + 1.5 * (reached - start) / (index + 1):  # the last frame's length may be unknown
        raise ImageError(f"{name} is cut off. It ends after {reached:.2f} of its {stated:.2f} seconds.")


def _stated_seconds(container: Any, stream: Any) -> float:
    """Read where a file says that it ends, or give 0 if it does not say."""
    kind = container.format.name.split(",")[0]
    if kind == "avi":  # FFmpeg shortens its duration to suit the file's size
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / _MICROSECONDS if kind in _STATING_LENGTH else 0.0
