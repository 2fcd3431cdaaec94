"""The kernel against Pillow: its source compiled for the CPU, and under `make gpu-check` its PTX on a GPU."""

import ctypes
import hashlib
import shutil
import subprocess
from contextlib import closing

import numpy as np
import pytest

from czsl_core import CzslError
from czsl_core.images.preprocess import Preprocessing
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.device_arrays import DeviceArray
from czsl_runtime.backends.device_preprocessing import DevicePreprocessor
from czsl_runtime.backends.resize_kernel import PTX, crop_table
from tests.support.images import noisy_frame

SOURCE = PTX.with_suffix(".cu")
# With one thread in a block, the kernel is ordinary C++.
ON_THE_CPU = """
#include <algorithm>
#include <cmath>
using std::max; using std::min;
#define __device__
#define __global__
#define __shared__
#define __syncthreads()
struct Index { int x, y; } threadIdx = {0, 0}, blockDim = {1, 1}, blockIdx;
extern "C" { int weights[1 << 14]; }
#include "%s"
extern "C" void launch(int height, int count, const Crop* crops, long long pitch, int channels, int bgr, int cubic,
                       int width) {
    for (blockIdx.y = 0; blockIdx.y < count; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < height; ++blockIdx.x) resize(crops, pitch, channels, bgr, cubic, width);
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")
    path = tmp_path_factory.mktemp("kernel") / "resize.so"
    command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c++", "-o", path, "-"]
    subprocess.run(command, input=ON_THE_CPU % SOURCE, text=True, check=True)
    return ctypes.CDLL(str(path))


def on_the_cpu(library, preprocessing, frame, bgr, boxes):
    height, width, channels = frame.shape
    view = DeviceArray(frame.ctypes.data, width, height, channels, frame.strides[0], None, frame)
    rows, columns = preprocessing.shape
    results = np.full((len(boxes), rows, columns, 3), 77, np.uint8)
    table, shared_bytes = crop_table(
        preprocessing, [view.crop(*box) for box in boxes], [r.ctypes.data for r in results]
    )
    shared = np.ctypeslib.as_array((ctypes.c_uint8 * (1 << 16)).in_dll(library, "weights"))
    shared.fill(0xAB)
    arguments = (ctypes.c_void_p(table.ctypes.data), ctypes.c_longlong(view.pitch), channels, bgr)
    library.launch(rows, len(boxes), *arguments, preprocessing.interpolation == "bicubic", columns)
    assert shared_bytes <= 48 << 10
    assert (shared[shared_bytes:] == 0xAB).all()
    return results


def on_a_gpu(preprocessing, frame, bgr, boxes):
    try:
        cuda = Cuda("gpu")
    except CzslError as error:
        pytest.skip(str(error))
    with closing(cuda):
        preprocessor = DevicePreprocessor(cuda, preprocessing)
        return [preprocessor.download(pixels) for pixels in preprocessor.preprocess(frame, bgr, boxes)]


@pytest.fixture(params=["cpu", pytest.param("real_cuda", marks=pytest.mark.gpu)])
def errors(request):
    def measure(preprocessing, frame, boxes, bgr=False):
        arguments = (preprocessing, frame, bgr, boxes)
        is_real = request.param == "real_cuda"
        results = on_a_gpu(*arguments) if is_real else on_the_cpu(request.getfixturevalue("library"), *arguments)
        rgb = frame[..., [2, 1, 0] if bgr else [0, 1, 2]]
        expected = [preprocessing.load(rgb[top:bottom, left:right]) for left, top, right, bottom in boxes]
        return np.abs(np.array(results, int) - expected).reshape(len(boxes), -1)

    return measure


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(("width", "channels", "bgr"), [(212, 3, False), (211, 3, True), (211, 4, True)])
def test_any_box_is_resized_as_pillow_does(errors, resize, interpolation, width, channels, bgr):
    # Within these levels nothing is clipped, so it does not matter that Pillow resizes the other axis first.
    frame = np.random.default_rng(0).integers(60, 196, (97, width, channels), dtype=np.uint8)
    boxes = [(0, 0, width, 97), (1, 2, 33, 34), (2, 0, 52, 97), (3, 5, 23, 18), (9, 9, 10, 10), (121, 94, 211, 97)]
    found = errors(Preprocessing(32, resize, interpolation), frame, boxes, bgr)
    assert found.max() <= 1
    assert found.mean(axis=1).max() < 0.35
    assert not found[1].any()  # it has the model's size


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize(("height", "width"), [(32, 48), (48, 16)])
def test_the_input_need_not_be_square(errors, resize, height, width):
    frame = np.random.default_rng(0).integers(60, 196, (97, 211, 3), dtype=np.uint8)
    found = errors(Preprocessing(height, resize, width=width), frame, [(0, 0, 211, 97), (2, 0, 32, 97)])
    assert found.max() <= 2
    assert found.mean() < 0.35


@pytest.mark.parametrize("size", [224, 96])
@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_a_1080p_frame_is_resized_nearly_as_the_fast_resize_does(errors, resize, size):
    found = errors(Preprocessing(size, resize, fast_resize=True), noisy_frame(1920, 1080), [(0, 0, 1920, 1080)])
    assert found.mean() < 0.4


def test_the_largest_frame_fits_in_shared_memory(errors):
    frame = np.tile(np.random.default_rng(0).integers(0, 256, (16, 16, 4), dtype=np.uint8), (512, 512, 1))
    assert errors(Preprocessing(16, "squash"), frame, [(0, 0, 8192, 8192)]).max() <= 1


def test_the_ptx_is_of_this_source_and_for_every_driver_of_cuda_12():
    text = PTX.read_text()
    assert hashlib.sha256(SOURCE.read_bytes()).hexdigest() in text, "Run: make ptx"
    assert "\n.version 8.0\n" in text
