"""Generates the labels and the model configuration for Triton Inference Server."""

import onnx

from czsl_export.serving.trtexec import build_command
from czsl_runtime.bundle import Bundle

_MAX_BATCH = 32
_MAX_FRAME_BATCH = 8  # a 1080p frame takes 25 MB as floats
# 1 is cuDNN's heuristic. The default times every algorithm again for each new batch size.
_CUDNN_SEARCH = 'parameters { key: "cudnn_conv_algo_search" value: { string_value: "1" } }'
_MAX_QUEUE_DELAY_MICROSECONDS = 500
_DATA_TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT: "FP32",
    onnx.TensorProto.INT32: "INT32",
    onnx.TensorProto.UINT8: "UINT8",
}
# Triton chooses a GPU's file by its compute capability alone. Any other, like a CPU, gets model.onnx.
_COMPUTE_CAPABILITIES = "6.0 6.1 7.0 7.2 7.5 8.0 8.6 8.7 8.8 8.9 9.0 10.0 10.1 10.3 11.0 12.0 12.1"
_LABELLED_OUTPUTS = ("states", "objects")


def triton_files(model: onnx.ModelProto, bundle: Bundle, name: str, plan: str | None) -> list[str]:
    """Generate the text of states.txt, objects.txt and config.pbtxt for a single-file `model`.

    With `plan`, the file name of an engine, Triton serves it with TensorRT in place of ONNX Runtime.
    """
    (image,) = model.graph.input
    max_batch = _MAX_FRAME_BATCH if image.name == "frames" else _MAX_BATCH
    if plan:
        config = [
            "# Build the engine first, in this folder, with the server's GPU and TensorRT version:",
            f"# {build_command(model, '1/model.onnx', f'1/{plan}', max_batch)}",
            'platform: "tensorrt_plan"',
            f'default_model_filename: "{plan}"',
        ]
    elif bundle.manifest.gpu_encoder:
        config = ['backend: "onnxruntime"', _CUDNN_SEARCH]
        for capability in _COMPUTE_CAPABILITIES.split():
            config.append(f'cc_model_filenames {{ key: "{capability}" value: "model-gpu.onnx" }}')
    elif bundle.manifest.int8:
        config = ['backend: "onnxruntime"', "instance_group { kind: KIND_CPU }"]
    else:
        config = ['backend: "onnxruntime"', _CUDNN_SEARCH]

    config += [f'name: "{name}"', f"max_batch_size: {max_batch}"]
    config.append(_declare_tensor("input", image))
    config += [_declare_tensor("output", value) for value in model.graph.output]
    config.append(f"dynamic_batching {{ max_queue_delay_microseconds: {_MAX_QUEUE_DELAY_MICROSECONDS} }}")
    config += [_warm_up(image, batch_size) for batch_size in (1, max_batch)]
    vocabulary = bundle.scorer.vocabulary
    return ["\n".join(lines) + "\n" for lines in (vocabulary.states, vocabulary.objects, config)]


def _declare_tensor(role: str, value: onnx.ValueInfoProto) -> str:
    fields = f'name: "{value.name}" {_type_and_shape(value)}'
    if value.name in _LABELLED_OUTPUTS:
        fields += f' label_filename: "{value.name}.txt"'
    return f"{role} {{ {fields} }}"


def _warm_up(image: onnx.ValueInfoProto, batch_size: int) -> str:
    """Run a batch while the model loads, so that no request pays for the first one."""
    inputs = f'inputs {{ key: "{image.name}" value {{ {_type_and_shape(image)} zero_data: true }} }}'
    return f'model_warmup {{ name: "batch of {batch_size}" batch_size: {batch_size} {inputs} }}'


def _type_and_shape(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    dims = [dim.dim_value for dim in tensor.shape.dim[1:]]  # Triton adds the batch
    return f"data_type: TYPE_{_DATA_TYPES[tensor.elem_type]} dims: {dims}"
