"""Saves named arrays in the safetensors format, and memory-maps them back."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from czsl_core.errors import CzslError, first_line
from czsl_core.types import Array

_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "I8": "i1", "I32": "<i4", "I64": "<i8", "BOOL": "?"}
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header


@dataclass(frozen=True)
class ArrayLocation:
    """Where an array is stored in its file.

    `offset`, from the start of the file, and `size` are in bytes. `dtype` is a numpy type string, such as `<f4`.
    """

    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write arrays of any memory layout to a safetensors file."""
    # safetensors writes an array's raw memory, and ignores its strides.
    contiguous = {name: np.asarray(value, order="C") for name, value in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path)
    except safetensors.SafetensorError as error:
        raise CzslError(f"{path.name} cannot be written: {first_line(error)}.") from error


def locate_arrays(path: Path) -> dict[str, ArrayLocation]:
    """Read the header of a file that `save_arrays` wrote, and none of its data."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
    data_start = _LENGTH_BYTES + header_length
    locations = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        locations[name] = ArrayLocation(
            dtype=_NUMPY_DTYPES[entry["dtype"]],
            shape=tuple(entry["shape"]),
            offset=data_start + start,
            size=end - start,
        )
    return locations


def map_arrays(path: Path) -> dict[str, Array]:
    """Memory-map a file that `save_arrays` wrote, as read-only arrays that take up memory only where they are read.

    What is mapped is a nameless copy, since the process would crash if the file itself were overwritten. Where there is
    no room for one, the arrays are read into memory.
    """
    locations = locate_arrays(path)
    try:
        with path.open("rb") as file, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return {
                name: np.asarray(np.memmap(copy, each.dtype, mode="r", offset=each.offset, shape=each.shape))
                for name, each in locations.items()
            }
    except OSError:
        return safetensors.numpy.load_file(path)
