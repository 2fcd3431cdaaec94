"""Frames that the GPU resizes, and arrays that are on it already, on the mocks."""

import numpy as np
import pytest

from czsl_core import CheckFailed, CzslError, ImageError
from czsl_core.images.preprocess import Preprocessing
from czsl_runtime import Predictor, build
from czsl_runtime.backends.registry import GPU_BACKENDS
from czsl_runtime.bundle import Bundle
from tests.support.gpu_arrays import DLPackArray, InterfaceArray, JetsonImage

BOXES = [(0, 0, 160, 120), (10, 20, 150, 61), (100, 3, 131, 118), (40, 30, 104, 94), (7, 9, 8, 10)]
needs_dlpack = pytest.mark.skipif(not hasattr(np, "from_dlpack"), reason="this numpy cannot make a DLPack capsule")


@pytest.fixture(params=[InterfaceArray, pytest.param(DLPackArray, marks=needs_dlpack)])
def on_gpu(request, gpu):
    _, stream = gpu.cuda.cudaStreamCreateWithFlags(0)
    yield lambda pixels, **options: request.param(gpu.cuda, pixels, stream, **options)
    gpu.cuda.cudaStreamDestroy(stream)


@pytest.fixture(scope="module")
def cpu(framed_bundle):
    with Predictor(framed_bundle, "onnx-cpu") as predictor:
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
def test_the_gpu_resizes_frames_and_pillow_all_else(gpu, cpu, framed_bundle, frames, pictures, backend, monkeypatch):
    images = [frames[0], pictures[1], frames[2][:100], *frames[3:]]
    expected = cpu.predict(images)
    with Predictor(framed_bundle, backend) as predictor:
        resized = []
        apply = Preprocessing.apply
        monkeypatch.setattr(Preprocessing, "apply", lambda self, image: resized.append(image) or apply(self, image))
        assert_same(predictor.predict(images, batch_size=4), expected)
        assert len(resized) == 2
        assert_same(predictor.predict([frame[..., ::-1] for frame in frames], bgr=True), cpu.predict(frames))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_decoders_frames_never_leave_the_gpu(gpu, cpu, on_gpu, framed_bundle, frames, backend):
    surface = on_gpu(frames[0])
    with Predictor(framed_bundle, backend) as predictor:
        gpu.cuda.copies.clear()
        answers = list(predictor.stream(map(surface.write, frames), batch_size=4))
    assert_same(answers, cpu.predict(frames))
    top_k_bytes = 4 * 16 * 4
    assert all(copy.size <= top_k_bytes for copy in gpu.cuda.copies if "Host" in copy.kind)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_frame_that_names_no_stream_is_waited_for_on_the_default_one(gpu, cpu, framed_bundle, frames, backend):
    with Predictor(framed_bundle, backend) as predictor:
        answers = predictor.predict([JetsonImage(gpu.cuda, frames[0], gpu.cuda.default_stream)])
    assert_same(answers, cpu.predict(frames[:1]))


@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
def test_a_detectors_boxes_are_cropped_on_the_gpu(gpu, cpu, on_gpu, framed_bundle, frames, backend):
    expected = cpu.predict_boxes(frames[0], BOXES)
    with Predictor(framed_bundle, backend) as predictor:
        gpu.cuda.copies.clear()
        assert_same(predictor.predict_boxes(on_gpu(frames[0]), BOXES), expected)
        assert_same(predictor.predict_boxes(on_gpu(frames[0][..., ::-1]), BOXES, bgr=True), expected)
    assert all(copy.size < 64 * 64 for copy in gpu.cuda.copies if "ToHost" in copy.kind)


@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda"])
def test_any_bundle_takes_an_array_of_its_own_size(gpu, cpu, on_gpu, stored_bundle, frames, backend):
    pixels = Bundle.open(stored_bundle).manifest.framing.load(frames[0])
    with Predictor(stored_bundle, backend) as predictor:
        answer, other, error = predictor.stream([on_gpu(pixels), frames[1], on_gpu(frames[2])])
    assert_same([answer, other], cpu.predict(frames[:2]))
    assert "RGB of 160x120. Export with --frame-size" in str(error)


def test_a_long_stream_reuses_its_buffers(gpu, framed_bundle, frames):
    with Predictor(framed_bundle, "tensorrt") as predictor:
        gpu.cuda.calls.clear()
        assert sum(1 for _ in predictor.stream(frames * 20, batch_size=2)) == 220
    assert gpu.cuda.calls.count("cudaMalloc") <= 12


def test_an_array_that_the_gpu_cannot_take_is_an_error_and_never_copied(gpu, cpu, on_gpu, framed_bundle, frames):
    frame = frames[0]
    strided = on_gpu(frame)
    strided.view = strided.view[:, ::2]
    cases = {
        "not float32": on_gpu(frame.astype(np.float32)),
        r"not uint8 \[3, 120, 160\]": on_gpu(frame.transpose(2, 0, 1)),
        "Make it contiguous": strided,
        "must fit in the bundle's frame of 160x120": on_gpu(np.tile(frame, (2, 1, 1))),
        "not in the memory of GPU 0": on_gpu(frame, device=1),
    }
    with Predictor(framed_bundle, "tensorrt") as predictor:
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


def test_a_wrong_resizer_is_refused(gpu, framed_bundle):
    gpu.trt.corrupt = lambda name, array: array[:, ::-1] if name == "pixels" else array
    with pytest.raises(CheckFailed, match="resizer: error"):
        Predictor(framed_bundle, "tensorrt")


def test_build_makes_the_resizers_engine_too(gpu, framed_bundle):
    assert build(framed_bundle, "tensorrt").resizer.name.startswith("resizer-")
    Predictor(framed_bundle, "tensorrt").close()
    assert len(gpu.trt.builds) == 3
