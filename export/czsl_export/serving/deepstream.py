"""Generates the labels and the nvinfer configuration of a secondary classifier in DeepStream."""

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_runtime.bundle import Bundle

_MAX_BATCH = 8
_CONFIG = """\
# Build the engine on the device first, with the precision that the file states:
# trtexec --onnx=model.onnx --stronglyTyped --noTF32 --saveEngine={engine} \
--minShapes={min_shape} --optShapes={max_shape} --maxShapes={max_shape}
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
# RGB from 0 to 255. The graph does its own scaling.
model-color-format=0
net-scale-factor=1
maintain-aspect-ratio={keeps_aspect}
symmetric-padding={keeps_aspect}
"""


def deepstream_files(bundle: Bundle, checksum: str) -> list[str]:
    """Generate the text files of a DeepStream classifier.

    Args:
        bundle: The bundle to serve.
        checksum: The ONNX file's checksum. It goes into the engine's name, so that a stale engine is never loaded.

    Returns:
        The text of labels.txt and nvinfer.txt.

    Raises:
        CzslError: If a label contains a semicolon.
    """
    vocabulary = bundle.scorer.vocabulary
    for name in vocabulary.states + vocabulary.objects:
        if ";" in name:
            raise CzslError(f"DeepStream separates labels with ';', so it cannot take '{name}'. Rename it.")
    labels = ";".join(vocabulary.states) + "\n" + ";".join(vocabulary.objects) + "\n"

    preprocessing = bundle.manifest.framing
    if preprocessing.resize == "crop":
        log.warning("This model sees the centre of an image, and nvinfer squashes all of it. Give it square boxes.")
    image_shape = f"3x{preprocessing.size}x{preprocessing.size}"
    config = _CONFIG.format(
        engine=f"model-{checksum}.engine",
        min_shape=f"planes:1x{image_shape}",
        max_shape=f"planes:{_MAX_BATCH}x{image_shape}",
        max_batch=_MAX_BATCH,
        keeps_aspect=int(preprocessing.resize == "pad"),
    )
    return [labels, config]
