import struct

import av
import numpy as np
import pytest

from czsl_core import ImageError
from czsl_runtime.media.video import video_frames
from tests.support.videos import network_camera, number_of, write_video

COLOURS = np.repeat(np.array([[[200, 40, 40], [40, 200, 40], [40, 40, 200], [20, 20, 20]]], np.uint8), 32, 1).repeat(
    64, 0
)
FAST_START = {"movflags": "faststart"}


def read(path):
    return [frame.image for frame in video_frames(str(path), 1)]


def errors(path):
    return [str(image) for image in read(path) if isinstance(image, ImageError)]


def test_a_portrait_video_is_upright(tmp_path):
    path = write_video(tmp_path / "portrait.mp4", 3)
    data = bytearray(path.read_bytes())
    quarter_turn_clockwise = (0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30)
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, *quarter_turn_clockwise)
    path.write_bytes(data)
    assert [number_of(np.rot90(frame)) for frame in read(path)] == [0, 1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"colorspace": 1},
        {"colorspace": 1, "color_range": 2},
        {"pix_fmt": "yuv420p10le"},
        {"flags": av.codec.context.Flags.interlaced_dct},
    ],
    ids=["bt709", "full range", "10 bits of sdr", "interlaced"],
)
def test_a_video_keeps_its_colours(tmp_path, settings):
    (frame,) = read(write_video(tmp_path / "clip.mp4", 1, images=[COLOURS], codec="libx264", **settings))
    assert np.abs(frame[32, 16::32].astype(int) - COLOURS[32, 16::32]).max() <= 4


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_is_refused_with_the_command_that_converts_it(tmp_path, transfer):
    path = write_video(tmp_path / "my clip.mov", 2, codec="libx264", pix_fmt="yuv420p10le", color_trc=transfer)
    (error,) = read(path)
    assert f"ffmpeg -i '{path}' -vf zscale" in str(error)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
@pytest.mark.parametrize("kept", [120, 186, 197])
def test_a_video_that_is_cut_off_ends_in_an_error(tmp_path, name, kept):
    path = write_video(tmp_path / name, 200, options=FAST_START if name == "clip.mp4" else None)
    assert errors(path) == []
    with av.open(str(path)) as video:
        end = [packet.pos for packet in video.demux()][kept]
    path.write_bytes(path.read_bytes()[:end])
    assert "is cut off" in errors(path)[-1]
    assert len(read(path)) == kept + 1


@pytest.mark.parametrize("name", ["clip.mkv", "clip.mp4", "clip.ts", "clip.flv", "clip.h264"])
def test_a_whole_video_of_variable_rate_has_no_error(tmp_path, name):
    times = [0, 1, 2, 30, 31, 32, 90, 91, 150]
    frames = list(video_frames(str(write_video(tmp_path / name, 9, times=times, codec="libx264")), 1))
    assert [number_of(frame.image) for frame in frames] == list(range(9))
    assert [frame.seconds for frame in frames] == [None if name == "clip.h264" else time / 10 for time in times]


def test_sound_that_outlasts_the_picture_is_no_cut(tmp_path):
    with av.open(str(tmp_path / "clip.mkv"), "w") as video:
        picture = video.add_stream("mpeg4", rate=10, width=128, height=64)
        sound = video.add_stream("pcm_s16le", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        video.mux([*picture.encode(av.VideoFrame.from_ndarray(COLOURS)), *picture.encode(), *sound.encode(silence)])
    assert [type(image) for image in read(tmp_path / "clip.mkv")] == [np.ndarray]


def test_a_playlist_that_is_named_as_a_video_reaches_no_server(tmp_path):
    with network_camera(5) as camera:
        (tmp_path / "clip.mp4").write_text(f"ffconcat version 1.0\nfile '{camera.url}'\n")
        assert "holds no video" in errors(tmp_path / "clip.mp4")[0]
    assert not hasattr(camera, "sent")


def test_colours_that_cannot_be_converted_are_named(tmp_path):
    path = tmp_path / "clip.mp4"
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", 10, {"x264-params": "colormatrix=YCgCo"}, width=128, height=64)
        video.mux([*stream.encode(av.VideoFrame.from_ndarray(COLOURS)), *stream.encode()])
    assert "colour matrix 8" in errors(path)[0]
