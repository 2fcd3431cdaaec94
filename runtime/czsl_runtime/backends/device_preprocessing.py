"""Preprocesses images on a GPU, for every GPU backend: a camera's frames, and arrays that are already there."""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import ImageError
from czsl_core.types import Array
from czsl_runtime.backends.base import DevicePixels, closed_error
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.device_arrays import DeviceArray
from czsl_runtime.manifest import Manifest
from czsl_runtime.resizing import FrameSize, resizer_inputs


@dataclass(frozen=True)
class Resizer:
    """A bundle's resizer graph, loaded on the GPU for one image at a time.

    Attributes:
        addresses: The device address of each input and of the output, by name.
        run: Runs the graph, and returns once it has finished.
    """

    addresses: Mapping[str, int]
    run: Callable[[], None]


class DevicePreprocessor:
    """Turns each image into the encoder's input, in a GPU buffer of its own. It is thread-safe."""

    def __init__(self, cuda: Cuda, manifest: Manifest, resizer: Resizer | None) -> None:
        self._cuda = cuda
        self._preprocessing = manifest.framing
        self._frame = manifest.frame_size
        self._resizer = resizer
        self._shape = (manifest.framing.size, manifest.framing.size, 3)
        self._nbytes = int(np.prod(self._shape))
        self._stream = cuda.stream()
        self._free_buffers: list[int] = []
        self._uploaded_for: tuple[FrameSize, bool] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def preprocess(self, image: Array | DeviceArray, bgr: bool) -> DevicePixels:
        """Do what `Backend.preprocess` describes. The result's buffer is reused once it has been garbage-collected."""
        with self._lock, self._cuda.current():
            if self._is_closed:
                raise closed_error()
            if isinstance(image, DeviceArray):
                self._wait_for_producer(image)
            pixels = self._new_pixels()
            if isinstance(image, DeviceArray) and (image.height, image.width, 3) == self._shape and not bgr:
                self._copy_rows(pixels.address, self._shape[1], image)
            else:
                self._cuda.copy(pixels.address, self._resize(image, bgr), pixels.nbytes, self._stream)
            self._cuda.call("cudaStreamSynchronize", self._stream)
        return pixels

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

    def _wait_for_producer(self, image: DeviceArray) -> None:
        if not self._cuda.can_read(image.address):
            raise ImageError(f"The array is not in the memory of GPU {self._cuda.device}, which runs the model.")
        if image.stream is not None:
            self._cuda.call("cudaStreamSynchronize", image.stream)

    def _new_pixels(self) -> DevicePixels:
        address = self._free_buffers.pop() if self._free_buffers else self._cuda.device_memory(self._nbytes)
        pixels = DevicePixels(address, self._nbytes)
        weakref.finalize(pixels, self._free_buffers.append, address)
        return pixels

    def _resize(self, image: Array | DeviceArray, bgr: bool) -> int:
        """Run the resizer, and return the address of its output."""
        height, width = (image.height, image.width) if isinstance(image, DeviceArray) else image.shape[:2]
        frame = self._frame
        if frame is None or self._resizer is None:
            side = self._preprocessing.size
            raise ImageError(
                f"On the GPU, this bundle takes only RGB of {side}x{side}, and this array is "
                f"{'BGR' if bgr else 'RGB'} of {width}x{height}. Export with --frame-size to convert it there."
            )
        if width > frame.width or height > frame.height:
            raise ImageError(
                f"An array on the GPU must fit in the bundle's frame of {frame}, and this is {width}x{height}. "
                "Export with a larger --frame-size, or copy the array to the host."
            )

        addresses = self._resizer.addresses
        size = FrameSize(width, height)
        if self._uploaded_for != (size, bgr):
            self._uploaded_for = None  # in case an upload fails
            for name, array in resizer_inputs(self._preprocessing, frame, size, bgr).items():
                self._cuda.upload(addresses[name], array, self._stream)
            self._uploaded_for = (size, bgr)
        if isinstance(image, DeviceArray):
            self._copy_rows(addresses["frames"], frame.width, image)
        else:
            self._cuda.upload(addresses["frames"], np.ascontiguousarray(image), self._stream)
        self._cuda.call("cudaStreamSynchronize", self._stream)
        self._resizer.run()
        return addresses["pixels"]

    def _copy_rows(self, target: int, target_width: int, image: DeviceArray) -> None:
        """Enqueue a copy of an image to the top left corner of a buffer that is `target_width` pixels wide."""
        kind = self._cuda.api.cudaMemcpyKind.cudaMemcpyDefault  # the array may be in managed or mapped memory
        source = (image.address, image.pitch, 3 * image.width, image.height)
        self._cuda.call("cudaMemcpy2DAsync", target, 3 * target_width, *source, kind, self._stream)
