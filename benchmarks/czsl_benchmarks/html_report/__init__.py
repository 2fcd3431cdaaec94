"""One HTML page on a model, which needs no other file, no network and no script."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from czsl_benchmarks.accuracy.evaluate import summarise
from czsl_benchmarks.accuracy.per_class import Predictions
from czsl_benchmarks.html_report import accuracy, deployment, galleries
from czsl_benchmarks.html_report.markup import note, page
from czsl_benchmarks.speed.latency import bench
from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError
from czsl_core.formatting import portable_name
from czsl_core.images.preprocess import Preprocessing
from czsl_core.io.files import write_atomically
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_export.parity import Answers, Photos, check_parity, measure_parity
from czsl_export.verify import require_origin
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import check_backend
from czsl_runtime.session import Session
from czsl_runtime.timing import SECONDS
from czsl_train.inference.load_model import labelled_photos, load, load_source, open_run_or_bundle, open_source
from czsl_train.run import Run


@dataclass(frozen=True, eq=False)
class _Inside:
    """What a run's heads did with each photo, which a bundle's graph does not tell."""

    deployed: Predictions | None = None
    preprocessing: Preprocessing | None = None
    routing: dict[str, Array] = field(default_factory=dict)
    attention: dict[str, Array] = field(default_factory=dict)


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
) -> None:
    """Write the page `out`. Parity and latency need a bundle, and experts and attention a run: give both for all."""
    target, stored = Path(out), open_run_or_bundle(model)
    _check_request(target, stored, run, seconds, force)
    photos = labelled_photos(stored, data, split)
    if isinstance(stored, Run):
        inside = _look_inside(load(stored, backend, "open"), photos)
        assert inside.deployed
        deployed, last = inside.deployed, [deployment.parity(None, None, ()), deployment.latency(None)]
        method, backbone = Path(stored.record.config.method).name, portable_name(stored.record.config.backbone)
    else:
        inside, manifest, parity = _Inside(), stored.manifest, None
        if run is not None:
            source = open_source(run, stored)
            reference = load_source(source, stored)
            require_origin(stored, source, reference)
            inside = _look_inside(reference, source.checked(photos, split))
        with closing(Session.of(stored, backend, engine)) as loaded:
            deployed, checks = Predictions.of(loaded, photos), check_backend(stored, loaded.backend)
        if inside.deployed:
            parity = measure_parity(_answers(inside.deployed), _answers(deployed), Photos.of(photos, split))
            checks += check_parity(parity, manifest)
        for check in (check for check in checks if not check.passed):
            log.warning("The bundle fails the %s check: %s.", check.name, check.detail)
        timing = bench(model, backend=deployed.backend, seconds=seconds, image=photos.paths[0], engine=engine)
        last = [deployment.parity(manifest, parity, checks), deployment.latency(timing)]
        method, backbone = manifest.method, manifest.backbone

    result = summarise(deployed, split, "closed")
    summary = (
        f"{method} on {backbone}, run by {result.backend} on {result.photos} {split} photos. Figures are in percent, "
        f"and as deployed unless they say otherwise: over the model's {result.deployed_candidates} pairs, at its bias."
    )
    if inside.deployed and isinstance(stored, Bundle) and stored.manifest.optimized:
        summary += " Experts and attention are the run's, and optimize may have given the bundle other heads."
    absence = "This model has none." if inside.deployed else "A bundle does not show this. Add --run."
    sections = [
        accuracy.seen_unseen(deployed, result),
        accuracy.per_pair(deployed, result),
        accuracy.confusions(deployed),
        galleries.mistakes(deployed),
        accuracy.confidence(deployed, result),
        galleries.experts(deployed, inside.routing, absence),
        galleries.attention(deployed, inside.attention, inside.preprocessing, absence),
    ]
    html = page(
        f"Report on {stored.folder.resolve().name}", [note(summary), accuracy.headline(result)], sections + last
    )
    write_atomically(target, html.encode(errors="replace"))


def _check_request(target: Path, stored: Run | Bundle, run: StrPath | None, seconds: float, force: bool) -> None:
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise CzslError(f"The report is one file, whose name ends in .html, and {target} is not that.")
    if target.exists() and not force:
        raise CzslError(f"{target} exists. Choose another --out, or add --force.")
    if run is not None and isinstance(stored, Run):
        raise CzslError(f"--run names the run behind a bundle, and {stored.folder} is a run itself.")
    if not seconds > 0:
        raise CzslError("The seconds must be above 0.")


def _look_inside(run: Session, photos: Split) -> _Inside:
    from czsl_train.inference.hooks import watching

    with watching(run) as seen:
        deployed = Predictions.of(run, photos)
    return _Inside(deployed, run.preprocessing, seen.routing(), seen.attention())


def _answers(deployed: Predictions) -> Answers:
    return Answers(deployed.backend, deployed.scorer, deployed.outputs.require_queries(), deployed.top)
