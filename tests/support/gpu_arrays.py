"""Arrays in the memory of the mock of CUDA, as other libraries would offer them."""

import ctypes
import functools

import numpy as np

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Produced:
    """A frame with padded rows, whose pixels are written only once the producer's stream runs."""

    def __init__(self, cuda, pixels, stream, device=0):
        height, width = pixels.shape[:2]
        self.cuda = cuda
        self.stream = stream
        self.device = device
        self.buffer = np.zeros((height, width + 5, *pixels.shape[2:]), dtype=pixels.dtype)
        self.view = self.buffer[:, :width]
        cuda.adopt(self.buffer, device)
        self.write(pixels)

    def write(self, pixels):
        self.buffer.fill(0)
        self.cuda.enqueue(self.stream, functools.partial(np.copyto, self.view, pixels))
        return self


class InterfaceArray(_Produced):
    """As CuPy and Numba do."""

    @property
    def __cuda_array_interface__(self):
        return {**self.view.__array_interface__, "version": 3, "stream": int(self.stream)}


class JetsonImage(_Produced):
    """As jetson-utils' cudaImage does (dusty-nv/jetson-utils, python/bindings/PyCUDA.cpp): version 3, and no stream."""

    @property
    def __cuda_array_interface__(self):
        return {**self.view.__array_interface__, "version": 3}


class DLPackArray(_Produced):
    """As PyTorch does. The capsule is numpy's own, with its device changed."""

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        if self.device != self.cuda.current_device:  # as in pytorch/pytorch, torch/_tensor.py
            raise BufferError("The tensor is on another device than the current one")
        event = self.cuda.cudaEventCreateWithFlags(0)[1]
        self.cuda.cudaEventRecord(event, self.stream)
        self.cuda.cudaStreamWaitEvent(stream, event, 0)
        self.cuda.cudaEventDestroy(event)
        capsule = self.view.__dlpack__()
        ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = 2
        return capsule
