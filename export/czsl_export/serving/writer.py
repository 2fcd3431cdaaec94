"""The files with which other runtimes serve a bundle: trtexec or C++, Triton, and DeepStream."""

import hashlib
from pathlib import Path

import onnx

from czsl_core.errors import CzslError
from czsl_core.io.files import write_atomically
from czsl_core.log import log
from czsl_export.graph.single_file import single_file_graph, take_float_planes
from czsl_export.serving.targets import Target, target_files
from czsl_runtime.bundle import Bundle

_TRITON_BATCH, _TRITON_DELAY_MICROSECONDS, _DEEPSTREAM_BATCH = 32, 500, 8
_TRITON_TYPES = {onnx.TensorProto.FLOAT: "FP32", onnx.TensorProto.INT32: "INT32", onnx.TensorProto.UINT8: "UINT8"}
_KINDS = ("states", "objects")


def write_standalone(bundle: Bundle, out: Path, target: Target, name: str, force: bool) -> list[Path]:
    paths, int8 = target_files(out, target, name, force), bundle.manifest.int8
    if paths[0].resolve() in {(bundle.folder / own).resolve() for own in bundle.checksums}:
        raise CzslError(f"{paths[0]} is a part of the bundle. Choose another --out.")
    if int8 and (target, int8.form) in (("triton", "tensorrt"), ("deepstream", "cpu")):
        raise CzslError(f"This int8 is made for {int8.form}, which {target} would not run it on. Use --precision fp16.")
    if int8 and int8.form == "cpu":
        log.warning("This int8 is made for ONNX Runtime on a CPU. For TensorRT, export with --backend tensorrt.")
    if target == "deepstream" and bundle.scorer.confidence is None:
        raise CzslError("DeepStream reads confidences, and this model has none. Train it with validation photos.")
    model = single_file_graph(bundle)
    if target == "deepstream":
        take_float_planes(model, bundle)
        del model.graph.output[: -len(_KINDS)]  # nvinfer reads every output as one attribute's probabilities
    data, texts = model.SerializeToString(), []
    if target == "triton":
        texts = _triton(model, bundle, name)
    elif target == "deepstream":
        texts = _deepstream(bundle, hashlib.sha256(data).hexdigest()[:8])
    for path, content in zip(paths, [data, *(text.encode() for text in texts)], strict=True):
        write_atomically(path, content)
    return paths


def _triton(model: onnx.ModelProto, bundle: Bundle, name: str) -> list[str]:
    """The two files of labels, and config.pbtxt."""
    lines = [f'name: "{name}"', 'backend: "onnxruntime"', f"max_batch_size: {_TRITON_BATCH}"]
    for role, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            tensor, labels = value.type.tensor_type, f' label_filename: "{value.name}.txt"' * (value.name in _KINDS)
            kind, dims = _TRITON_TYPES[tensor.elem_type], [dim.dim_value for dim in tensor.shape.dim[1:]]
            lines.append(f'{role} {{ name: "{value.name}" data_type: TYPE_{kind} dims: {dims}{labels} }}')
    lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {_TRITON_DELAY_MICROSECONDS} }}")
    if bundle.manifest.int8:
        lines.append("instance_group { kind: KIND_CPU }")
    vocabulary = bundle.scorer.vocabulary
    return ["\n".join(rows) + "\n" for rows in (vocabulary.states, vocabulary.objects, lines)]


def _deepstream(bundle: Bundle, checksum: str) -> list[str]:
    """The labels, and nvinfer's configuration. The engine's name has the checksum, so a stale one is never loaded."""
    vocabulary, preprocessing, engine = bundle.scorer.vocabulary, bundle.manifest.framing, f"model-{checksum}.engine"
    if split := next((name for name in vocabulary.states + vocabulary.objects if ";" in name), None):
        raise CzslError(f"DeepStream separates labels with ';', so it cannot take '{split}'. Rename it.")
    if preprocessing.resize == "crop":
        log.warning("This model sees the centre of an image, and nvinfer squashes all of it. Give it square boxes.")
    one, most = (f"planes:{batch}x3x{preprocessing.size}x{preprocessing.size}" for batch in (1, _DEEPSTREAM_BATCH))
    keeps_aspect = int(preprocessing.resize == "pad")
    config = [
        "# Build the engine on the device first, with the precision that the file states:",
        f"# trtexec --onnx=model.onnx --stronglyTyped --noTF32 --saveEngine={engine}"
        f" --minShapes={one} --optShapes={most} --maxShapes={most}",
        "[property]",
        f"model-engine-file={engine}",
        "labelfile-path=labels.txt",
        f"batch-size={_DEEPSTREAM_BATCH}",
        "# A classifier of the objects that the detector with the id 1 finds.",
        *("network-type=1", "process-mode=2", "gie-unique-id=2", "operate-on-gie-id=1", "classifier-threshold=0.5"),
        "# RGB from 0 to 255. The graph does its own scaling.",
        *("model-color-format=0", "net-scale-factor=1"),
        *(f"maintain-aspect-ratio={keeps_aspect}", f"symmetric-padding={keeps_aspect}"),
    ]
    return ["\n".join(rows) + "\n" for rows in (map(";".join, (vocabulary.states, vocabulary.objects)), config)]
