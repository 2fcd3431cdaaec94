"""Writes the command that builds a single file's TensorRT engine on the device."""

import onnx


def build_command(model: onnx.ModelProto, onnx_file: str, engine_file: str, max_batch: int) -> str:
    """Write the trtexec command for a single-file `model`, which takes the precision that the file states."""
    (tensor,) = model.graph.input
    image_shape = "x".join(str(dim.dim_value) for dim in tensor.type.tensor_type.shape.dim[1:])
    smallest = f"{tensor.name}:1x{image_shape}"
    largest = f"{tensor.name}:{max_batch}x{image_shape}"
    return (
        f"trtexec --onnx={onnx_file} --stronglyTyped --noTF32 --saveEngine={engine_file} "
        f"--minShapes={smallest} --optShapes={largest} --maxShapes={largest}"
    )
