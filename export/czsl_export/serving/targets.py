"""Which files each other runtime is given."""

import re
from pathlib import Path
from typing import Literal

from czsl_core.errors import CzslError

Target = Literal["single-file", "triton", "deepstream"]


def target_files(out: Path, target: Target, name: str, force: bool) -> list[Path]:
    """The model first, and its configuration last. Fails if they may not be written."""
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise CzslError(f"A model's name holds only letters, digits, '_', '.' and '-', and '{name}' does not.")
    names = {
        "single-file": ["."],
        "triton": [f"{name}/{file}" for file in ("1/model.onnx", "states.txt", "objects.txt", "config.pbtxt")],
        "deepstream": ["model.onnx", "labels.txt", "nvinfer.txt"],
    }
    if target not in names:
        raise CzslError(f"The target must be one of {', '.join(names)}, not '{target}'.")
    if target == "single-file" and (out.is_dir() or out.suffix != ".onnx"):
        raise CzslError(f"A single file's name ends in .onnx, and is no folder's. Try --out {out / 'model.onnx'}")
    paths = [out / file for file in names[target]]
    if not force and (taken := next(filter(Path.exists, paths), None)):
        raise CzslError(f"{taken} exists. Choose another --out, or add --force.")
    return paths
