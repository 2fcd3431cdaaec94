"""Trains methods and their ablations over several seeds, and tabulates their test metrics."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from czsl_benchmarks.accuracy.reproduction_table import (
    METRICS,
    WORLDS,
    Reproduction,
    ReproductionRow,
    RunResult,
    summarise,
)
from czsl_core.data import load_for_training
from czsl_core.data.checks import count
from czsl_core.data.dataset import Dataset
from czsl_core.data.public_benchmarks import COUNTS, identify
from czsl_core.errors import CzslError, require_training
from czsl_core.formatting import percent
from czsl_core.images.checksum import memoize_photo_checksums
from czsl_core.io.files import write_atomically
from czsl_core.io.locking import exclusive
from czsl_core.io.schema import to_json
from czsl_core.log import is_main_process, log
from czsl_core.types import Array, StrPath
from czsl_runtime.calibration import HeldOut
from czsl_runtime.scoring.scorer import protocol_scorer
from czsl_train import TrainConfig
from czsl_train.presets import preset_settings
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
# What the ablations start from, since the defaults leave some parts out.
_ALL_PARTS: dict[str, dict[str, Any]] = {
    "hgrl": {"gavr": True, "word_graph": True, "dgp": True, "gape": True},
    "hpl": {"prompts": ("state", "object", "pair")},
}
_RESULTS = "results.json"

# One run's test metrics, by world and then by metric.
_RunMetrics = dict[str, dict[str, float]]


@dataclass(frozen=True)
class _Experiment:
    """What one row is trained with, and the row that it is compared with."""

    name: str
    config: TrainConfig
    seeds: int
    reference: str | None
    changes: dict[str, Any]


def reproduce(
    data: StrPath,
    out: StrPath,
    configs: Sequence[TrainConfig],
    *,
    seeds: int = 3,
    ablate: Sequence[str] = (),
    ablation_seeds: int = 1,
    preset: str | None = None,
) -> Reproduction:
    """Train methods and ablations over seeds, and tabulate their test metrics. Calling again resumes.

    Args:
        data: A CSV file, or a folder of labelled photos.
        out: The folder that receives one run for each row and seed, and after each run the table so far.
        configs: The settings of each method. The other methods are compared with the first.
        seeds: Runs for each method. Zero-shot has nothing random, and gets one.
        ablate: The methods whose ablations are added: "hgrl", "hpl" or both.
        ablation_seeds: Runs for each ablation.
        preset: The preset that `configs` started from, so that the table can say what differs from it.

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

    experiments = _plan_experiments(configs, seeds, ablate, ablation_seeds, preset)
    # The feasibility threshold is chosen on validation, whose photos zero-shot alone would not need.
    worlds = WORLDS if any(config.method != "zero-shot" for config in configs) else WORLDS[:2]
    results = defaultdict[str, list[RunResult]](list)
    for seed in range(max(seeds, ablation_seeds)):  # every row gets one seed before any gets a second
        for experiment in experiments:
            if seed >= experiment.seeds:
                continue
            folder = Path(out) / f"{experiment.name}-seed{seed}"
            config = experiment.config.updated({"seed": seed})
            results[experiment.name].append(_train_and_test(dataset, folder, config, worlds))
            table = Reproduction(benchmark, _rows(experiments, results, benchmark), preset)
            if is_main_process():
                write_atomically(Path(out) / _RESULTS, to_json(table, indent=1).encode())
    return table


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
    configs: Sequence[TrainConfig], seeds: int, ablate: Sequence[str], ablation_seeds: int, preset: str | None
) -> list[_Experiment]:
    experiments: list[_Experiment] = []
    for config in configs:
        method = config.method.rpartition(":")[2]  # a user's own method is written FILE.py:Class
        method_seeds = 1 if method == "zero-shot" else seeds
        reference = experiments[0].name if experiments else None
        experiments.append(_Experiment(method, config, method_seeds, reference, _changes(config, preset)))
        if method not in ablate:
            continue
        whole = config.updated(_ALL_PARTS[method])
        changes = _changes(whole, preset)
        if whole != config:
            experiments.append(_Experiment(f"{method}-all-parts", whole, seeds, method, changes))
        ablated = experiments[-1].name
        for ablation, settings in ABLATIONS[method].items():
            name = f"{method}-{ablation}"
            experiments.append(_Experiment(name, whole.updated(settings), ablation_seeds, ablated, changes))
    return experiments


def _changes(config: TrainConfig, preset: str | None) -> dict[str, Any]:
    if preset is None:
        return {}
    pinned = preset_settings(preset, config.method)
    return {name: getattr(config, name) for name, value in pinned.items() if getattr(config, name) != value}


def _rows(
    experiments: Sequence[_Experiment], results: Mapping[str, Sequence[RunResult]], benchmark: str | None
) -> tuple[ReproductionRow, ...]:
    """Summarise the experiments that have a result so far."""
    rows: dict[str | None, ReproductionRow] = {}
    for experiment in experiments:
        name = experiment.name
        if name in results:
            rows[name] = summarise(name, results[name], rows.get(experiment.reference), experiment.changes, benchmark)
    return tuple(rows.values())


def _train_and_test(dataset: Dataset, folder: Path, config: TrainConfig, worlds: Sequence[str]) -> RunResult:
    """Train or resume one run. In distributed training the main process tests it, and broadcasts the result."""
    from czsl_train.training.distributed import Distributed
    from czsl_train.training.main import train_run

    log.info("%s", folder.name)
    with exclusive(folder), memoize_photo_checksums():
        # This refuses a run with other settings or data.
        train_run(dataset.source, folder, config.updated({"folds": config.folds or 0}), resume=True, calibrates=False)
    distributed = Distributed.from_environment()
    result = distributed.broadcast(_result(Run.open(folder), dataset, worlds) if distributed.is_main else None)
    assert result is not None
    closed_auc, open_auc = (percent(result.test[world]["auc"]) for world in ("closed", "open"))
    log.info("%s on test: AUC %s in the closed world, and %s in the open", folder.name, closed_auc, open_auc)
    return result


def _result(run: Run, dataset: Dataset, worlds: Sequence[str]) -> RunResult:
    """Test a run, unless its folder has the metrics already."""
    path = run.folder / "test.json"
    # The history tells this training from an earlier one in the same folder.
    history = [asdict(epoch) for epoch in run.record.history]
    cached = json.loads(path.read_bytes()) if path.exists() else {}
    if cached.get("history") != history or not cached["test"].keys() >= set(worlds):
        cached = {"test": _test_metrics(run, dataset, worlds), "history": history}
        write_atomically(path, json.dumps(cached).encode())
    photos = len(run.task().training_photos)
    test = {world: cached["test"][world] for world in worlds}
    return RunResult(photos, len(history), run.record.best.epoch, run.record.best.exact_auc, test)


def _test_metrics(run: Run, dataset: Dataset, worlds: Sequence[str]) -> _RunMetrics:
    """Test a run in each world, on the cached backbone features that all runs of a table share."""
    from czsl_runtime.calibration import keep_feasible
    from czsl_train.devices import choose_device
    from czsl_train.model import Model
    from czsl_train.training.features import FeatureSource

    test = dataset.split("test")
    model = Model.load(run)
    model.place(choose_device(run.record.config.device))
    features = FeatureSource(model, run.record.config)

    def embed(photos: Sequence[Path]) -> Array:
        features.prepare((), photos)
        return features.queries(photos)

    open_scorer = model.build_scorer(model.candidates("open"))
    scorers = {"closed": protocol_scorer(open_scorer, "closed", test.pairs), "open": open_scorer}
    if "feasible" in worlds:
        held_out = run.calibration_photos()
        if not len(held_out.labels):
            val = dataset.split("val")
            held_out = HeldOut.of(embed(val.paths), val.labels)
        # The published protocol does not know which pairs the test split has, so only the seen ones are safe.
        scorers["feasible"] = keep_feasible(open_scorer, model.task.similarities, held_out, model.task.seen_pairs)

    queries = embed(test.paths)
    results = {}
    for world, scorer in scorers.items():
        metrics = scorer.sweep(queries, test.labels).metrics()
        results[world] = {name: getattr(metrics, name) for name in METRICS}
    return results
