"""Trains methods and ablations over seeds, and tabulates their test figures."""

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
_MEASURES = ("best_seen", "best_unseen", "best_hm", "auc")


@dataclass(frozen=True)
class Figure:
    """A fraction's mean and standard deviation over seeds, and the paper's value."""

    mean: float
    deviation: float | None
    published: float | None


@dataclass(frozen=True)
class Row:
    """`figures` is by world and then measure. An ablation is compared with its method, and a method with the first.

    `within_noise` says, by world, that the AUCs are under two standard errors apart. None means too few seeds to tell.
    """

    name: str
    seeds: int
    figures: dict[str, dict[str, Figure]]
    compared_with: str | None
    within_noise: dict[str, bool | None]


@dataclass(frozen=True)
class Reproduction:
    benchmark: str | None
    rows: tuple[Row, ...]


def reproduce(
    data: StrPath,
    out: StrPath,
    configs: Sequence[TrainConfig],
    *,
    seeds: int = 3,
    ablate: Sequence[str] = (),
    ablation_seeds: int = 1,
) -> Reproduction:
    """Train each of `configs`, and the ablations of the methods named in `ablate`. Calling again resumes."""
    require_training()
    methods = [config.method for config in configs]
    if not methods or len(set(methods)) < len(methods) or min(seeds, ablation_seeds) < 1:
        raise CzslError("Give each method once, and at least one seed.")
    if unknown := set(ablate) - (ABLATIONS.keys() & set(methods)):
        raise CzslError(f"Only {' and '.join(ABLATIONS)} have ablations, and only if they are run. Not {min(unknown)}.")
    dataset = load_for_training(data, None, 0)
    benchmark = _checked_benchmark(dataset)
    results: dict[str, list[dict[str, dict[str, float]]]] = {}
    references: dict[str, str | None] = {}
    for config in configs:
        name = config.method.rpartition(":")[2]
        variants = [(name, config, 1 if name == "zero-shot" else seeds, next(iter(results), None))]
        if name in ablate:
            variants += [(f"{name}-{k}", config.updated(v), ablation_seeds, name) for k, v in ABLATIONS[name].items()]
        for label, variant, repeats, reference in variants:
            references[label] = reference
            results[label] = [
                _result(dataset, Path(out) / f"{label}-seed{seed}", variant.updated({"seed": seed}))
                for seed in range(repeats)
            ]
    rows = (_row(name, results, references[name], benchmark) for name in results)
    return Reproduction(benchmark, tuple(rows))


def _checked_benchmark(dataset: Dataset) -> str | None:
    dataset.split("test")
    counts, benchmark = count(dataset), identify(dataset)
    for split in ("val", "test"):
        if not counts[f"{split} seen pairs"] or not counts[f"{split} unseen pairs"]:
            raise CzslError(f"AUC needs {split} photos of both seen and unseen pairs, which {dataset.source} lacks.")
    if benchmark and counts != COUNTS[benchmark]:
        log.warning("This is not %s as published, so its figures are not shown. Run czsl-export check.", benchmark)
        return None
    return benchmark


def _result(dataset: Dataset, folder: Path, config: TrainConfig) -> dict[str, dict[str, float]]:
    from czsl_train.training.distributed import Distributed

    log.info("%s", folder.name)
    train(dataset.source, folder, config, resume=True)  # which refuses a run with other settings or data
    team = Distributed.from_environment()
    return team.broadcast(_stored_test(Run.open(folder), dataset) if team.rank == 0 else {})


def _stored_test(run: Run, dataset: Dataset) -> dict[str, dict[str, float]]:
    path = run.folder / "test.json"
    history = [asdict(epoch) for epoch in run.record.history]  # tells this training from an earlier one here
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    if stored.get("history") != history:
        stored = {"test": _test(run, dataset), "history": history}
        write_atomically(path, json.dumps(stored).encode())
    return stored["test"]


def _test(run: Run, dataset: Dataset) -> dict[str, dict[str, float]]:
    """On cached tokens, which all of a table's runs share."""
    from czsl_train.devices import choose_device
    from czsl_train.inference.torch_backend import deployed_scorer
    from czsl_train.model import Model
    from czsl_train.training.features import FeatureSource

    model, test = Model.load(run), dataset.split("test")
    model.place(choose_device(run.record.config.device))
    features = FeatureSource(model, run.record.config)
    features.prepare((), test.paths)
    queries, everything = features.queries(test.paths), model.build_scorer(model.candidates("open"))
    scorers = (protocol_scorer(everything, "closed", test.pairs), everything, deployed_scorer(run, everything, True)[0])
    found = (scorer.sweep(queries, test.labels).metrics() for scorer in scorers)
    return {world: {name: getattr(m, name) for name in _MEASURES} for world, m in zip(WORLDS, found, strict=True)}


def _row(
    name: str, results: dict[str, list[dict[str, dict[str, float]]]], reference: str | None, benchmark: str | None
) -> Row:
    keys = [(world, measure) for world in ("closed", "open") for measure in ("best_hm", "auc")]
    published = dict(zip(keys, FIGURES.get(benchmark or "", {}).get(name, ()), strict=False))

    def values(row: str, world: str, measure: str = "auc") -> list[float]:
        return [result[world][measure] for result in results[row]]

    def figure(world: str, measure: str) -> Figure:
        found, percent = values(name, world, measure), published.get((world, measure))
        return Figure(statistics.fmean(found), _deviation(found), None if percent is None else percent / 100)

    figures = {world: {measure: figure(world, measure) for measure in _MEASURES} for world in WORLDS}
    noise = {w: within_noise(values(name, w), values(reference, w)) if reference else None for w in WORLDS}
    return Row(name, len(results[name]), figures, reference, noise)


def within_noise(ours: list[float], theirs: list[float]) -> bool | None:
    """Takes the larger of the two spreads for both, since a few seeds easily understate one."""
    deviations = [d for d in map(_deviation, (ours, theirs)) if d is not None]
    if not deviations:
        return None
    error = max(deviations) * math.sqrt(1 / len(ours) + 1 / len(theirs))
    return abs(statistics.fmean(ours) - statistics.fmean(theirs)) <= 2 * error


def _deviation(values: list[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None
