"""Evaluates a run or a bundle on image files, with the standard compositional zero-shot protocol."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from czsl_benchmarks.accuracy.per_class import OBJECT, STATE, Abstention, ClassScore, Predictions
from czsl_core.data.read_options import ReadOptions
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
from czsl_train.trust import trust_run

_DEFAULT_MIN_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Evaluation:
    """A model's accuracy on one split, in fractions.

    "As deployed" means what `predict` achieves: over the model's own pairs, at its calibrated unseen bias.

    Attributes:
        metrics: The protocol's top-1 metrics, over the pairs of `world`.
        top2: The same for top-2.
        top3: The same for top-3.
        intervals: 95% bootstrap intervals over the photos, by the metric's name.
        deployed: Seen and unseen accuracy as deployed.
        deployed_candidates: The number of pairs that the deployed model chooses from.
        split: The split that was evaluated.
        world: The world of `metrics`, `top2` and `top3`.
        photos: The number of labelled photos.
        candidates: The number of pairs in `world`.
        backend: The backend that ran the model.
        dropped: The pairs that were filtered out as infeasible.
        per_state: Each state's precision and recall, as deployed.
        per_object: Each object's precision and recall, as deployed.
        calibration_errors: The calibration errors of the confidence as deployed, or None if the model has none.
        abstention: The effect of each confidence threshold as deployed. Empty without a calibrated confidence.
        irrelevant_photos: The number of irrelevant photos that were given.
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
    per_state: list[ClassScore]
    per_object: list[ClassScore]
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
    object_first: bool | None = None,
    image_root: StrPath | None = None,
    trust_code: bool = False,
) -> Evaluation:
    """Measure a model's accuracy on seen and unseen pairs.

    Only each photo's queries and top k are kept, so memory does not grow with photos times candidate pairs.

    Args:
        model: The folder of a run or a bundle.
        data: A CSV file, or a folder of labelled photos.
        split: "train", "val" or "test".
        world: "closed" for the training pairs and the split's, or "open" for every state with every object.
        feasible: Drop implausible pairs from the open world.
        min_confidences: The confidence thresholds to report on. The default is 0.3, 0.5, 0.7 and 0.9.
        irrelevant: A folder of photos that show none of the pairs, each of which should be unsure.
        backend: The backend that runs a bundle. A run needs "auto".
        batch_size: Photos per inference call.
        engine: Options for the GPU backends.
        object_first: Whether folders name the object before the state. By default, as was saved with the data.
        image_root: The folder of a CSV's photos, if its paths are another machine's.
        trust_code: Whether to trust, from now on, the code of a custom method in a given run.

    Returns:
        The protocol's metrics, and the accuracy as deployed.

    Raises:
        CzslError: If the model or the photos cannot be read, the model lacks labels or pairs that are needed, or
            thresholds or irrelevant photos are given for a model with no calibrated confidence.
    """
    if trust_code:
        trust_run(model)
    check_world(world, feasible)
    stored = open_run_or_bundle(model)
    photos = labelled_photos(stored, data, split, ReadOptions.given(data, object_first, image_root))
    irrelevant_paths = [] if irrelevant is None else find_photos(Path(irrelevant))
    if irrelevant is not None and not irrelevant_paths:
        raise CzslError(f"No photos were found in {irrelevant}. Give --irrelevant a folder of photos.")
    if isinstance(stored, Bundle):
        protocol_scorer(stored.scorer, world, photos.pairs)  # fail before the slow part

    with closing(load(stored, backend, world, photos.pairs, engine, feasible)) as session:
        if min_confidences or irrelevant_paths:  # both need a calibrated confidence
            for threshold in min_confidences or _DEFAULT_MIN_CONFIDENCES:
                check_min_confidence(session.scorer, threshold)
        predictions = Predictions.collect(session, photos, batch_size)
        irrelevant_scores = session.infer_all(irrelevant_paths, batch_size).scores if irrelevant_paths else None
    return evaluate_predictions(predictions, split, world, min_confidences, irrelevant_scores)


def evaluate_predictions(
    predictions: Predictions,
    split: str,
    world: World,
    min_confidences: Sequence[float] = (),
    irrelevant_scores: Array | None = None,
) -> Evaluation:
    """Compute every metric from predictions that have already been made.

    Args:
        predictions: The model's outputs for the split's photos.
        split: The split's name.
        world: The world over which the queries are rescored for the protocol's metrics.
        min_confidences: The confidence thresholds to report on. Empty means the defaults.
        irrelevant_scores: The top-k scores [M, K] of photos that show none of the pairs, if there are any.

    Returns:
        The protocol's metrics, and the accuracy as deployed.

    Raises:
        CzslError: If the model lacks pairs of that world.
    """
    deployed_scorer = predictions.scorer
    photos = predictions.photos
    queries = predictions.outputs.require_queries()
    scorer = protocol_scorer(deployed_scorer, world, photos.pairs)
    sweep = predictions.sweep if scorer is deployed_scorer else scorer.sweep(queries, photos.labels, max_k=3)
    return Evaluation(
        metrics=sweep.metrics(),
        top2=sweep.metrics(2),
        top3=sweep.metrics(3),
        intervals=sweep.intervals(),
        deployed=predictions.sweep.curve().at(deployed_scorer.bias),
        deployed_candidates=len(deployed_scorer.pairs),
        split=split,
        world=world,
        photos=len(queries),
        candidates=len(scorer.pairs),
        backend=predictions.backend,
        dropped=deployed_scorer.dropped(),
        per_state=predictions.per_class(STATE),
        per_object=predictions.per_class(OBJECT),
        calibration_errors=predictions.calibration_errors(),
        abstention=predictions.abstention(min_confidences or _DEFAULT_MIN_CONFIDENCES, irrelevant_scores),
        irrelevant_photos=0 if irrelevant_scores is None else len(irrelevant_scores),
    )
