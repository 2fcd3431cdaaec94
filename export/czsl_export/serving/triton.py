"""Generates the labels and the model configuration for Triton Inference Server."""

import onnx

from czsl_runtime.bundle import Bundle

_MAX_BATCH = 32
_MAX_QUEUE_DELAY_MICROSECONDS = 500
_DATA_TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT: "FP32",
    onnx.TensorProto.INT32: "INT32",
    onnx.TensorProto.UINT8: "UINT8",
}
_LABELLED_OUTPUTS = ("states", "objects")


def triton_files(model: onnx.ModelProto, bundle: Bundle, name: str) -> list[str]:
    """Generate the text files of a Triton model.

    Args:
        model: The single-file graph.
        bundle: The bundle that it was made from.
        name: The model's name in Triton.

    Returns:
        The text of states.txt, objects.txt and config.pbtxt.
    """
    config = [f'name: "{name}"', 'backend: "onnxruntime"', f"max_batch_size: {_MAX_BATCH}"]
    config += [_declare_tensor("input", value) for value in model.graph.input]
    config += [_declare_tensor("output", value) for value in model.graph.output]
    config.append(f"dynamic_batching {{ max_queue_delay_microseconds: {_MAX_QUEUE_DELAY_MICROSECONDS} }}")
    if bundle.manifest.int8:
        config.append("instance_group { kind: KIND_CPU }")
    vocabulary = bundle.scorer.vocabulary
    return ["\n".join(lines) + "\n" for lines in (vocabulary.states, vocabulary.objects, config)]


def _declare_tensor(role: str, value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    dims = [dim.dim_value for dim in tensor.shape.dim[1:]]  # Triton adds the batch
    fields = f'name: "{value.name}" data_type: TYPE_{_DATA_TYPES[tensor.elem_type]} dims: {dims}'
    if value.name in _LABELLED_OUTPUTS:
        fields += f' label_filename: "{value.name}.txt"'
    return f"{role} {{ {fields} }}"
