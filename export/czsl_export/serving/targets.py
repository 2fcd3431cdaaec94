"""Names the files that are written for each serving target."""

import re
from pathlib import Path
from typing import Literal

from czsl_core.errors import CzslError

Target = Literal["single-file", "triton", "triton-plan", "deepstream"]
TENSORRT_TARGETS = ("triton-plan", "deepstream")
# The second is written only for a bundle that has an encoder for GPUs.
_TRITON_FILES = ("1/model.onnx", "1/model-gpu.onnx", "states.txt", "objects.txt", "config.pbtxt")


def target_files(out: Path, target: Target, name: str, force: bool) -> list[Path]:
    """List a target's files, and check that they may be written. The model is first, and any configuration last.

    `out` is the ONNX file, Triton's model repository, or the folder for DeepStream. `name` is the model's in Triton.
    """
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise CzslError(f"A model's name may contain only letters, digits, '_', '.' and '-', and '{name}' does not.")
    triton_files = [f"{name}/{file}" for file in _TRITON_FILES]
    files_by_target = {
        "single-file": ["."],
        "triton": triton_files,
        "triton-plan": triton_files,
        "deepstream": ["model.onnx", "labels.txt", "nvinfer.txt"],
    }
    if target not in files_by_target:
        raise CzslError(f"The target must be one of {', '.join(files_by_target)}, not '{target}'.")
    if target == "single-file" and (out.is_dir() or out.suffix != ".onnx"):
        raise CzslError(f"--out must be a file whose name ends in .onnx. Try --out {out / 'model.onnx'}")
    paths = [out / file for file in files_by_target[target]]
    for path in paths:
        if not force and path.exists():
            raise CzslError(f"{path} exists. Choose another --out, or add --force.")
    return paths
