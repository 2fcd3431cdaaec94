"""Summarises the test metrics of methods and ablations over their seeds, beside the published figures."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from czsl_core.data.public_benchmarks import FIGURES

WORLDS = ("closed", "open", "feasible")
METRICS = ("best_seen", "best_unseen", "best_hm", "auc")


@dataclass(frozen=True)
class RunResult:
    """How one seed was trained, and how it did.

    Attributes:
        photos: The number of training photos.
        epochs: How many were trained.
        best_epoch: The one that was tested.
        validation_auc: Its exact AUC on validation in the closed world, if those photos were read.
        test: The test metrics, by world and then by metric.
    """

    photos: int
    epochs: int
    best_epoch: int
    validation_auc: float | None
    test: dict[str, dict[str, float]]


@dataclass(frozen=True)
class SeedSummary:
    """One metric over several seeds, as a fraction.

    Attributes:
        mean: The mean over the seeds.
        deviation: The sample standard deviation, or None for a single seed.
        published: The paper's value, if the data is a public benchmark and the paper gives one.
    """

    mean: float
    deviation: float | None
    published: float | None


@dataclass(frozen=True)
class ReproductionRow:
    """The test metrics of one method or ablation.

    Attributes:
        name: Such as "hgrl" or "hgrl-no-dgp".
        seeds: The number of runs behind the row.
        figures: The metrics, by world and then by metric.
        compared_with: The reference row: for an ablation its method, for a method the first row. None for the first.
        within_noise: By world, whether the AUC is within two standard errors of the reference's. None if there is
            no reference, or too few seeds to tell.
        changes: The method's settings that differ from the preset's.
        runs: Each seed's own results.
    """

    name: str
    seeds: int
    figures: dict[str, dict[str, SeedSummary]]
    compared_with: str | None
    within_noise: dict[str, bool | None]
    changes: dict[str, Any]
    runs: tuple[RunResult, ...]


@dataclass(frozen=True)
class Reproduction:
    """A table of methods and ablations.

    Attributes:
        benchmark: The public benchmark that the data matches, if any.
        rows: Each method, followed by its ablations.
        preset: The preset that the settings started from, if any.
    """

    benchmark: str | None
    rows: tuple[ReproductionRow, ...]
    preset: str | None = None


def summarise(
    name: str,
    runs: Sequence[RunResult],
    reference: ReproductionRow | None,
    changes: dict[str, Any],
    benchmark: str | None,
) -> ReproductionRow:
    """Reduce a row's runs to means and deviations, and compare its AUCs with the reference's."""
    published = FIGURES.get(benchmark or "", {}).get(name, {})
    figures: dict[str, dict[str, SeedSummary]] = {}
    is_noise: dict[str, bool | None] = {}
    for world in runs[0].test:
        figures[world] = {}
        for metric, percent in zip(METRICS, published.get(world, [None] * len(METRICS)), strict=True):
            values = [run.test[world][metric] for run in runs]
            deviation = statistics.stdev(values) if len(values) > 1 else None
            figures[world][metric] = SeedSummary(statistics.fmean(values), deviation, percent and percent / 100)
        is_noise[world] = None
        if reference:
            is_noise[world] = within_noise(_aucs(runs, world), _aucs(reference.runs, world))
    compared_with = reference.name if reference else None
    return ReproductionRow(name, len(runs), figures, compared_with, is_noise, changes, tuple(runs))


def within_noise(values: list[float], reference_values: list[float]) -> bool | None:
    """Tell whether two means over seeds are within two standard errors, or None if both have a single seed.

    The larger standard deviation is used for both, since a few seeds easily understate one.
    """
    deviations = [statistics.stdev(sample) for sample in (values, reference_values) if len(sample) > 1]
    if not deviations:
        return None
    standard_error = max(deviations) * math.sqrt(1 / len(values) + 1 / len(reference_values))
    difference = statistics.fmean(values) - statistics.fmean(reference_values)
    return abs(difference) <= 2 * standard_error


def _aucs(runs: Sequence[RunResult], world: str) -> list[float]:
    return [run.test[world]["auc"] for run in runs]
