"""Launches resize.cu, which crops and resizes any number of a frame's boxes at once."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.images.filters import filter_reach
from czsl_core.images.preprocess import Preprocessing
from czsl_core.types import Array
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.device_arrays import DeviceArray

PTX = Path(__file__).with_name("resize.ptx")
MAX_CROPS = 256  # in one launch
_CROP_BYTES = 64
_THREADS = 256
_ARGUMENT_TYPES = (ctypes.c_void_p, ctypes.c_longlong, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int)


class ResizeKernel:
    """The kernel, loaded on the current device. Its launches must all be on one stream."""

    def __init__(self, cuda: Cuda, preprocessing: Preprocessing) -> None:
        self._cuda = cuda
        self._preprocessing = preprocessing
        self._table_address = cuda.device_memory(MAX_CROPS * _CROP_BYTES)
        self._function = cuda.kernel(PTX.read_bytes(), "resize")

    def enqueue(self, crops: Sequence[DeviceArray], targets: Sequence[int], bgr: bool, stream: Any) -> None:
        """Resize at most `MAX_CROPS` views of one frame, each to RGB at its address in `targets`."""
        preprocessing = self._preprocessing
        table, shared_bytes = crop_table(preprocessing, crops, targets)
        self._cuda.upload(self._table_address, table, stream)
        is_cubic = preprocessing.interpolation == "bicubic"
        height, width = preprocessing.shape
        arguments = (self._table_address, crops[0].pitch, crops[0].channels, int(bgr), int(is_cubic), width)
        grid = (height, len(crops))
        self._cuda.launch(self._function, grid, _THREADS, shared_bytes, stream, (arguments, _ARGUMENT_TYPES))


def crop_table(preprocessing: Preprocessing, crops: Sequence[DeviceArray], targets: Sequence[int]) -> tuple[Array, int]:
    """Describe each crop as the kernel's `Crop`, and count the bytes of shared memory that the largest needs."""
    rows = []
    shared_bytes = 0
    for crop, target in zip(crops, targets, strict=True):
        layout = preprocessing.layout(crop.width, crop.height)
        rows.append((crop.address, target, crop.width, crop.height, *layout))
        taps = min(2 * filter_reach(crop.height / layout.height, preprocessing.interpolation) + 1, crop.height)
        # A weight for each tap, and one row with a spare word at either end.
        shared_bytes = max(shared_bytes, 4 * taps + crop.width * crop.channels + 8)
    return np.array(rows, dtype=np.int64), shared_bytes
