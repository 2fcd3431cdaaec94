"""The protocol's metrics for a run or a bundle, from image files."""

from contextlib import closing
from dataclasses import dataclass

from czsl_benchmarks.models import load, open_stored
from czsl_core.errors import CzslError
from czsl_core.files import StrPath
from czsl_core.metrics import Metrics, OperatingPoint
from czsl_core.readers import load_dataset
from czsl_core.vocabulary import Array, NamedPair, World, check_world, union
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import DEFAULT_BATCH
from czsl_runtime.scoring import Scorer


@dataclass(frozen=True)
class Evaluation:
    """`deployed` is what `predict` achieves: the model's own candidates, at its calibrated bias.

    `intervals` are 95% bootstrap intervals over the photos. `dropped` are the pairs that were found infeasible.
    """

    metrics: Metrics
    top2: Metrics
    top3: Metrics
    intervals: dict[str, tuple[float, float]]
    deployed: OperatingPoint
    deployed_candidates: int
    split: str
    world: World
    photos: int
    candidates: int
    backend: str
    dropped: list[NamedPair]


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    split: str = "test",
    world: World = "closed",
    feasible: bool = False,
    backend: str = "auto",
    batch_size: int = DEFAULT_BATCH,
    engine: EngineOptions | None = None,
) -> Evaluation:
    """Only each photo's queries are kept, so memory does not grow with photos times candidates."""
    check_world(world, feasible)
    stored = open_stored(model)
    if not isinstance(stored, Bundle):
        photos = stored.held_out(load_dataset(data), split)
    else:
        photos = load_dataset(data).split(split, stored.manifest.vocabulary)
        protocol_scorer(stored.scorer, world, photos.pairs)  # fail before the slow part
    with closing(load(stored, backend, world, photos.pairs, engine, feasible)) as loaded:
        queries = loaded.infer_all(photos.paths, batch_size).require_queries()
    own, scorer = loaded.scorer, protocol_scorer(loaded.scorer, world, photos.pairs)
    sweep = scorer.sweep(queries, photos.labels, max_k=3)
    own_sweep = sweep if scorer is own else own.sweep(queries, photos.labels)
    return Evaluation(
        metrics=sweep.metrics(),
        top2=sweep.metrics(2),
        top3=sweep.metrics(3),
        intervals=sweep.intervals(),
        deployed=own_sweep.curve().at(own.bias),
        deployed_candidates=len(own.pairs),
        split=split,
        world=world,
        photos=len(queries),
        candidates=len(scorer.pairs),
        backend=loaded.backend.name,
        dropped=own.dropped(),
    )


def protocol_scorer(scorer: Scorer, world: World, split_pairs: Array) -> Scorer:
    """The closed world is the training pairs and the split's. The open world is every pair."""
    if world == "closed":
        return scorer.narrowed(union(scorer.pairs[scorer.seen], split_pairs))
    if scorer.feasibility is None and len(scorer.pairs) < len(scorer.vocabulary.states) * len(
        scorer.vocabulary.objects
    ):
        raise CzslError("This bundle holds a closed world. Export the run with --world open.")
    return scorer
