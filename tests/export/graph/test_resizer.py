import numpy as np
import pytest
from onnx import TensorProto, helper

from czsl_core.images.preprocess import Preprocessing
from czsl_export import relabel
from czsl_export.graph.builder import GraphBuilder
from czsl_export.graph.resizer import add_resize
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_runtime.frame_size import FrameSize
from tests.support.images import noisy_frame


def errors(preprocessing, frame):
    op = GraphBuilder()
    op.output(add_resize(op, preprocessing, FrameSize(frame.shape[1], frame.shape[0])), "pixels")
    frames = helper.make_tensor_value_info("frames", TensorProto.UINT8, ["batch", *frame.shape])
    side = preprocessing.size
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", side, side, 3])
    session = cpu_session(op.model("resizer", frames, {}, [pixels]).SerializeToString())
    (resized,) = session.run(None, {"frames": np.stack([frame[::-1], frame])})
    return np.abs(resized[1] - preprocessing.load(frame))


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_any_frame_is_resized_as_pillow_does(resize, interpolation):
    # Within these levels nothing is clipped, so it does not matter that Pillow resizes the other axis first.
    frame = np.random.default_rng(0).integers(60, 196, (97, 211, 3), dtype=np.uint8)
    for width, height in [(211, 97), (40, 40), (50, 97), (20, 13), (1, 1), (90, 3), (33, 31)]:
        assert errors(Preprocessing(40, resize, interpolation), frame[:height, :width]).max() <= 1, (width, height)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_a_frame_is_resized_nearly_as_the_fast_resize_does(resize):
    assert errors(Preprocessing(64, resize, fast_resize=True), noisy_frame(640, 360)).mean() < 0.4


def test_a_bundle_keeps_its_frame_size_through_relabelling(cli, runs, tmp_path):
    bundle = tmp_path / "bundle"
    assert "1920 x 1080" in cli("export", runs("resnet"), "--out", bundle, "--frame-size", "1920x1080").out
    relabel(bundle, runs("resnet"), [("red", "star"), ("blue", "ring")], tmp_path / "fewer")
    assert Bundle.open(tmp_path / "fewer").manifest.frame_size == FrameSize(1920, 1080)


@pytest.mark.parametrize("text", ["1080p", "1920", "0x10", "9000x10", "-1x5", "1920x1080x3"])
def test_a_bad_frame_size_is_refused_before_any_work(cli, tmp_path, text):
    result = cli("export", tmp_path / "absent", "--out", tmp_path / "b", f"--frame-size={text}")
    assert result.status == 2
    assert "frame" in result.err
