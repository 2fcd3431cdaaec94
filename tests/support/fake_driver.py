"""A mock of cuda.bindings.driver, whose one kernel is computed by Pillow. test_resize_kernel checks the real one."""

import ctypes
import enum

import numpy as np
from PIL import Image


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0


class FakeDriver:
    CUresult = CUresult

    def __init__(self, cuda):
        self._cuda = cuda

    def cuModuleLoadData(self, image):
        self._cuda.check(image.endswith(b"\0"), "PTX is a C string")
        return CUresult.CUDA_SUCCESS, self._cuda.new("module", ptx=image)

    def cuModuleUnload(self, hmod):
        self._cuda.destroy(hmod, "module")
        return (CUresult.CUDA_SUCCESS,)

    def cuModuleGetFunction(self, hmod, name):
        self._cuda.check(b".entry " + name + b"(" in hmod.ptx, "there is no such kernel")
        return CUresult.CUDA_SUCCESS, hmod

    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        cuda = self._cuda
        values, types = kernelParams
        cuda.check(cuda.live(f, "module").device == cuda.current_device, "the kernel is on another device")
        cuda.check([ctypes.sizeof(kind) for kind in types] == [8, 8, 4, 4, 4, 4], "not the kernel's parameters")
        cuda.check(sharedMemBytes <= 48 << 10, "too much shared memory")
        with cuda.lock:
            cuda.calls.append("cuLaunchKernel")
            cuda.enqueue(hStream, lambda: self._resize(gridDimX, gridDimY, *values))
        return (CUresult.CUDA_SUCCESS,)

    def _resize(self, down, count, table, pitch, channels, is_bgr, is_cubic, across):
        memory = self._cuda.memory
        for source, target, width, height, *layout in memory(table, 64 * count).view(np.int64).reshape(-1, 8).tolist():
            rows = [memory(source + row * pitch, width * channels) for row in range(height)]
            pixels = np.stack(rows).reshape(height, width, channels)[..., [2, 1, 0] if is_bgr else [0, 1, 2]]
            resampling = Image.Resampling.BICUBIC if is_cubic else Image.Resampling.BILINEAR
            left, top = layout[2:]
            image = Image.fromarray(pixels).resize(layout[:2], resampling).crop((left, top, left + across, top + down))
            memory(target, 3 * down * across)[:] = np.asarray(image).ravel()
