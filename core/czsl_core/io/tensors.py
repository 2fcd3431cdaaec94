"""Files of named arrays, in the safetensors format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from czsl_core.errors import CzslError, first_line
from czsl_core.types import Array

_TYPES = {"F32": "<f4", "F16": "<f2", "I8": "i1", "I32": "<i4", "I64": "<i8", "BOOL": "?"}


@dataclass(frozen=True)
class Place:
    """Where an array lies in its file, in bytes."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(value, order="C") for name, value in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path)
    except safetensors.SafetensorError as error:
        raise CzslError(f"{path.name} cannot be written: {first_line(error)}.") from error


def locate_arrays(path: Path) -> dict[str, Place]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    places = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        places[name] = Place(_TYPES[entry["dtype"]], tuple(entry["shape"]), 8 + length + start, end - start)
    return places


def map_arrays(path: Path) -> dict[str, Array]:
    """Read-only arrays that take up memory only where they are read."""
    places = locate_arrays(path).items()
    return {name: np.asarray(np.memmap(path, p.dtype, "r", p.offset, p.shape)) for name, p in places}
