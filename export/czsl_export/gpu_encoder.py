"""Gives a bundle that was made for a CPU a second image encoder, which is fast on a GPU."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from czsl_core.errors import CheckFailed
from czsl_core.log import log
from czsl_core.types import Array
from czsl_export.parity import Answers, Photos, check_parity, measure_parity, require_passed
from czsl_runtime.bundle import BUNDLE_FORMAT, GPU_ENCODER, Bundle
from czsl_runtime.manifest import GpuEncoder, Precision
from czsl_runtime.selfcheck import check_backend
from czsl_runtime.session import Session

_FAILURE = "the encoder disagrees with its run: {}."


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """What a new encoder is compared with.

    Attributes:
        queries: The embeddings of `photos` by the PyTorch model that it is exported from.
        run: The run's answers for them. An optimized bundle's run is another model than that.
    """

    photos: Photos
    queries: Array
    run: Answers


def add_gpu_encoder(
    bundle: Bundle, write: Callable[[Path, Precision], tuple[str, ...]], reference: Reference | None
) -> Bundle:
    """Add an fp16 encoder to a bundle in its staging folder, or else an fp32 one if fp16 fails a check.

    `write` saves the encoder to a file, and names the layers that it kept from overflowing.
    """
    path = bundle.folder / GPU_ENCODER
    try:
        encoder = _checked(bundle, GpuEncoder("fp16", write(path, "fp16")), reference)
    except CheckFailed as error:
        log.warning("GPUs get an fp32 encoder, which is slower, since in fp16 %s", error)
        encoder = _checked(bundle, GpuEncoder("fp32", write(path, "fp32")), reference)
    BUNDLE_FORMAT.write_index(bundle.folder, dataclasses.replace(bundle.manifest, gpu_encoder=encoder))
    return Bundle.open(bundle.folder)


def _checked(bundle: Bundle, encoder: GpuEncoder, reference: Reference | None) -> GpuEncoder:
    """Run the encoder's file on the CPU, and return its record with the parity."""
    manifest = dataclasses.replace(bundle.manifest, gpu_encoder=encoder, optimized=None)
    draft = dataclasses.replace(bundle, manifest=manifest, stamp=None).for_gpu()
    with closing(Session.of(draft, "onnx-cpu")) as session:
        require_passed(check_backend(draft, session.backend), _FAILURE)
        if reference is None:
            return encoder
        photos = reference.photos
        answers = Answers.of(session, photos)
    exact = Answers.ranked(answers.backend, bundle.scorer, reference.queries)
    require_passed(check_parity(measure_parity(exact, answers, photos, "closed"), draft.manifest), _FAILURE)
    return dataclasses.replace(encoder, parity=measure_parity(reference.run, answers, photos, manifest.world))
