import struct

import cv2
import numpy as np
import pytest

from czsl_runtime.media.video import video_frames
from tests.support.videos import number_of, write_video


@pytest.fixture
def capture_with(monkeypatch):
    """Makes OpenCV report some properties, and start with others set."""
    open_capture = cv2.VideoCapture

    def install(reported=(), initial=()):
        class Capture:
            def __init__(self, name):
                self._capture = open_capture(name)
                for key, value in dict(initial).items():
                    self._capture.set(key, value)

            def get(self, key):
                return dict(reported).get(key, self._capture.get(key))

            def __getattr__(self, name):
                return getattr(self._capture, name)

        monkeypatch.setattr(cv2, "VideoCapture", Capture)

    return install


def test_a_portrait_video_is_upright_whatever_opencvs_default(tmp_path, capture_with):
    path = write_video(tmp_path / "portrait.mp4", 3)
    data = bytearray(path.read_bytes())
    quarter_turn_clockwise = (0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30)
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, *quarter_turn_clockwise)
    path.write_bytes(data)
    capture_with(initial={cv2.CAP_PROP_ORIENTATION_AUTO: 0})
    frames = [frame.image for frame in video_frames(str(path), 1)]
    assert frames[0].shape == (160, 64, 3)
    assert [number_of(np.rot90(frame)) for frame in frames] == [0, 1, 2]


def test_a_10_bit_video_gets_a_warning(tmp_path, capture_with, caplog):
    name = str(write_video(tmp_path / "clip.mp4", 1))
    list(video_frames(name, 1))
    assert not caplog.text
    capture_with(reported={cv2.CAP_PROP_CODEC_PIXEL_FORMAT: int.from_bytes(b"Y3\x0b\x0a", "little")})  # yuv420p10le
    list(video_frames(name, 1))
    assert "10 bits per colour, as HDR video does" in caplog.text
