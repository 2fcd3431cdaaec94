"""The protocol's metrics for a run or a bundle, from image files."""

from contextlib import closing
from dataclasses import dataclass

from czsl_benchmarks.models import load, open_stored, vocabulary_of
from czsl_core.errors import CzslError
from czsl_core.files import StrPath
from czsl_core.metrics import Metrics, OperatingPoint
from czsl_core.readers import load_dataset
from czsl_core.vocabulary import Array, World, check_world, union
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import DEFAULT_BATCH
from czsl_runtime.scoring import Scorer


@dataclass(frozen=True)
class Evaluation:
    """`deployed` is what `predict` achieves: the model's own candidates, at its calibrated bias."""

    metrics: Metrics
    deployed: OperatingPoint
    deployed_candidates: int
    split: str
    world: World
    photos: int
    candidates: int
    backend: str


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    split: str = "test",
    world: World = "closed",
    backend: str = "auto",
    batch_size: int = DEFAULT_BATCH,
    engine: EngineOptions | None = None,
) -> Evaluation:
    """Only each photo's queries are kept, so memory does not grow with photos times candidates."""
    check_world(world)
    stored = open_stored(model)
    photos = load_dataset(data).split(split, vocabulary_of(stored))
    if isinstance(stored, Bundle):
        protocol_scorer(stored.scorer, world, photos.pairs)  # fail before the slow part
    with closing(load(stored, backend, world, photos.pairs, engine)) as loaded:
        queries = loaded.infer_all(photos.paths, batch_size).require_queries()
    own, scorer = loaded.scorer, protocol_scorer(loaded.scorer, world, photos.pairs)
    sweep = scorer.sweep(queries, photos.labels)
    own_sweep = sweep if scorer is own else own.sweep(queries, photos.labels)
    return Evaluation(
        metrics=sweep.metrics(),
        deployed=own_sweep.curve().at(own.bias),
        deployed_candidates=len(own.pairs),
        split=split,
        world=world,
        photos=len(queries),
        candidates=len(scorer.pairs),
        backend=loaded.backend.name,
    )


def protocol_scorer(scorer: Scorer, world: World, split_pairs: Array) -> Scorer:
    """The closed world is the training pairs and the split's. The open world is every pair."""
    if world == "closed":
        return scorer.narrowed(union(scorer.pairs[scorer.seen], split_pairs))
    if len(scorer.pairs) < len(scorer.vocabulary.states) * len(scorer.vocabulary.objects):
        raise CzslError("This bundle holds a closed world. Export the run with --world open.")
    return scorer
