"""Times bundles against baselines (PyTorch, a plain ONNX export, OpenVINO and more), interleaved in one process."""

import dataclasses
import io
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from czsl_benchmarks.speed.latency import FRAME_SIZE
from czsl_benchmarks.system.machine import Machine
from czsl_core.errors import CzslError, first_line, require_training
from czsl_core.images.preprocess import Preprocessing
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import Predictor
from czsl_runtime.selfcheck import query_errors
from czsl_runtime.session import Session
from czsl_runtime.timing import SECONDS, Latency, measure_interleaved
from czsl_train.run import Run

if TYPE_CHECKING:
    from czsl_benchmarks.speed.baselines import CpuBaselines
    from czsl_train.model import Model

BASELINES = ("eager-text", "eager", "compiled", "onnx", "onnx-dynamic-int8", "openvino", "transformers")
# The plain ONNX export. Every speed-up is relative to it, so it cannot be skipped.
_REFERENCE = "onnx"
# In levels of 255. An enlarged photo is smooth, and without a sensor's noise its JPEG would decode too fast.
_SENSOR_NOISE = 3


@dataclass(frozen=True)
class ComparisonRow:
    """One baseline or bundle.

    Attributes:
        name: The baseline's name, or "bundle" and its folder.
        latency: From preprocessed pixels to the top k, at batch 1.
        speed_up: The plain ONNX export's median latency divided by this one's.
        error: The relative error of its queries against the run's, on the photo that was timed. None for
            "transformers", which is zero-shot and so does not compute them.
        frame_latency: From a decoded 1920 x 1080 frame to the top k.
        frame_speed_up: As `speed_up`, from that frame.
        jpeg_latency: From the bytes of that frame's JPEG to the top k.
        jpeg_speed_up: As `speed_up`, from that JPEG.
    """

    name: str
    latency: Latency
    speed_up: float
    error: float | None
    frame_latency: Latency
    frame_speed_up: float
    jpeg_latency: Latency
    jpeg_speed_up: float


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        rows: The baselines, and then the bundles.
        unavailable: The reason for each baseline that could not run.
        machine: Where they were timed.
    """

    rows: tuple[ComparisonRow, ...]
    unavailable: dict[str, str]
    machine: Machine


class _Contender(NamedTuple):
    """A baseline or a bundle. `from_pixels` runs on one resized photo, and returns any queries [1, Q, D]."""

    from_pixels: Callable[[], Array | None]
    from_image: Callable[[Array | bytes], object]


def compare(
    run: StrPath,
    bundles: Sequence[StrPath],
    *,
    skip: Sequence[str] = (),
    seconds: float = SECONDS,
) -> Comparison:
    """Time bundles against other ways of running their run, on the CPU at batch 1.

    Each is timed to the top k from preprocessed pixels, from a 1080p frame, and from its JPEG. A bundle reads those
    two through `Predictor`, "transformers" through its own processor, and the other baselines through Pillow.
    The baselines rank the first bundle's pairs. "transformers" is left out unless the backbone is one of its
    image-text models.

    Args:
        run: The run's folder.
        bundles: The folders of bundles that were made from it.
        skip: Names in `BASELINES` to leave out.
        seconds: The minimum duration of each measurement from pixels. The other two take a third of it.

    Returns:
        Each one's latency, speed-up and error. A baseline that fails is listed as unavailable.

    Raises:
        CzslError: If the request is invalid, or a bundle has other labels than the run.
    """
    _check_request(bundles, skip, seconds)
    require_training()
    from czsl_benchmarks.speed.baselines import CpuBaselines
    from czsl_train.model import Model

    source = Run.open(run)
    opened = {str(folder): Bundle.open(folder) for folder in bundles}
    for name, bundle in opened.items():
        if bundle.manifest.vocabulary != source.record.vocabulary:
            raise CzslError(f"{name} has other labels than {run}. Give bundles that were made from it.")
    first_bundle = next(iter(opened.values()))
    model = Model.load(source)
    pixels = _example_pixels(source, first_bundle)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pairs = first_bundle.scorer.pairs
        baselines = CpuBaselines(model, model.build_scorer(pairs), pixels, folder)
        contenders, unavailable = _prepare_baselines(baselines, model, pairs, pixels, skip)
        for name, bundle in opened.items():
            session = stack.enter_context(closing(Session.of(bundle, "onnx-cpu")))
            contenders[f"bundle {name}"] = _bundle_contender(session, pixels)
        rows = _measure(contenders, pixels, model.encode(pixels), seconds)
    return Comparison(rows, unavailable, Machine.here())


def _measure(
    contenders: dict[str, _Contender], pixels: Array, run_queries: Array, seconds: float
) -> tuple[ComparisonRow, ...]:
    def from_image(image: Array | bytes) -> dict[str, Latency]:
        functions = {name: partial(contender.from_image, image) for name, contender in contenders.items()}
        return measure_interleaved(functions, seconds / 3)

    frame, jpeg = _camera_frame(pixels[0])
    log.info("Timing from pixels, from a frame and from a JPEG")
    latencies = measure_interleaved({name: contender.from_pixels for name, contender in contenders.items()}, seconds)
    frame_latencies = from_image(frame)
    jpeg_latencies = from_image(jpeg)

    rows = []
    for name, contender in contenders.items():
        queries = contender.from_pixels()
        row = ComparisonRow(
            name=name,
            latency=latencies[name],
            speed_up=_speed_up(latencies, name),
            error=None if queries is None else float(query_errors(queries, run_queries)[0]),
            frame_latency=frame_latencies[name],
            frame_speed_up=_speed_up(frame_latencies, name),
            jpeg_latency=jpeg_latencies[name],
            jpeg_speed_up=_speed_up(jpeg_latencies, name),
        )
        rows.append(row)
    return tuple(rows)


def _speed_up(latencies: dict[str, Latency], name: str) -> float:
    return latencies[_REFERENCE].median / latencies[name].median


def _camera_frame(photo: Array) -> tuple[Array, bytes]:
    """Enlarge a photo to a frame [1080, 1920, 3]. Return it, and its JPEG."""
    smooth = np.asarray(Image.fromarray(photo).resize(FRAME_SIZE))
    noise = np.random.default_rng(0).normal(scale=_SENSOR_NOISE, size=(*smooth.shape[:2], 1))
    frame = (smooth + noise).clip(0, 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=90)
    return frame, file.getvalue()


def _check_request(bundles: Sequence[StrPath], skip: Sequence[str], seconds: float) -> None:
    skippable = [name for name in BASELINES if name != _REFERENCE]
    unknown = set(skip) - set(skippable)
    if unknown:
        raise CzslError(f"'{min(unknown)}' cannot be skipped. These can: {', '.join(skippable)}.")
    if not bundles or not seconds > 0:
        raise CzslError("Give at least one bundle, and seconds above 0.")


def _example_pixels(run: Run, bundle: Bundle) -> Array:
    """Preprocess a validation photo to [1, H, W, 3]. For a run that has none, take the bundle's synthetic image."""
    photos = run.sample_photos()
    image = photos[0] if len(photos) else bundle.expected().pixels[0]
    return run.record.framing.load(image)[None]


def _prepare_baselines(
    baselines: "CpuBaselines", model: "Model", pairs: Array, pixels: Array, skip: Sequence[str]
) -> tuple[dict[str, _Contender], dict[str, str]]:
    """Prepare and run each baseline once. Return those that work, and the reason for each that does not."""
    from czsl_benchmarks.speed.transformers_baseline import TransformersBaseline, is_transformers_model

    contenders = {}
    unavailable = {}
    for name in BASELINES:
        if name in skip or (name == "transformers" and not is_transformers_model(model)):
            continue
        log.info("Preparing %s", name)
        try:
            if name == "transformers":
                contender = _zero_shot_contender(TransformersBaseline(model, pairs), pixels)
            else:
                contender = _pillow_contender(baselines.prepare(name), model.backbone.preprocessing, pixels)
            contender.from_pixels()
        except Exception as error:  # each tool has its own errors, and one failure must not lose the other results
            if name == _REFERENCE:
                raise
            unavailable[name] = f"{first_line(error)}."
        else:
            contenders[name] = contender
    return contenders, unavailable


def _pillow_contender(infer: Callable[[Array], Array], preprocessing: Preprocessing, pixels: Array) -> _Contender:
    """Put Pillow's own decoding and resizing before a model, as its user would."""
    pillow = dataclasses.replace(preprocessing, fast_decode=False, fast_resize=False, to_srgb=False)
    return _Contender(partial(infer, pixels), lambda image: infer(pillow.load(image)[None]))


def _zero_shot_contender(rank: Callable[[Array | bytes], Array], pixels: Array) -> _Contender:
    def from_pixels() -> None:
        rank(pixels[0])

    return _Contender(from_pixels, rank)


def _bundle_contender(session: Session, pixels: Array) -> _Contender:
    resized = session.preprocessing.load(pixels[0])[None]  # an optimized bundle may take a smaller image than its run
    predictor = Predictor.from_session(session)
    return _Contender(
        from_pixels=lambda: session.backend.infer(resized, with_queries=True).require_queries(),
        from_image=lambda image: predictor.predict([image]),
    )
