import io
import itertools
import re
import shutil
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

from czsl_core import CzslError, ImageError
from czsl_runtime import Predictor
from tests.support.videos import network_camera, number_of, write_video


@pytest.fixture
def predictor(stored_bundle):
    with Predictor(stored_bundle, "onnx-cpu") as opened:
        yield opened


@pytest.fixture
def tree(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    Path("empty").mkdir()
    for name, picture in zip(["b.jpg", "a [1].JPG", "deep/c.jpg", ".hidden.jpg"], pictures[::9], strict=True):
        shutil.copy(picture, f"in/{name}")
    Path("in/notes.txt").write_text("no image")


def names(results):
    """Each frame's source, with "!" after those that failed."""
    return [f"{frame.source}!" if isinstance(result, ImageError) else frame.source for frame, result in results]


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["in"], ["in/a [1].JPG", "in/b.jpg", "in/deep/c.jpg"]),
        (["in/**"], ["in/a [1].JPG", "in/b.jpg", "in/deep/c.jpg"]),
        (["in/**/*.jpg", "in/a [1].JPG"], ["in/b.jpg", "in/deep/c.jpg", "in/a [1].JPG"]),
        (["empty", "*.png", "in/b.jpg", "gone.mp4", ""], ["empty!", "*.png!", "in/b.jpg", "gone.mp4!", "!"]),
    ],
)
def test_files_folders_and_globs(predictor, tree, sources, expected):
    results = list(predictor.scan(sources, batch_size=1))
    assert names(results) == expected
    for frame, answer in results:
        assert isinstance(answer, ImageError) or [answer] == predictor.predict([frame.source])


@pytest.mark.parametrize(
    "listing",
    [b"in/b.jpg\nin/a [1].JPG", b'\xef\xbb\xbfin/b.jpg \r\n\r\n"in/a [1].JPG"\r\n', b"in/b.jpg\0in/a [1].JPG\0"],
)
def test_a_list_on_standard_input(predictor, tree, monkeypatch, listing):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(listing)))
    assert names(predictor.scan(["in/deep", "-"])) == ["in/deep/c.jpg", "in/b.jpg", "in/a [1].JPG"]


def test_an_image_on_standard_input_is_refused(predictor, pictures, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pictures[0].read_bytes())))
    with pytest.raises(CzslError, match="must list the names"):
        list(predictor.scan(["-"]))


@pytest.mark.parametrize("name", ["clip.mp4", "clip.avi"])
def test_a_video_gives_every_frame_in_order_in_rgb(predictor, tmp_path, name):
    video = write_video(tmp_path / name, 25)
    frames, answers = zip(*predictor.scan([video], batch_size=1), strict=True)
    assert [(f.index, number_of(f.image), f.seconds) for f in frames] == [(n, n, n / 10) for n in range(25)]
    assert frames[0].image[8, 8].argmax() == 0
    assert list(answers) == predictor.predict([frame.image for frame in frames], batch_size=1)
    assert [number_of(frame.image) for frame, _ in predictor.scan([video], every=10)] == [0, 10, 20]


def test_damaged_videos_are_named(predictor, tmp_path):
    (tmp_path / "text.mp4").write_text("no video")
    video = write_video(tmp_path / "cut.avi", 60)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    (_, error), *rest = predictor.scan([tmp_path / "text.mp4", video])
    assert "holds no video" in str(error)
    assert "of its 6.00 seconds" in str(rest[-1][1])


def test_a_damaged_frame_does_not_end_a_video(predictor, tmp_path):
    video = write_video(tmp_path / "clip.avi", 30)
    data = bytearray(video.read_bytes())
    start, end = [found.start() for found in re.finditer(b"\xff\xd8\xff", data)][10:12]
    data[start : end - 8] = bytes(end - 8 - start)  # up to the next chunk's header
    video.write_bytes(data)
    results = list(predictor.scan([video]))
    assert [frame.index for frame, result in results if isinstance(result, ImageError)] == [10]
    assert [number_of(frame.image) for frame, _ in results[11:]] == [frame.index for frame, _ in results[11:]]
    assert len(results) == 30


def test_a_damaged_frame_does_not_end_a_camera(predictor):
    with network_camera(120, damaged=100) as camera:
        *_, (last, _), _ = predictor.scan([camera.url])
    assert number_of(last.image) > 110


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("RTSP://admin:a b@c@host/live?channel=1&user=admin&p=1234", "RTSP://host/live?channel=1&user=***&p=***"),
        ("rtsp://host/live?password2=1234&cam.pin=1234", "rtsp://host/live?password2=***&cam.pin=***"),
        ("gst:source authorization=1234 ! appsink", "gst:source authorization=*** ! appsink"),
        ("rtsp://host/user=admin_password=1234.sdp", "rtsp://host/user=***"),
        (
            "gst:rtspsrc location=rtsp://host user-pw=1234 ! appsink",
            "gst:rtspsrc location=rtsp://host user-pw=*** ! appsink",
        ),
    ],
)
def test_a_camera_in_a_list_is_refused_without_its_password(predictor, monkeypatch, address, shown):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(address.encode())))
    ((frame, error),) = predictor.scan(["-"])
    assert frame.source == shown
    assert str(error).startswith(f"{shown} is a camera")


def test_a_slow_reader_of_a_camera_gets_fresh_frames(predictor):
    with network_camera(1000) as camera, closing(predictor.scan([camera.url])) as results:
        frames = []
        lags = []
        for frame, _ in itertools.islice(results, 8):
            frames.append(frame)
            lags.append(camera.sent - number_of(frame.image))
            time.sleep(0.3)
    print(f"frames behind the camera: {lags}")
    assert sorted(lags)[4] < 10  # a queue would be about 100 behind by then
    assert [frame.index for frame in frames] == [number_of(frame.image) for frame in frames]
    assert sum(frame.dropped for frame in frames) == frames[-1].index + 1 - len(frames) > 50
    assert "czsl-camera" not in [thread.name for thread in threading.enumerate()]


def test_a_camera_that_stops_is_an_error_without_its_password(predictor):
    with network_camera(20) as camera:
        *results, (last, error) = predictor.scan([camera.url.replace("//", "//admin:s3@cret@") + "?pwd=s3cret"])
    assert len({frame.index for frame, _ in results}) == len(results) > 0
    assert last.source == f"{camera.url}?pwd=***"
    assert str(error) == f"{camera.url}?pwd=*** stopped sending frames."


@pytest.mark.parametrize(("source", "device"), [("camera:2", "/dev/video2"), ("/dev/video1", "/dev/video1")])
def test_a_local_camera_is_opened_as_a_v4l2_device(predictor, monkeypatch, source, device):
    calls = []

    def record(address, format, **_):
        calls.append((address, format))
        raise av.error.FileNotFoundError(2, "No such file")

    monkeypatch.setattr(av, "open", record)
    with pytest.raises(CzslError, match="cannot be opened"):
        next(predictor.scan([source]))
    assert calls == [(device, "v4l2")]


def test_a_gstreamer_pipeline_may_give_bgrx(predictor, monkeypatch):
    cv2 = pytest.importorskip("cv2")
    reads = iter([(True, np.full((8, 8, 4), (1, 2, 3, 0), np.uint8))])

    def capture(*arguments):
        assert arguments == ("a ! b", cv2.CAP_GSTREAMER)
        return SimpleNamespace(isOpened=lambda: True, read=lambda: next(reads, (False, None)), release=lambda: None)

    monkeypatch.setattr(cv2, "VideoCapture", capture)
    (frame, _), (_, error) = predictor.scan(["gst:a ! b"])
    assert frame.image[0, 0].tolist() == [3, 2, 1]
    assert "stopped sending" in str(error)


def test_misuse_fails_before_any_work(predictor):
    with pytest.raises(CzslError, match="nothing can follow"):
        predictor.scan(["camera:0", "a.jpg"])
    with pytest.raises(CzslError, match="is for video files"):
        predictor.scan(["camera:0"], every=2)
    with pytest.raises(CzslError, match="Pass a list"):
        predictor.scan("a.jpg")
