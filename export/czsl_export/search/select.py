"""Chooses the fastest candidate within a budget, with no torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from czsl_core.data import load_dataset
from czsl_core.types import StrPath
from czsl_export.parity import Photos, measure_parity
from czsl_export.search.candidates import BUNDLES, CANDIDATES_FORMAT, Budget, Candidates
from czsl_export.search.measure import CandidateMeasurer, Trial, state_rows
from czsl_export.search.pareto_plot import draw_front
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import BUNDLE_FORMAT, FRONT, Bundle, Optimized

TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Optimization:
    """`bundle` holds the trial named `chosen`. Both are None where `candidates` still have to go to the device.

    `untried` gives the reason for each candidate that was not made, or did not run.
    """

    backend: str
    budget: Budget
    trials: tuple[Trial, ...]
    untried: dict[str, str]
    chosen: str | None
    bundle: Path | None
    candidates: Path | None


def pick(
    candidates: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    max_auc_drop: float | None = None,
    max_recall_drop: Mapping[str, float] | None = None,
    confidence: float | None = None,
    backend: str | None = None,
    seconds: float = TIMING_SECONDS,
    engine: EngineOptions | None = None,
    force: bool = False,
) -> Optimization:
    """Measure what `optimize` wrote to `candidates` on this machine, and write the best as the bundle `out`.

    The budget, in points, and the backend are those that `optimize` was given, unless they are given here.
    """
    folder = Path(candidates)
    index = CANDIDATES_FORMAT.open(folder, Candidates)[0]
    BUNDLE_FORMAT.check_target(Path(out), force)
    budget = index.budget.changed(max_auc_drop, max_recall_drop, confidence)
    bundles = [Bundle.open(folder / BUNDLES / Path(candidate.folder).name) for candidate in index.candidates]
    vocabulary = bundles[0].manifest.vocabulary
    val = load_dataset(data).split("val", vocabulary)
    state_rows(budget, val.labels, vocabulary)
    with CandidateMeasurer(Photos.of(val, "val"), budget, backend or index.backend, engine, seconds) as judge:
        for candidate, bundle in zip(index.candidates, bundles, strict=True):
            judge.add(candidate, bundle)
    return write_best(judge, Path(out), index.untried, folder)


def write_best(
    judge: CandidateMeasurer, out: Path, untried: Mapping[str, str], candidates: Path | None
) -> Optimization:
    trials = judge.trials()
    best = max((trial for trial in trials if not trial.refused), key=lambda trial: trial.speed_up)
    reference, chosen = judge.scored[trials[0].name], judge.scored[best.name]
    manifest = dataclasses.replace(
        chosen.bundle.manifest,
        calibration=chosen.calibration,
        parity=measure_parity(reference.answers, chosen.answers, judge.photos),
        optimized=Optimized(best.name, judge.backend, judge.budget.max_auc_drop / 100, best.drop.value, best.speed_up),
    )
    with BUNDLE_FORMAT.staging(out) as folder:
        (folder / FRONT).write_text(draw_front(trials, best.name, judge.budget, judge.backend), encoding="utf-8")
        chosen.bundle.copy_with_manifest(folder, manifest, (chosen.answers.queries, judge.split.labels))
    problems = {**untried, **judge.failed}
    return Optimization(judge.backend, judge.budget, tuple(trials), problems, best.name, out, candidates)
