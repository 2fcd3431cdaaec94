"""Writes a self-contained HTML report on a model. The page needs no other file, no network and no script."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element

from czsl_benchmarks.accuracy.evaluate import Evaluation, compare_with_old, evaluate_predictions
from czsl_benchmarks.accuracy.outcomes import Outcomes
from czsl_benchmarks.accuracy.per_class import Predictions
from czsl_benchmarks.html_report import accuracy, deployment, galleries
from czsl_benchmarks.html_report.markup import folded, note, page
from czsl_benchmarks.speed.latency import bench
from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.formatting import portable_name
from czsl_core.images.preprocess import Preprocessing
from czsl_core.io.files import write_atomically
from czsl_core.io.locking import exclusive
from czsl_core.log import log
from czsl_core.options.deployment import check_decide
from czsl_core.types import Array, Decide, StrPath
from czsl_export.inference.load_model import (
    evaluation_data,
    labelled_photos,
    load,
    load_source,
    open_run_or_bundle,
    open_source,
)
from czsl_export.parity import Answers, Photos, check_parity, measure_parity
from czsl_export.verify import require_origin
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.results import check_min_confidence
from czsl_runtime.selfcheck import check_backend
from czsl_runtime.session import Session
from czsl_runtime.timing import SECONDS
from czsl_train.run import Run


@dataclass(frozen=True, eq=False)
class _RunActivations:
    """What forward hooks captured while a run predicted N photos. A bundle's graph does not expose this.

    Attributes:
        preprocessing: The preprocessing of the images that the attention maps cover.
        routing: Each branch's router probabilities [N, experts].
        attention: Each branch's attention maps [N, side, side].
    """

    predictions: Predictions
    preprocessing: Preprocessing
    routing: dict[str, Array]
    attention: dict[str, Array]


@dataclass(frozen=True, eq=False)
class _Measurements:
    """Everything that a report is made from, whether the model is a run or a bundle."""

    method: str
    backbone: str
    predictions: Predictions
    activations: _RunActivations | None
    parity_section: Element
    latency_section: Element


def report(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    run: StrPath | None = None,
    split: str = "test",
    backend: str = "auto",
    seconds: float = SECONDS,
    engine: EngineOptions | None = None,
    force: bool = False,
    against: StrPath | None = None,
    min_confidence: float = 0.0,
    decide: Decide | None = None,
) -> None:
    """Write one HTML page on a model's accuracy, mistakes, parity and latency.

    Parity and latency need a bundle, and experts and attention need a run. A bundle with `run` gets every section.

    Args:
        model: The folder of a run or a bundle.
        data: A CSV file, or a folder of labelled photos.
        out: The .html file to write. It embeds thumbnails of some of the photos.
        run: The run that a bundle was exported from.
        split: "train", "val" or "test".
        backend: The backend that runs a bundle. A run needs "auto".
        seconds: The minimum duration of each latency measurement.
        engine: Options for the GPU backends.
        force: Overwrite `out` if it exists.
        against: The last model, as a run or a bundle, whose outcomes are shown beside this one's.
        min_confidence: Below it, an item is sent for a manual check.
        decide: As in `evaluate`.

    Raises:
        CzslError: If `out` cannot be used, the model or the photos cannot be read, or `run` is not the bundle's.
    """
    target = Path(out)
    with exclusive(target):
        stored = open_run_or_bundle(model)
        _check_request(target, stored, run, seconds, force)
        check_decide(decide)
        old = None if against is None else open_run_or_bundle(against)
        dataset, part = evaluation_data(stored, data, split, old=old)
        photos = labelled_photos(stored, dataset, part)
        if isinstance(stored, Run):
            measured = _measure_run(stored, photos, backend)
        else:
            measured = _measure_bundle(stored, run, photos, split, backend, seconds, engine)
        predictions = replace(measured.predictions, decide=decide or measured.predictions.decide)
        check_min_confidence(predictions.scorer, min_confidence)
        evaluation = evaluate_predictions(predictions, split, "closed")
        comparison = None
        if old is not None:
            comparison = compare_with_old(stored, predictions, old, dataset, part, min_confidence, backend, engine)
        evaluation = replace(evaluation, outcomes=Outcomes.of(predictions, min_confidence), against=comparison)

        title = f"Report on {stored.folder.resolve().name}"
        summary = note(_summary(stored, measured, evaluation))
        introduction = [*accuracy.outcomes(evaluation), summary, *accuracy.headline(evaluation)]
        html = page(title, introduction, _sections(replace(measured, predictions=predictions), evaluation))
        write_atomically(target, html.encode(errors="replace"))


def _check_request(target: Path, stored: Run | Bundle, run: StrPath | None, seconds: float, force: bool) -> None:
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise CzslError(f"The report cannot be written to {target}. Give --out a file name that ends in .html.")
    if target.exists() and not force:
        raise CzslError(f"{target} exists. Choose another --out, or add --force.")
    if run is not None and isinstance(stored, Run):
        raise CzslError(f"--run gives the run behind a bundle, and {stored.folder} is a run itself. Leave it out.")
    if not seconds > 0:
        raise CzslError("The seconds must be above 0.")


def _measure_run(run: Run, photos: Split, backend: str) -> _Measurements:
    activations = _capture_activations(run, load(run, backend), photos)
    config = run.record.config
    return _Measurements(
        method=Path(config.method).name,
        backbone=portable_name(config.backbone),
        predictions=activations.predictions,
        activations=activations,
        parity_section=deployment.needs_bundle("Parity"),
        latency_section=deployment.needs_bundle("Latency"),
    )


def _measure_bundle(
    bundle: Bundle,
    run: StrPath | None,
    photos: Split,
    split: str,
    backend: str,
    seconds: float,
    engine: EngineOptions | None,
) -> _Measurements:
    activations = None
    if run is not None:
        source = open_source(run, bundle)
        reference = load_source(source, bundle)
        require_origin(bundle, source, reference)
        activations = _capture_activations(bundle, reference, source.checked(photos, split))

    with closing(Session.of(bundle, backend, engine)) as session:
        predictions = Predictions.collect(bundle, session, photos)
        checks = check_backend(bundle, session.backend)
    parity = None
    if activations is not None:
        expected = _answers(activations.predictions)
        parity = measure_parity(
            expected, _answers(predictions), Photos.of(photos, split, bundle), bundle.manifest.world
        )
        checks += check_parity(parity, bundle.manifest)
    for check in checks:
        if not check.passed:
            log.warning("The bundle fails the %s check: %s.", check.name, check.detail)

    benchmark = bench(bundle.folder, backend=predictions.backend, seconds=seconds, image=photos.paths[0], engine=engine)
    return _Measurements(
        method=bundle.manifest.method,
        backbone=bundle.manifest.backbone,
        predictions=predictions,
        activations=activations,
        parity_section=deployment.parity(bundle.manifest, parity, checks),
        latency_section=deployment.latency(benchmark),
    )


def _capture_activations(stored: Run | Bundle, run: Session, photos: Split) -> _RunActivations:
    from czsl_export.inference.hooks import watching

    with watching(run) as captured:
        predictions = Predictions.collect(stored, run, photos)
    return _RunActivations(predictions, run.preprocessing, captured.routing(), captured.attention())


def _answers(predictions: Predictions) -> Answers:
    queries = predictions.outputs.require_queries()
    return Answers(predictions.backend, predictions.scorer, queries, predictions.top_pairs)


def _summary(stored: Run | Bundle, measured: _Measurements, evaluation: Evaluation) -> str:
    kind = "out-of-fold" if evaluation.out_of_fold else evaluation.split
    summary = (
        f"{measured.method} on {measured.backbone}, run by {evaluation.backend} on {evaluation.photos} "
        f"{kind} photos. Results below are in percent, and as deployed unless stated otherwise: "
        f"over the model's {evaluation.deployed_candidates} pairs, at its unseen bias."
    )
    is_optimized = isinstance(stored, Bundle) and stored.manifest.optimized is not None
    if is_optimized and measured.activations is not None:
        summary += " Experts and attention are the run's, and optimize may have given the bundle other heads."
    return summary


def _sections(measured: _Measurements, evaluation: Evaluation) -> list[Element]:
    predictions = measured.predictions
    activations = measured.activations
    if activations is None:
        experts = galleries.needs_run("Experts")
        attention = galleries.needs_run("Attention")
    else:
        experts = galleries.experts(predictions, activations.routing)
        attention = galleries.attention(predictions, activations.attention, activations.preprocessing)
    return [
        accuracy.per_pair(predictions, evaluation),
        accuracy.confusions(predictions),
        galleries.mistakes(predictions),
        accuracy.confidence(predictions, evaluation),
        accuracy.seen_unseen(predictions, evaluation),
        measured.parity_section,
        measured.latency_section,
        folded(experts),
        folded(attention),
    ]
