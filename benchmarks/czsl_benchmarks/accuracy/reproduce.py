"""Trains methods and their ablations over several seeds, and tabulates their test metrics."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from czsl_core.data import load_for_training
from czsl_core.data.checks import count
from czsl_core.data.dataset import Dataset
from czsl_core.data.public_benchmarks import COUNTS, FIGURES, identify
from czsl_core.errors import CzslError, require_training
from czsl_core.io.files import write_atomically
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_runtime.scoring.scorer import protocol_scorer
from czsl_train import TrainConfig, train
from czsl_train.run import Run

METHODS = ("hgrl", "hpl", "csp", "coop", "probe")
# By method and then by ablation: the settings that the ablation changes.
ABLATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "hgrl": {
        "no-gavr": {"gavr": False},
        "no-word-graph": {"word_graph": False},
        "no-dgp": {"dgp": False},
        "no-gape": {"gape": False},
    },
    "hpl": {
        "no-state-prompt": {"prompts": ("object", "pair")},
        "no-object-prompt": {"prompts": ("state", "pair")},
        "no-pair-prompt": {"prompts": ("state", "object")},
        "other-words": {"the_word": "a", "thing_word": "stuff"},
        "random-words": {"the_word": "random", "thing_word": "random"},
    },
}
WORLDS = ("closed", "open", "feasible")
_METRICS = ("best_seen", "best_unseen", "best_hm", "auc")
# The world and the metric of each published value, in the order in which FIGURES lists them.
_PUBLISHED_ORDER = (("closed", "best_hm"), ("closed", "auc"), ("open", "best_hm"), ("open", "auc"))

# One run's test metrics, by world and then by metric.
_RunMetrics = dict[str, dict[str, float]]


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
    """

    name: str
    seeds: int
    figures: dict[str, dict[str, SeedSummary]]
    compared_with: str | None
    within_noise: dict[str, bool | None]


@dataclass(frozen=True)
class Reproduction:
    """A table of methods and ablations.

    Attributes:
        benchmark: The public benchmark that the data matches, if any.
        rows: Each method, followed by its ablations.
    """

    benchmark: str | None
    rows: tuple[ReproductionRow, ...]


@dataclass(frozen=True)
class _Experiment:
    """What one row is trained with, and the row that it is compared with."""

    name: str
    config: TrainConfig
    seeds: int
    reference: str | None


def reproduce(
    data: StrPath,
    out: StrPath,
    configs: Sequence[TrainConfig],
    *,
    seeds: int = 3,
    ablate: Sequence[str] = (),
    ablation_seeds: int = 1,
) -> Reproduction:
    """Train methods and ablations over seeds, and tabulate their test metrics. Calling again resumes.

    Args:
        data: A CSV file, or a folder of labelled photos.
        out: The folder that receives one run for each row and seed.
        configs: The settings of each method. The other methods are compared with the first.
        seeds: Runs for each method. Zero-shot has nothing random, and gets one.
        ablate: The methods whose ablations are added: "hgrl", "hpl" or both.
        ablation_seeds: Runs for each ablation.

    Returns:
        The table, with the published values if the data is a public benchmark.

    Raises:
        CzslError: If the request is inconsistent, val or test lacks seen or unseen pairs, or `out` holds runs that
            were started with other settings or data.
    """
    require_training()
    _check_request(configs, seeds, ablate, ablation_seeds)
    dataset = load_for_training(data, None, 0)
    _check_splits(dataset)
    benchmark = _matching_benchmark(dataset)

    experiments = _plan_experiments(configs, seeds, ablate, ablation_seeds)
    results: dict[str, list[_RunMetrics]] = {}
    for experiment in experiments:
        results[experiment.name] = []
        for seed in range(experiment.seeds):
            folder = Path(out) / f"{experiment.name}-seed{seed}"
            config = experiment.config.updated({"seed": seed})
            results[experiment.name].append(_train_and_test(dataset, folder, config))

    references = {experiment.name: experiment.reference for experiment in experiments}
    rows = tuple(_summarise(name, results, reference, benchmark) for name, reference in references.items())
    return Reproduction(benchmark, rows)


def within_noise(values: list[float], reference_values: list[float]) -> bool | None:
    """Tell whether two means over seeds are within two standard errors of each other.

    The larger standard deviation is used for both, since a few seeds easily understate one.

    Args:
        values: One metric, for each seed of a row.
        reference_values: The same metric, for each seed of its reference.

    Returns:
        Whether the difference may be noise, or None if both have a single seed.
    """
    deviations = [statistics.stdev(sample) for sample in (values, reference_values) if len(sample) > 1]
    if not deviations:
        return None
    standard_error = max(deviations) * math.sqrt(1 / len(values) + 1 / len(reference_values))
    difference = statistics.fmean(values) - statistics.fmean(reference_values)
    return abs(difference) <= 2 * standard_error


def _check_request(configs: Sequence[TrainConfig], seeds: int, ablate: Sequence[str], ablation_seeds: int) -> None:
    methods = [config.method for config in configs]
    has_duplicates = len(set(methods)) < len(methods)
    if not methods or has_duplicates or min(seeds, ablation_seeds) < 1:
        raise CzslError("Give each method once, and at least one seed.")
    can_ablate = ABLATIONS.keys() & set(methods)
    unknown = set(ablate) - can_ablate
    if unknown:
        raise CzslError(
            f"{min(unknown)} cannot be ablated. Only {' and '.join(ABLATIONS)} have ablations, "
            "and the method must be among those that are trained."
        )


def _check_splits(dataset: Dataset) -> None:
    dataset.split("test")  # raises if there is none
    counts = count(dataset)
    for split in ("val", "test"):
        if not counts[f"{split} seen pairs"] or not counts[f"{split} unseen pairs"]:
            raise CzslError(f"AUC needs {split} photos of both seen and unseen pairs, which {dataset.source} lacks.")


def _matching_benchmark(dataset: Dataset) -> str | None:
    """Name the public benchmark that the data is, provided that its counts are the published ones."""
    benchmark = identify(dataset)
    if benchmark and count(dataset) != COUNTS[benchmark]:
        log.warning("This is not %s as published, so its results are not shown. Run czsl-export check.", benchmark)
        return None
    return benchmark


def _plan_experiments(
    configs: Sequence[TrainConfig], seeds: int, ablate: Sequence[str], ablation_seeds: int
) -> list[_Experiment]:
    experiments: list[_Experiment] = []
    for config in configs:
        method = config.method.rpartition(":")[2]  # a user's own method is written FILE.py:Class
        method_seeds = 1 if method == "zero-shot" else seeds
        reference = experiments[0].name if experiments else None
        experiments.append(_Experiment(method, config, method_seeds, reference))
        if method in ablate:
            for ablation, changes in ABLATIONS[method].items():
                experiments.append(_Experiment(f"{method}-{ablation}", config.updated(changes), ablation_seeds, method))
    return experiments


def _train_and_test(dataset: Dataset, folder: Path, config: TrainConfig) -> _RunMetrics:
    """Train or resume one run. In distributed training the main process tests it, and broadcasts the metrics."""
    from czsl_train.training.distributed import Distributed

    log.info("%s", folder.name)
    train(dataset.source, folder, config, resume=True)  # refuses a run with other settings or data
    distributed = Distributed.from_environment()
    metrics = _cached_test_metrics(Run.open(folder), dataset) if distributed.rank == 0 else {}
    return distributed.broadcast(metrics)


def _cached_test_metrics(run: Run, dataset: Dataset) -> _RunMetrics:
    path = run.folder / "test.json"
    # The history tells this training from an earlier one in the same folder.
    history = [asdict(epoch) for epoch in run.record.history]
    cached = json.loads(path.read_bytes()) if path.exists() else {}
    if cached.get("history") != history:
        cached = {"test": _test_metrics(run, dataset), "history": history}
        write_atomically(path, json.dumps(cached).encode())
    return cached["test"]


def _test_metrics(run: Run, dataset: Dataset) -> _RunMetrics:
    """Test a run in every world, on the cached backbone features that all runs of a table share."""
    from czsl_train.devices import choose_device
    from czsl_train.inference.feasibility import keep_feasible
    from czsl_train.model import Model
    from czsl_train.training.features import FeatureSource

    test = dataset.split("test")
    model = Model.load(run)
    model.place(choose_device(run.record.config.device))
    features = FeatureSource(model, run.record.config)
    features.prepare((), test.paths)
    queries = features.queries(test.paths)

    open_scorer = model.build_scorer(model.candidates("open"))
    scorers = {
        "closed": protocol_scorer(open_scorer, "closed", test.pairs),
        "open": open_scorer,
        # The published protocol does not know which pairs the test split has, so only the seen ones are safe.
        "feasible": keep_feasible(open_scorer, model.task, run.calibration_photos(), model.task.seen_pairs),
    }
    results = {}
    for world, scorer in scorers.items():
        metrics = scorer.sweep(queries, test.labels).metrics()
        results[world] = {name: getattr(metrics, name) for name in _METRICS}
    return results


def _summarise(
    name: str, results: dict[str, list[_RunMetrics]], reference: str | None, benchmark: str | None
) -> ReproductionRow:
    """Reduce the runs of the row `name` to means and deviations, and compare its AUCs with the reference's."""
    paper_percents = FIGURES.get(benchmark or "", {}).get(name, ())
    published = {key: percent / 100 for key, percent in zip(_PUBLISHED_ORDER, paper_percents, strict=False)}

    def over_seeds(row: str, world: str, metric: str) -> list[float]:
        return [run_metrics[world][metric] for run_metrics in results[row]]

    def summary(world: str, metric: str) -> SeedSummary:
        values = over_seeds(name, world, metric)
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return SeedSummary(statistics.fmean(values), deviation, published.get((world, metric)))

    figures = {}
    is_noise: dict[str, bool | None] = dict.fromkeys(WORLDS)
    for world in WORLDS:
        figures[world] = {metric: summary(world, metric) for metric in _METRICS}
        if reference:
            is_noise[world] = within_noise(over_seeds(name, world, "auc"), over_seeds(reference, world, "auc"))
    return ReproductionRow(name, len(results[name]), figures, reference, is_noise)
