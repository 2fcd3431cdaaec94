import numpy as np
import onnx
import pytest

from czsl_core.images.preprocess import Preprocessing
from czsl_export import relabel
from czsl_export.graph.resizer import resizer_graph
from czsl_runtime import EngineOptions, build
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_runtime.resizing import FrameSize, resizer_inputs
from tests.support.cuda_operators import assert_runs_on_every_gpu_runtime
from tests.support.files import ROOT
from tests.support.images import noisy_frame

FRAME = FrameSize(211, 97)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_any_image_within_the_frame_is_resized_as_pillow_does(resize, interpolation):
    preprocessing = Preprocessing(32, resize, interpolation)
    session = cpu_session(resizer_graph(preprocessing, FRAME).SerializeToString())
    frame = np.random.default_rng(0).integers(0, 256, FRAME.shape, dtype=np.uint8)
    for width, height in [(211, 97), (32, 32), (50, 97), (20, 13), (1, 1), (90, 3), (33, 31)]:
        for bgr in (False, True):
            inputs = resizer_inputs(preprocessing, FRAME, FrameSize(width, height), bgr)
            (pixels,) = session.run(None, {"frames": frame[None], **inputs})
            expected = preprocessing.load(frame[:height, :width, :: -1 if bgr else 1])
            difference = np.abs(pixels[0].astype(int) - expected)
            # Pillow sometimes resizes the height first, and so rounds elsewhere.
            assert difference.max() <= 8, (width, height)
            assert difference.mean() < 0.3, (width, height)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_a_frame_is_resized_nearly_as_the_fast_resize_does(resize):
    preprocessing = Preprocessing(64, resize, fast_resize=True)
    size = FrameSize(640, 360)
    session = cpu_session(resizer_graph(preprocessing, size).SerializeToString())
    frame = noisy_frame(size.width, size.height)
    (pixels,) = session.run(None, {"frames": frame[None], **resizer_inputs(preprocessing, size)})
    assert np.abs(pixels[0].astype(int) - preprocessing.load(frame)).mean() < 0.4


def test_the_runtimes_tests_use_the_graph_that_is_exported():
    stored = onnx.load(ROOT / "tests" / "fixtures" / "resizer-160x120-to-64.onnx")
    assert stored.graph == resizer_graph(Preprocessing(64, "pad"), FrameSize(160, 120)).graph


def test_a_bundle_with_a_frame_size_verifies_builds_and_survives_relabelling(cli, runs, tmp_path):
    bundle = tmp_path / "bundle"
    assert "1920 x 1080" in cli("export", runs("resnet"), "--out", bundle, "--frame-size", "1920x1080").out
    assert build(bundle, "tensorrt-rtx", engine=EngineOptions(cache=tmp_path)).resizer.read_bytes()[:4] == b"vtrt"
    assert_runs_on_every_gpu_runtime(bundle)
    relabel(bundle, runs("resnet"), [("red", "star"), ("blue", "ring")], tmp_path / "fewer")
    assert Bundle.open(tmp_path / "fewer").manifest.frame_size == FrameSize(1920, 1080)
    checks = cli("verify", tmp_path / "fewer", "--backend", "onnx-cpu", "--json").json["checks"]
    assert {check["name"]: check["passed"] for check in checks}["resizer"]


@pytest.mark.parametrize("text", ["1080p", "1920", "0x10", "9000x10", "-1x5", "1920x1080x3"])
def test_a_bad_frame_size_is_refused_before_any_work(cli, tmp_path, text):
    result = cli("export", tmp_path / "absent", "--out", tmp_path / "b", f"--frame-size={text}")
    assert result.status == 2
    assert "frame" in result.err
