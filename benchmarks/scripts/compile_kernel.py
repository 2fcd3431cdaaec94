"""Compiles the resize kernel to the PTX that is shipped, which a driver then compiles for its own GPU.

A driver refuses PTX from a later CUDA than its own, so `make ptx` runs this with the NVRTC of CUDA 12.0.
"""

import hashlib
from pathlib import Path

from cuda.bindings import nvrtc

SOURCE = Path(__file__).parents[2] / "runtime" / "czsl_runtime" / "backends" / "resize.cu"


def main() -> None:
    """Write resize.ptx, whose first line holds the checksum of its source."""
    source = SOURCE.read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source, SOURCE.name.encode(), 0, [], [])
    options = [b"--gpu-architecture=compute_52", b"--prec-div=false"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        messages = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, messages)
        raise SystemExit(messages.decode())
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    header = f"// From {SOURCE.name}, SHA-256 {hashlib.sha256(source).hexdigest()}\n"
    SOURCE.with_suffix(".ptx").write_bytes(header.encode() + ptx.rstrip(b"\0\n") + b"\n")


if __name__ == "__main__":
    main()
