"""Frames that the GPU resizes, and arrays that are on it already, on the mocks."""

import numpy as np
import pytest

from czsl_core import CheckFailed, CzslError, ImageError
from czsl_core.images.preprocess import Preprocessing
from czsl_runtime import EngineOptions, Predictor
from czsl_runtime.backends.registry import GPU_BACKENDS
from tests.support.fake_driver import FakeDriver
from tests.support.gpu_arrays import DLPackArray, InterfaceArray, JetsonImage

BOXES = [(0, 0, 160, 120), (10, 20, 150, 61), (100, 3, 131, 118), (40, 30, 104, 94), (7, 9, 8, 10)]
needs_dlpack = pytest.mark.skipif(not hasattr(np, "from_dlpack"), reason="this numpy cannot make a DLPack capsule")


@pytest.fixture(params=[InterfaceArray, pytest.param(DLPackArray, marks=needs_dlpack)])
def on_gpu(request, gpu):
    _, stream = gpu.cuda.cudaStreamCreateWithFlags(0)
    yield lambda pixels, **options: request.param(gpu.cuda, pixels, stream, **options)
    gpu.cuda.cudaStreamDestroy(stream)


@pytest.fixture(scope="module")
def cpu(stored_bundle):
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        yield predictor


def assert_same(answers, expected):
    assert len(answers) == len(expected)
    for answer, other in zip(answers, expected, strict=True):
        assert [pair.score for pair in answer] == pytest.approx([pair.score for pair in other], abs=2e-3)


def test_the_frames_get_answers_that_tell_them_apart(cpu, frames):
    scores = np.array([[pair.score for pair in answer] for answer in cpu.predict([*frames, frames[0][..., ::-1]])])
    assert np.abs(np.diff(scores, axis=0)).max(axis=1).min() > 4e-3
    assert np.abs(scores[0] - scores[-1]).max() > 4e-3


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_gpu_resizes_arrays_and_pillow_all_else(gpu, cpu, stored_bundle, frames, pictures, backend, monkeypatch):
    images = [frames[0], pictures[1], frames[2][:100, 5:], frames[3][..., 0], *frames[4:]]
    expected = cpu.predict(images)
    with Predictor(stored_bundle, backend) as predictor:
        resized = []
        apply = Preprocessing.apply
        monkeypatch.setattr(Preprocessing, "apply", lambda self, image: resized.append(image) or apply(self, image))
        assert_same(predictor.predict(images, batch_size=4), expected)
        assert len(resized) == 2
        assert_same(predictor.predict([frame[..., ::-1] for frame in frames], bgr=True), cpu.predict(frames))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_decoders_frames_never_leave_the_gpu(gpu, cpu, on_gpu, stored_bundle, frames, backend):
    surface = on_gpu(frames[0])
    with Predictor(stored_bundle, backend) as predictor:
        gpu.cuda.copies.clear()
        answers = list(predictor.stream(map(surface.write, frames), batch_size=4))
    assert_same(answers, cpu.predict(frames))
    top_k_bytes = 4 * 16 * 4
    assert all(copy.size <= top_k_bytes for copy in gpu.cuda.copies if "Host" in copy.kind)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_frame_that_names_no_stream_is_waited_for_on_the_default_one(gpu, cpu, stored_bundle, frames, backend):
    with Predictor(stored_bundle, backend) as predictor:
        answers = predictor.predict([JetsonImage(gpu.cuda, frames[0], gpu.cuda.default_stream)])
    assert_same(answers, cpu.predict(frames[:1]))


@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
def test_a_detectors_boxes_are_cropped_on_the_gpu(gpu, cpu, on_gpu, stored_bundle, frames, backend):
    expected = cpu.predict_boxes(frames[0], BOXES)
    with Predictor(stored_bundle, backend) as predictor:
        gpu.cuda.copies.clear()
        assert_same(predictor.predict_boxes(on_gpu(frames[0]), BOXES), expected)
        assert_same(predictor.predict_boxes(on_gpu(frames[0][..., ::-1]), BOXES, bgr=True), expected)
    assert all(copy.size < 64 * 64 for copy in gpu.cuda.copies if "ToHost" in copy.kind)


@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
def test_a_frame_is_uploaded_once_and_its_boxes_are_resized_at_once(gpu, cpu, stored_bundle, frames, backend):
    with Predictor(stored_bundle, backend) as predictor:
        gpu.cuda.copies.clear()
        gpu.cuda.calls.clear()
        assert_same(predictor.predict_boxes(frames[0], BOXES), cpu.predict_boxes(frames[0], BOXES))
        uploads = [copy.size for copy in gpu.cuda.copies if "HostTo" in copy.kind]
        assert uploads == [frames[0].nbytes, 64 * len(BOXES)]
        assert gpu.cuda.calls.count("cuLaunchKernel") == 1
        assert gpu.cuda.calls.count("cudaGraphLaunch") == (backend == "tensorrt")
        assert_same(predictor.predict_boxes(frames[0], 60 * BOXES), 60 * cpu.predict_boxes(frames[0], BOXES))
        assert predictor.predict_boxes(frames[0], []) == []


@pytest.mark.parametrize("bgr", [False, True])
def test_a_cameras_fourth_channel_is_ignored_everywhere(gpu, cpu, on_gpu, stored_bundle, frames, bgr):
    padded = np.dstack([frames[0][..., :: -1 if bgr else 1], np.zeros((120, 160), np.uint8)])
    expected = cpu.predict_boxes(frames[0], BOXES)
    with Predictor(stored_bundle, "tensorrt") as predictor:
        for each, frame in ((cpu, padded), (predictor, padded), (predictor, on_gpu(padded))):
            assert_same(each.predict_boxes(frame, BOXES, bgr=bgr), expected)
            assert_same(list(each.stream(iter([frame]), bgr=bgr)), expected[:1])


@needs_dlpack
@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
def test_a_tensor_on_the_second_gpu_is_read_with_that_one_current(gpu, cpu, stored_bundle, frames, backend):
    gpu.cuda.device_count = 2
    tensor = DLPackArray(gpu.cuda, frames[0], gpu.cuda.default_stream, device=1)
    with Predictor(stored_bundle, backend, engine=EngineOptions(device=1)) as predictor:
        assert_same(predictor.predict([tensor]), cpu.predict(frames[:1]))
    assert gpu.cuda.current_device == 0


def test_nothing_is_captured_once_a_predictor_is_open(gpu, stored_bundle, frames):
    """Another thread may not synchronize the device during a capture (CUDA Programming Guide, "CUDA Graphs")."""
    with Predictor(stored_bundle, "tensorrt", engine=EngineOptions(max_batch=6)) as predictor:
        gpu.cuda.calls.clear()
        for size in range(1, 8):
            predictor.predict(frames[:size])
        assert "cudaStreamBeginCapture" not in gpu.cuda.calls


def test_a_bundle_with_a_resizers_graph_still_takes_frames(gpu, stored_bundle, frames):
    framed = stored_bundle.with_name("bundle-format-3-framed")
    with Predictor(framed, "tensorrt") as predictor, Predictor(framed, "onnx-cpu") as on_cpu:
        tops = [[answer[0].score for answer in each.predict(frames)] for each in (predictor, on_cpu)]
    assert tops[0] == pytest.approx(tops[1], rel=0.03)  # the CPU has the fast resize


def test_a_long_stream_reuses_its_buffers(gpu, stored_bundle, frames):
    with Predictor(stored_bundle, "tensorrt") as predictor:
        gpu.cuda.calls.clear()
        assert sum(1 for _ in predictor.stream(frames * 20, batch_size=2)) == 220
    assert gpu.cuda.calls.count("cudaMalloc") <= 12


def test_an_array_that_the_gpu_cannot_take_is_an_error_and_never_copied(gpu, cpu, on_gpu, stored_bundle, frames):
    frame = frames[0]
    strided = on_gpu(frame)
    strided.view = strided.view[:, ::2]
    cases = {
        "not float32": on_gpu(frame.astype(np.float32)),
        r"not uint8 \[3, 120, 160\]": on_gpu(frame.transpose(2, 0, 1)),
        "Make it contiguous": strided,
        "sides of up to 8192": on_gpu(np.tile(frame[:2], (1, 52, 1))),
        "not in the memory of GPU 0|another device": on_gpu(frame, device=1),
    }
    with Predictor(stored_bundle, "tensorrt") as predictor:
        for message, array in cases.items():
            with pytest.raises(ImageError, match=message):
                predictor.predict([array])
        gpu.cuda.cudaStreamSynchronize(strided.stream)
    with pytest.raises(ImageError, match="onnx-cpu takes only those on the host"):
        cpu.predict([on_gpu(frame)])
    with pytest.raises(CzslError, match="closed"):
        predictor.predict([frame])


@needs_dlpack
def test_a_dlpack_array_on_the_host_is_an_ordinary_array(cpu, frames):
    class Tensor:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    assert_same(cpu.predict([Tensor(frames[0][..., ::-1].copy())], bgr=True), cpu.predict(frames[:1]))


def test_a_wrong_resize_is_refused(gpu, stored_bundle, monkeypatch):
    resize = FakeDriver._resize
    monkeypatch.setattr(FakeDriver, "_resize", lambda *arguments: resize(*arguments[:-3], True, *arguments[-2:]))
    with pytest.raises(CheckFailed, match="resizer: error"):
        Predictor(stored_bundle, "tensorrt")
