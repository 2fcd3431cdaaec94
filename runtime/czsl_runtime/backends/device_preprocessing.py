"""Preprocesses images on a GPU, for every GPU backend: a camera's frames, and arrays that are already there."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from czsl_core.errors import ImageError
from czsl_core.images.preprocess import Preprocessing
from czsl_core.limits import MAX_FRAME_SIDE
from czsl_core.types import Array
from czsl_runtime.backends.base import DevicePixels, closed_error
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.device_arrays import DeviceArray, view_array
from czsl_runtime.backends.resize_kernel import ResizeKernel

# A box's left, top, right and bottom, within its image.
Edges = Sequence[int]


class DevicePreprocessor:
    """Turns each image into the encoder's input, in a GPU buffer of its own. It is thread-safe.

    It has a stream of its own, so its work overlaps with the batches in flight.
    """

    def __init__(self, cuda: Cuda, preprocessing: Preprocessing) -> None:
        self._cuda = cuda
        self._shape = (*preprocessing.shape, 3)
        self._nbytes = int(np.prod(self._shape))
        self._stream = cuda.stream()
        self._kernel = ResizeKernel(cuda, preprocessing)
        self._free_buffers: list[int] = []
        self._staging = 0
        self._staging_bytes = 0
        self._lock = threading.Lock()
        self._is_closed = False

    def view(self, image: Any) -> Any:
        """Call `view_array` with this GPU as the current one, since PyTorch offers no array of another."""
        with self._cuda.current():
            return view_array(image)

    def takes(self, image: object) -> bool:
        """Tell whether a result of `view` is for `preprocess`: it is on the GPU, or is a frame that needs resizing."""
        if not isinstance(image, np.ndarray):
            return isinstance(image, DeviceArray)
        is_colour = image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,))
        return is_colour and image.size > 0 and max(image.shape) <= MAX_FRAME_SIDE and image.shape != self._shape

    def preprocess(self, image: Array | DeviceArray, bgr: bool, boxes: Sequence[Edges] = ()) -> list[DevicePixels]:
        """Resize an image, or else each of at most `MAX_CROPS` boxes. Once this returns, its owner may overwrite it.

        A result's buffer is reused once it has been garbage-collected.
        """
        with self._lock, self._cuda.current():
            if self._is_closed:
                raise closed_error()
            frame = self._wait_for(image) if isinstance(image, DeviceArray) else self._upload(image)
            crops = [frame.crop(*edges) for edges in boxes] or [frame]
            for crop in crops:
                if max(crop.width, crop.height) > MAX_FRAME_SIDE:
                    raise ImageError(
                        f"An array on the GPU may have sides of up to {MAX_FRAME_SIDE}, and this is "
                        f"{crop.width}x{crop.height}. Copy it to the host."
                    )
            results = [self._new_pixels() for _ in crops]
            self._kernel.enqueue(crops, [pixels.address for pixels in results], bgr, self._stream)
            self._cuda.call("cudaStreamSynchronize", self._stream)
        return results

    def copy_into(self, batch_address: int, images: Mapping[int, DevicePixels]) -> None:
        """Copy results of `preprocess` to their rows of a batch on the GPU, and wait for that."""
        with self._lock, self._cuda.current():
            for row, pixels in images.items():
                self._cuda.copy(batch_address + row * pixels.nbytes, pixels.address, pixels.nbytes, self._stream)
            self._cuda.call("cudaStreamSynchronize", self._stream)

    def download(self, pixels: DevicePixels) -> Array:
        """Copy a result of `preprocess` to the host, in order to check it."""
        array = np.empty(self._shape, dtype=np.uint8)
        with self._lock, self._cuda.current():
            self._cuda.download(array, pixels.address, self._stream)
            self._cuda.call("cudaStreamSynchronize", self._stream)
        return array

    def close(self) -> None:
        """Finish any image and refuse more, after which the buffers can be freed."""
        with self._lock:
            self._is_closed = True
            self._cuda.api.cudaStreamSynchronize(self._stream)  # unchecked, so that a fault leaks nothing

    def _wait_for(self, image: DeviceArray) -> DeviceArray:
        if not self._cuda.can_read(image.address):
            raise ImageError(f"The array is not in the memory of GPU {self._cuda.device}, which runs the model.")
        if image.stream is not None:
            self._cuda.call("cudaStreamSynchronize", image.stream)
        return image

    def _upload(self, image: Array) -> DeviceArray:
        pixels = np.ascontiguousarray(image)
        if pixels.nbytes > self._staging_bytes:
            # Freeing would stall the whole GPU, so old buffers stay. Doubling keeps them smaller than this one.
            size = max(pixels.nbytes, 2 * self._staging_bytes)
            self._staging = self._cuda.device_memory(size)
            self._staging_bytes = size
        self._cuda.upload(self._staging, pixels, self._stream)
        height, width, channels = pixels.shape
        return DeviceArray(self._staging, width, height, channels, width * channels, stream=None, owner=pixels)

    def _new_pixels(self) -> DevicePixels:
        address = self._free_buffers.pop() if self._free_buffers else self._cuda.device_memory(self._nbytes)
        pixels = DevicePixels(address, self._nbytes)
        weakref.finalize(pixels, self._free_buffers.append, address)
        return pixels
