"""Writes the files with which other runtimes serve a bundle: trtexec or C++, Triton, and DeepStream."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import onnx

from czsl_core.errors import CzslError
from czsl_core.io.atomic_dir import staged_folder
from czsl_core.io.files import write_atomically
from czsl_core.log import log
from czsl_export.graph.single_file import single_file_graph, take_float_planes, take_frames
from czsl_export.serving.deepstream import deepstream_files
from czsl_export.serving.targets import TENSORRT_TARGETS, Target, target_files
from czsl_export.serving.triton import triton_files
from czsl_runtime.backends.registry import backend_spec, warn_if_slow_on_a_gpu
from czsl_runtime.bundle import Bundle
from czsl_runtime.frame_size import FrameSize

# The graph holds a frame as floats, more than twice over.
_MAX_FRAME_PIXELS = 4096 * 4096


def write_standalone(
    bundle: Bundle, out: Path, target: Target, name: str, force: bool, frame_size: FrameSize | None, backend: str | None
) -> list[Path]:
    """Carry out `czsl_export.export_standalone`, which documents the arguments, the result and the errors."""
    paths = target_files(out, target, name, force)
    bundle_files = {(bundle.folder / file).resolve() for file in bundle.checksums}
    if paths[0].resolve() in bundle_files:
        raise CzslError(f"{paths[0]} is a part of the bundle. Choose another --out.")
    bundle = _for_target(bundle, target, backend)
    _check_target_suits(bundle, target, frame_size)
    frame_size = frame_size or bundle.manifest.frame_size

    model = _model(bundle, target, frame_size)
    model_bytes = model.SerializeToString()
    if target == "single-file":
        write_atomically(out, model_bytes)
        return paths

    # It goes into an engine's name, so that a stale engine is never loaded.
    checksum = hashlib.sha256(model_bytes).hexdigest()[:8]
    models: list[bytes | None] = [model_bytes]
    if target == "deepstream":
        texts = deepstream_files(model, bundle, engine=f"model-{checksum}.engine")
    else:
        texts = triton_files(model, bundle, name, plan=f"model-{checksum}.plan" if target == "triton-plan" else None)
        has_gpu_model = bundle.manifest.gpu_encoder is not None
        models.append(_model(bundle.for_gpu(), target, frame_size).SerializeToString() if has_gpu_model else None)
    contents = dict(zip(paths, [*models, *(text.encode() for text in texts)], strict=True))
    _replace_together(paths[-1].parent, contents)
    return [path for path, content in contents.items() if content is not None]


def _for_target(bundle: Bundle, target: Target, backend: str | None) -> Bundle:
    """View the bundle with only the encoders that will run."""
    if target in TENSORRT_TARGETS or (backend and backend_spec(backend).on_gpu):
        warn_if_slow_on_a_gpu(bundle.for_gpu())
        return bundle.for_gpu()
    return replace(bundle, manifest=replace(bundle.manifest, gpu_encoder=None)) if backend else bundle


def _model(bundle: Bundle, target: Target, frame_size: FrameSize | None) -> onnx.ModelProto:
    model = single_file_graph(bundle)
    if target == "deepstream":
        take_float_planes(model, bundle)
        # nvinfer reads every output as one attribute's probabilities, so only the states and the objects are kept.
        del model.graph.output[:-2]
    elif frame_size:
        take_frames(model, bundle, frame_size)
    return model


def _replace_together(folder: Path, contents: dict[Path, bytes | None]) -> None:
    """Write a model with its labels and configuration, so that none lies beside another model's. None removes one."""
    written = {path: content for path, content in contents.items() if content is not None}
    real = folder.resolve()
    is_in_use = Path.cwd().is_relative_to(real) or real.is_mount()
    if is_in_use or (real.exists() and not os.access(real.parent, os.W_OK)):
        # This folder cannot be swapped. Without its configuration, which comes last, nothing loads the model.
        for path in reversed(contents):
            path.unlink(missing_ok=True)
        for path, content in written.items():
            write_atomically(path, content)
        return

    names = [path.relative_to(folder).as_posix() for path in contents]
    with staged_folder(folder, names) as staging:
        for path, content in written.items():
            staged = staging / path.relative_to(folder)
            staged.parent.mkdir(exist_ok=True)
            staged.write_bytes(content)


def _check_target_suits(bundle: Bundle, target: Target, frame_size: FrameSize | None) -> None:
    if target == "deepstream" and frame_size:
        raise CzslError("DeepStream resizes a detector's boxes itself. Leave out --frame-size.")
    frame_size = frame_size or bundle.manifest.frame_size
    if target != "deepstream" and frame_size and frame_size.width * frame_size.height > _MAX_FRAME_PIXELS:
        raise CzslError(f"One file takes frames of up to {_MAX_FRAME_PIXELS:,} pixels. Lower --frame-size.")
    int8 = bundle.manifest.int8
    if int8 and (target, int8.form) in (("triton", "tensorrt"), ("triton-plan", "cpu"), ("deepstream", "cpu")):
        advice = "Use --triton-plan, or --precision fp16." if target == "triton" else "Use --precision fp16."
        raise CzslError(f"This int8 is made for {int8.form}, which {target} would not run it on. {advice}")
    if int8 and int8.form == "cpu" and not bundle.manifest.gpu_encoder:
        log.warning("This int8 is made for ONNX Runtime on a CPU. For TensorRT, export with --backend tensorrt.")
    if target == "deepstream" and bundle.scorer.confidence is None:
        raise CzslError("DeepStream reads confidences, and this model has none. Train it with validation photos.")
