"""Selects the fastest candidate within a budget. It needs no torch, so it runs on the device."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.data.unlabelled import held_out_photos, is_unlabelled_folder
from czsl_core.images.discovery import find_photos
from czsl_core.io.locking import exclusive
from czsl_core.options import Budget, split_options
from czsl_core.types import StrPath
from czsl_export.parity import Answers, Photos, measure_parity
from czsl_export.search.candidates import BUNDLES, CANDIDATES_FORMAT, Candidates
from czsl_export.search.measure import CandidateMeasurer, Trial, rows_by_state
from czsl_export.search.pareto_plot import draw_front
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import BUNDLE_FORMAT, FRONT, Bundle
from czsl_runtime.calibration import HeldOut, warn_of_weak_points
from czsl_runtime.manifest import Optimized

TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Optimization:
    """The result of `optimize` or `pick`.

    Attributes:
        backend: The backend that was optimized for.
        budget: The accuracy that could be lost.
        trials: Each candidate's results, the reference's first.
        untried: Why each other candidate was not made or did not run, by name.
        chosen: The selected trial's name, or None if the candidates still have to be measured on the device.
        bundle: The selected bundle's folder, or None in the same case.
        candidates: The folder of all candidates, if they were kept.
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
    backend: str | None = None,
    seconds: float = TIMING_SECONDS,
    engine: EngineOptions | None = None,
    force: bool = False,
    **options: Any,
) -> Optimization:
    """Measure the candidates of `optimize` on this machine, and write the fastest that is within the budget.

    The budget and the backend are those that `optimize` was given, unless they are given here.

    Args:
        candidates: The folder that `optimize` wrote.
        data: The data set, whose validation photos are used, or the plain folder of photos that `optimize` had.
        out: The folder for the selected bundle.
        backend: The backend to measure on.
        seconds: How long each candidate is timed.
        engine: How TensorRT engines are built and cached.
        force: Whether to replace a bundle at `out`.
        options: The fields of `Budget`, such as `max_auc_drop`.

    Returns:
        Every candidate's measurements, and which was selected.

    Raises:
        CzslError: If the candidates are damaged, the budget is invalid, the reference cannot run here, or `out` may
            not be replaced.
    """
    with exclusive(Path(out)):
        folder = Path(candidates)
        index, _ = CANDIDATES_FORMAT.open(folder, Candidates)
        BUNDLE_FORMAT.check_target(Path(out), force)
        budget = index.budget.changed(*split_options(options, Budget))
        bundles = [Bundle.open(folder / BUNDLES / Path(candidate.folder).name) for candidate in index.candidates]
        photos = _photos_to_judge_on(Path(data), budget, bundles[0])

        with CandidateMeasurer(photos, budget, backend or index.backend, engine, seconds) as measurer:
            for candidate, bundle in zip(index.candidates, bundles, strict=True):
                measurer.add(candidate, bundle)
        return write_best(measurer, Path(out), index.untried, folder)


def write_best(
    measurer: CandidateMeasurer,
    out: Path,
    untried: Mapping[str, str],
    candidates: Path | None,
    add_gpu_encoder: Callable[[str, Bundle, Photos, Answers], None] | None = None,
) -> Optimization:
    """Write the fastest candidate that is within the budget, with its measurements and a plot of all candidates.

    `untried` and `candidates` are as in `Optimization`. `add_gpu_encoder` is as in `Search`.
    """
    reference = next(iter(measurer.measurements.values()))
    while True:
        trials = measurer.trials()
        acceptable = [trial for trial in trials if not trial.refused]
        best = max(acceptable, key=lambda trial: trial.speed_up)
        chosen = measurer.measurements[best.name]
        if chosen.has_own_queries:
            break
        measurer.run_on_photos(best.name)  # what is recorded must come from the graph that is shipped

    photos = measurer.photos
    predictions = chosen.predictions.first(len(photos.images))
    run_predictions = reference.predictions.first(len(photos.images))
    manifest = dataclasses.replace(
        chosen.bundle.manifest,
        calibration=chosen.calibration,
        parity=measure_parity(run_predictions, predictions, photos, chosen.bundle.manifest.world),
        optimized=Optimized(
            candidate=best.name,
            backend=measurer.backend,
            max_auc_drop=measurer.budget.max_auc_drop / 100,
            auc_drop=best.drop.value if best.drop else None,
            speed_up=best.speed_up,
            world=measurer.budget.world,
            min_agreement=measurer.budget.min_agreement,
        ),
    )
    with BUNDLE_FORMAT.staging(out) as folder:
        plot = draw_front(trials, best.name, measurer.budget, measurer.backend)
        (folder / FRONT).write_text(plot, encoding="utf-8")
        # Without labels it stores no queries, which tells `relabel` that there is nothing to calibrate on.
        validation = HeldOut.of(predictions.queries[:0], np.empty((0, 2), np.int64))
        if photos.split:
            validation = photos.held_out(predictions.queries)
        bundle = chosen.bundle.copy_with_manifest(folder, manifest, validation)
        if add_gpu_encoder:
            add_gpu_encoder(best.name, bundle, photos, run_predictions)
    warn_of_weak_points(chosen.bundle.scorer, chosen.calibration)
    return Optimization(
        backend=measurer.backend,
        budget=measurer.budget,
        trials=tuple(trials),
        untried={**untried, **measurer.failed},
        chosen=best.name,
        bundle=out,
        candidates=candidates,
    )


def _photos_to_judge_on(data: Path, budget: Budget, reference: Bundle) -> Photos:
    """Take the photos that no candidate trained on, and refuse a budget that they cannot measure."""
    if is_unlabelled_folder(data):
        budget.check_without_labels()
        return Photos("held-out photos", held_out_photos(find_photos(data), required=True))
    vocabulary = reference.manifest.vocabulary
    val = reference.load_data(data).split("val", vocabulary)
    rows_by_state(budget, val.labels, vocabulary)
    return Photos.of(val, "val", reference)
