"""The protocol's metrics for a run or a bundle, from image files."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from czsl_benchmarks.accuracy.per_class import Abstention, NameScore, Predictions
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.metrics import Metrics, OperatingPoint
from czsl_core.types import Array, NamedPair, StrPath, World
from czsl_core.vocabulary import check_world
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.results import check_min_confidence
from czsl_runtime.scoring.confidence import CalibrationErrors
from czsl_runtime.scoring.scorer import protocol_scorer
from czsl_runtime.session import DEFAULT_BATCH
from czsl_train.inference.load_model import labelled_photos, load, open_run_or_bundle

_MIN_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Evaluation:
    """`deployed` is what `predict` achieves: the model's own candidates, at its calibrated bias. So are
    `per_state`, `per_object`, `calibration_errors` and `abstention`. The last two need a calibrated confidence.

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
    per_state: list[NameScore]
    per_object: list[NameScore]
    calibration_errors: CalibrationErrors | None
    abstention: list[Abstention]
    irrelevant_photos: int


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    split: str = "test",
    world: World = "closed",
    feasible: bool = False,
    min_confidences: Sequence[float] = (),
    irrelevant: StrPath | None = None,
    backend: str = "auto",
    batch_size: int = DEFAULT_BATCH,
    engine: EngineOptions | None = None,
) -> Evaluation:
    """`irrelevant` is a folder of photos that show none of the pairs, and should each be answered as unsure.

    Only each photo's queries are kept, so memory does not grow with photos times candidates.
    """
    check_world(world, feasible)
    stored = open_run_or_bundle(model)
    photos, others = labelled_photos(stored, data, split), [] if irrelevant is None else find_photos(Path(irrelevant))
    if irrelevant is not None and not others:
        raise CzslError(f"{irrelevant} is no folder of photos. Give --irrelevant one.")
    if isinstance(stored, Bundle):
        protocol_scorer(stored.scorer, world, photos.pairs)  # fail before the slow part
    with closing(load(stored, backend, world, photos.pairs, engine, feasible)) as loaded:
        for least in min_confidences or (_MIN_CONFIDENCES if others else ()):
            check_min_confidence(loaded.scorer, least)
        deployed = Predictions.of(loaded, photos, batch_size)
        irrelevant_scores = loaded.infer_all(others, batch_size).scores if others else None
    return summarise(deployed, split, world, min_confidences, irrelevant_scores)


def summarise(
    deployed: Predictions,
    split: str,
    world: World,
    min_confidences: Sequence[float] = (),
    irrelevant_scores: Array | None = None,
) -> Evaluation:
    own, photos, queries = deployed.scorer, deployed.photos, deployed.outputs.require_queries()
    scorer = protocol_scorer(own, world, photos.pairs)
    sweep = deployed.sweep if scorer is own else scorer.sweep(queries, photos.labels, max_k=3)
    return Evaluation(
        metrics=sweep.metrics(),
        top2=sweep.metrics(2),
        top3=sweep.metrics(3),
        intervals=sweep.intervals(),
        deployed=deployed.sweep.curve().at(own.bias),
        deployed_candidates=len(own.pairs),
        split=split,
        world=world,
        photos=len(queries),
        candidates=len(scorer.pairs),
        backend=deployed.backend,
        dropped=own.dropped(),
        per_state=deployed.per_name(0),
        per_object=deployed.per_name(1),
        calibration_errors=deployed.calibration_errors(),
        abstention=deployed.abstention(min_confidences or _MIN_CONFIDENCES, irrelevant_scores),
        irrelevant_photos=0 if irrelevant_scores is None else len(irrelevant_scores),
    )
