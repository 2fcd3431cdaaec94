"""Generates the labels and the nvinfer configuration of a secondary classifier in DeepStream."""

import onnx

from czsl_core.errors import CzslError
from czsl_export.serving.trtexec import build_command
from czsl_runtime.bundle import Bundle

_MAX_BATCH = 8
_CONFIG = """\
# Build the engine on the device first, with the precision that the file states:
# {build_command}
[property]
model-engine-file={engine}
labelfile-path=labels.txt
batch-size={max_batch}
# A classifier of the objects that the detector with the id 1 finds.
network-type=1
process-mode=2
gie-unique-id=2
operate-on-gie-id=1
classifier-threshold=0.5
# States change. By default, a tracked object would be classified once and keep that answer.
secondary-reinfer-interval=0
# An antialiasing filter: super-sampling on the GPU, or 10 taps on a Jetson's VIC. The default is nearest neighbour.
scaling-filter=3
# RGB from 0 to 255. The graph does its own scaling.
model-color-format=0
net-scale-factor=1
maintain-aspect-ratio={keeps_aspect}
symmetric-padding={keeps_aspect}
"""


def deepstream_files(model: onnx.ModelProto, bundle: Bundle, engine: str) -> list[str]:
    """Generate the text of labels.txt and nvinfer.txt for a single-file `model`, whose engine file is `engine`."""
    vocabulary = bundle.scorer.vocabulary
    for name in vocabulary.states + vocabulary.objects:
        if ";" in name:
            raise CzslError(f"DeepStream separates labels with ';', so it cannot take '{name}'. Rename it.")
    labels = ";".join(vocabulary.states) + "\n" + ";".join(vocabulary.objects) + "\n"

    preprocessing = bundle.manifest.framing
    if preprocessing.resize == "crop":
        raise CzslError("This model sees only an image's centre, and nvinfer cannot crop. Train with --resize squash.")
    config = _CONFIG.format(
        build_command=build_command(model, "model.onnx", engine, _MAX_BATCH),
        engine=engine,
        max_batch=_MAX_BATCH,
        keeps_aspect=int(preprocessing.resize == "pad"),
    )
    return [labels, config]
