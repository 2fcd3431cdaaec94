"""Reads other libraries' arrays through DLPack or `__cuda_array_interface__`, without copying them."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from czsl_core.errors import ImageError, first_line

# DLPack's kDLCUDA and kDLCUDAManaged.
_CUDA_DEVICE_TYPES = (2, 13)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float"}
# How both protocols, and CUDA itself, name the legacy default stream.
_DEFAULT_STREAM = 1

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class DeviceArray:
    """A uint8 image [height, width, channels] in GPU memory that belongs to someone else.

    Attributes:
        pitch: The bytes from one row to the next.
        stream: The stream that must finish before the pixels are complete, if there is one.
        owner: Keeps the memory alive.
    """

    address: int
    width: int
    height: int
    channels: int
    pitch: int
    stream: int | None
    owner: object

    def crop(self, left: int, top: int, right: int, bottom: int) -> "DeviceArray":
        """Make a view of a box that lies within the image."""
        address = self.address + top * self.pitch + self.channels * left
        return replace(self, address=address, width=right - left, height=bottom - top)


def is_array(image: object) -> bool:
    """Tell whether an image is an array of any library, as opposed to a file or a PIL image."""
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return isinstance(image, (np.ndarray, DeviceArray)) or any(hasattr(image, name) for name in protocols)


def view_array(image: Any) -> Any:
    """View an array on a GPU as a `DeviceArray`, and one on the CPU as a numpy array. Return anything else as it is.

    An array on a GPU must be uint8 [height, width, 3 or 4], with each row's pixels side by side.
    """
    if isinstance(image, (np.ndarray, DeviceArray)):
        return image
    try:
        # DLPack comes first, since PyTorch's other interface does not say which stream writes the array.
        if hasattr(image, "__dlpack__"):
            if image.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES:
                return _from_dlpack(image.__dlpack__(stream=_DEFAULT_STREAM))
            return getattr(np, "from_dlpack", np.asarray)(image)  # JetPack 6 has numpy 1.21
        if hasattr(image, "__cuda_array_interface__"):
            return _from_array_interface(image)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ImageError(f"The array cannot be read: {first_line(error)}.") from error
    return image


def _from_dlpack(capsule: object) -> DeviceArray:
    """The capsule is never marked as used, so it releases the array when it is itself collected."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = f"{_DLPACK_KINDS.get(tensor.type_code, 'other')}{tensor.type_bits * tensor.type_lanes}"
    shape = tuple(tensor.shape[: tensor.ndim])
    pitch = _row_pitch(dtype, shape, tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None)
    return DeviceArray(tensor.data + tensor.byte_offset, shape[1], shape[0], shape[2], pitch, _DEFAULT_STREAM, capsule)


def _from_array_interface(image: Any) -> DeviceArray:
    interface = image.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    shape = tuple(interface["shape"])
    pitch = _row_pitch(np.dtype(interface["typestr"]).name, shape, interface.get("strides"))
    # Only None says that the pixels are complete. jetson-utils leaves the key out, with work on the default stream.
    stream = interface.get("stream", _DEFAULT_STREAM)
    return DeviceArray(interface["data"][0], shape[1], shape[0], shape[2], pitch, stream, image)


def _row_pitch(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> int:
    """Check an array's type and layout, and return the bytes from one of its rows to the next."""
    if dtype != "uint8" or shape[2:] not in ((3,), (4,)) or 0 in shape:
        raise ImageError(f"An array on a GPU must be uint8 [height, width, 3 or 4], not {dtype} {list(shape)}.")
    height, width, channels = shape
    row_bytes = channels * width
    row_stride, pixel_stride, channel_stride = strides or (row_bytes, channels, 1)
    # The stride of an axis of length 1 means nothing.
    pitch = row_stride if height > 1 else row_bytes
    if pitch < row_bytes or (pixel_stride != channels and width > 1) or channel_stride != 1:
        raise ImageError(
            f"An array on a GPU must have each row's pixels side by side, and its strides are {strides}. "
            "Make it contiguous. For BGR, pass bgr=True in place of a reversed view."
        )
    return pitch
