"""Times bundles against baselines (PyTorch, a plain ONNX export, OpenVINO), interleaved in one process."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from czsl_benchmarks.system.machine import Machine
from czsl_core.errors import CzslError, first_line, require_training
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import query_errors
from czsl_runtime.session import Session
from czsl_runtime.timing import SECONDS, Latency, measure_interleaved
from czsl_train.run import Run
from czsl_train.trust import trust_run

if TYPE_CHECKING:
    from czsl_benchmarks.speed.baselines import CpuBaselines, Inference

BASELINES = ("eager-text", "eager", "compiled", "onnx", "onnx-dynamic-int8", "openvino")
# The plain ONNX export. Every speed-up is relative to it, so it cannot be skipped.
_REFERENCE = "onnx"


@dataclass(frozen=True)
class ComparisonRow:
    """One baseline or bundle.

    Attributes:
        name: The baseline's name, or "bundle" and its folder.
        latency: From preprocessed pixels to the top k, at batch 1.
        speed_up: The plain ONNX export's median latency divided by this one's.
        error: The relative error of its queries against the run's, on the photo that was timed.
    """

    name: str
    latency: Latency
    speed_up: float
    error: float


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


def compare(
    run: StrPath,
    bundles: Sequence[StrPath],
    *,
    skip: Sequence[str] = (),
    seconds: float = SECONDS,
    trust_code: bool = False,
) -> Comparison:
    """Time bundles against other ways of running their run, on the CPU at batch 1.

    Each is timed from preprocessed pixels to the top k. The baselines rank the first bundle's pairs.

    Args:
        run: The run's folder.
        bundles: The folders of bundles that were made from it.
        skip: Names in `BASELINES` to leave out.
        seconds: The minimum duration of each measurement.
        trust_code: Whether to trust, from now on, the code of a custom method in a given run.

    Returns:
        Each one's latency, speed-up and error. A baseline that fails is listed as unavailable.

    Raises:
        CzslError: If the request is invalid, or a bundle has other labels than the run.
    """
    if trust_code:
        trust_run(run)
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
        baselines = CpuBaselines(model, model.build_scorer(first_bundle.scorer.pairs), pixels, folder)
        functions, unavailable = _prepare_baselines(baselines, skip)
        for name, bundle in opened.items():
            session = stack.enter_context(closing(Session.of(bundle, "onnx-cpu")))
            functions[f"bundle {name}"] = _bundle_inference(session, pixels)
        run_queries = model.encode(pixels)
        errors = {name: float(query_errors(infer(), run_queries)[0]) for name, infer in functions.items()}
        latencies = measure_interleaved(functions, seconds)

    reference_ms = latencies[_REFERENCE].median
    rows = [
        ComparisonRow(name, latency, reference_ms / latency.median, errors[name]) for name, latency in latencies.items()
    ]
    return Comparison(tuple(rows), unavailable, Machine.here())


def _check_request(bundles: Sequence[StrPath], skip: Sequence[str], seconds: float) -> None:
    skippable = [name for name in BASELINES if name != _REFERENCE]
    unknown = set(skip) - set(skippable)
    if unknown:
        raise CzslError(f"'{min(unknown)}' cannot be skipped. These can: {', '.join(skippable)}.")
    if not bundles or not seconds > 0:
        raise CzslError("Give at least one bundle, and seconds above 0.")


def _example_pixels(run: Run, bundle: Bundle) -> Array:
    """Preprocess a validation photo to [1, H, W, 3]. For a run that has none, take the bundle's synthetic image."""
    photos = run.validation().pixels
    image = photos[0] if len(photos) else bundle.expected().pixels[0]
    return run.record.framing.load(image)[None]


def _prepare_baselines(baselines: "CpuBaselines", skip: Sequence[str]) -> tuple[dict[str, "Inference"], dict[str, str]]:
    """Prepare and run each baseline once. Return those that work, and the reason for each that does not."""
    functions = {}
    unavailable = {}
    for name in BASELINES:
        if name in skip:
            continue
        log.info("Preparing %s", name)
        try:
            infer = baselines.prepare(name)
            infer()
        except Exception as error:  # each tool has its own errors, and one failure must not lose the other results
            if name == _REFERENCE:
                raise
            unavailable[name] = f"{first_line(error)}."
        else:
            functions[name] = infer
    return functions, unavailable


def _bundle_inference(session: Session, pixels: Array) -> "Inference":
    resized = session.preprocessing.load(pixels[0])[None]  # an optimized bundle may take a smaller image than its run
    return lambda: session.backend.infer(resized, with_queries=True).require_queries()
