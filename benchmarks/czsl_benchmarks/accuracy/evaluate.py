"""Evaluates a run or a bundle on image files: as deployed, and by the standard compositional zero-shot protocol."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from czsl_benchmarks.accuracy.against import Comparison, compare, predict_with_old
from czsl_benchmarks.accuracy.deployed import Deployed, DeployedAccuracy, PairScore
from czsl_benchmarks.accuracy.outcomes import Outcomes
from czsl_benchmarks.accuracy.per_class import OBJECT, STATE, Abstention, ClassScore, Predictions
from czsl_benchmarks.accuracy.stress import CONDITIONS, Stress
from czsl_core.data.dataset import Dataset
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.metrics import Metrics
from czsl_core.metrics.intervals import Interval
from czsl_core.options import ReadOptions
from czsl_core.options.deployment import check_decide, check_world
from czsl_core.types import Decide, NamedPair, StrPath, World
from czsl_export.inference.load_model import evaluation_data, labelled_photos, load, open_run_or_bundle
from czsl_runtime import EngineOptions
from czsl_runtime.backends.base import Outputs
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration.confidence import CalibrationErrors
from czsl_runtime.results import check_min_confidence
from czsl_runtime.scoring.scorer import protocol_scorer
from czsl_runtime.session import DEFAULT_BATCH, Session
from czsl_train.run import Run

_DEFAULT_MIN_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Evaluation:
    """A model's accuracy on one split, in fractions.

    "As deployed" means what `predict` achieves: over the model's own pairs, at its operating point. For a run,
    those are what `export` gives by default.

    Attributes:
        metrics: The protocol's top-1 metrics, over the pairs of `world`.
        top2: The same for top-2.
        top3: The same for top-3.
        intervals: 95% intervals over photos and unseen pairs, by the metric's name.
        deployed: Accuracy as deployed, on all photos and on those of seen and unseen pairs.
        deployed_candidates: The number of pairs that the deployed model chooses from.
        split: The split that was evaluated.
        world: The world of `metrics`, `top2` and `top3`.
        photos: The number of labelled photos.
        candidates: The number of pairs in `world`.
        backend: The backend that ran the model.
        dropped: The pairs that were filtered out as infeasible, or for not being listed.
        per_state: Each state's precision and recall, as deployed.
        per_object: Each object's precision and recall, as deployed.
        calibration_errors: The calibration errors of the confidence as deployed, or None if the model has none.
        abstention: The effect of each confidence threshold as deployed. Empty without a calibrated confidence.
        irrelevant_photos: The number of irrelevant photos that were given.
        deployed_intervals: 95% intervals of `deployed`'s accuracies, by name.
        per_pair: Each pair's accuracy as deployed.
        caveats: What the figures cannot show, and whether they are poor, in sentences.
        out_of_fold: Whether some photos were trained on, and so were scored by the folds that held them out.
        outcomes: How many are right, wrong and unsure, at the first of the thresholds that were given.
        against: The comparison with an old model, if one was given.
        stress: The photos as they are and then under each disturbance, if that was asked for.
    """

    metrics: Metrics
    top2: Metrics
    top3: Metrics
    intervals: dict[str, Interval]
    deployed: Deployed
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
    deployed_intervals: dict[str, Interval]
    per_pair: list[PairScore]
    caveats: list[str]
    out_of_fold: bool
    outcomes: Outcomes
    against: Comparison | None = None
    stress: list[Stress] = field(default_factory=list)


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
    against: StrPath | None = None,
    decide: Decide | None = None,
    stress: bool = False,
    **reading: Any,
) -> Evaluation:
    """Measure a model's accuracy on seen and unseen pairs.

    Only each photo's queries and top k are kept, so memory does not grow with photos times candidate pairs.

    Args:
        model: The folder of a run or a bundle.
        data: A CSV file, or a folder of labelled photos.
        split: "train", "val" or "test".
        world: For the protocol's metrics: "closed" for the training pairs and the split's, or "open" for all.
        feasible: Drop implausible pairs from the open world.
        min_confidences: The confidence thresholds to report on. The default is 0.3, 0.5, 0.7 and 0.9.
        irrelevant: A folder of photos that show none of the pairs, each of which should be unsure.
        backend: The backend that runs a bundle. A run needs "auto".
        batch_size: Photos per inference call.
        engine: Options for the GPU backends.
        against: A run or a bundle to compare with, on the same photos. No error is raised if `model` is worse.
        decide: Whether `outcomes`, `abstention` and `against` judge the "pair", the "state" or the "object". By
            default, as the model was trained or exported.
        stress: Also run the photos under colour casts, wrong exposure, blur and noise.
        reading: The fields of `ReadOptions`: `object_first` and `image_root`.

    Returns:
        The protocol's metrics, and the accuracy as deployed.

    Raises:
        CzslError: If the model or the photos cannot be read, the model lacks labels or pairs that are needed, or
            thresholds or irrelevant photos are given for a model with no calibrated confidence.
    """
    check_world(world, feasible)
    check_decide(decide)
    stored = open_run_or_bundle(model)
    old = None if against is None else open_run_or_bundle(against)
    dataset, part = evaluation_data(stored, data, split, ReadOptions.given(data, reading), old)
    photos = labelled_photos(stored, dataset, part)
    irrelevant_paths = [] if irrelevant is None else find_photos(Path(irrelevant))
    if irrelevant is not None and not irrelevant_paths:
        raise CzslError(f"No photos were found in {irrelevant}. Give --irrelevant a folder of photos.")
    if isinstance(stored, Bundle):
        protocol_scorer(stored.scorer, world, photos.pairs)  # fail before the slow part

    with closing(load(stored, backend, engine, feasible).deciding(decide)) as session:
        if min_confidences or irrelevant_paths:  # both need a calibrated confidence
            for threshold in min_confidences or _DEFAULT_MIN_CONFIDENCES:
                check_min_confidence(session.scorer, threshold)
        predictions = Predictions.collect(stored, session, photos, batch_size)
        irrelevant_outputs = session.infer_all(irrelevant_paths, batch_size) if irrelevant_paths else None
        evaluation = evaluate_predictions(predictions, split, world, min_confidences, irrelevant_outputs)
        threshold = evaluation.outcomes.min_confidence
        if stress:
            evaluation = replace(evaluation, stress=_stress(stored, session, predictions, threshold, batch_size))
    if old is None:
        return evaluation
    comparison = compare_with_old(stored, predictions, old, dataset, part, threshold, backend, engine, batch_size)
    return replace(evaluation, against=comparison)


def compare_with_old(
    new: Run | Bundle,
    predictions: Predictions,
    old: Run | Bundle,
    dataset: Dataset,
    split: str,
    min_confidence: float,
    backend: str,
    engine: EngineOptions | None,
    batch_size: int = DEFAULT_BATCH,
) -> Comparison:
    """Run an old model on the photos that a new one has `predictions` for, and compare them."""
    with closing(load(old, backend if isinstance(old, Bundle) else "auto", engine)) as session:
        earlier = predict_with_old(old, session, predictions, dataset, split, batch_size)
    return compare(predictions, earlier, _required_recalls(old) | _required_recalls(new), min_confidence)


def _stress(
    model: Run | Bundle, session: Session, clean: Predictions, min_confidence: float, batch_size: int
) -> list[Stress]:
    rows = []
    for condition, disturb in {"as they are": None, **CONDITIONS}.items():
        each = Predictions.collect(model, session, clean.photos, batch_size, disturb) if disturb else clean
        rows.append(Stress(condition, float(each.is_decided_rightly.mean()), Outcomes.of(each, min_confidence)))
    return rows


def _required_recalls(model: Run | Bundle) -> dict[str, float]:
    return dict(model.manifest.calibration.goal.recall) if isinstance(model, Bundle) else {}


def evaluate_predictions(
    predictions: Predictions,
    split: str,
    world: World,
    min_confidences: Sequence[float] = (),
    irrelevant: Outputs | None = None,
) -> Evaluation:
    """Compute every metric from predictions that have already been made.

    The queries are rescored over `world` for the protocol's metrics. Empty `min_confidences` means the defaults, and
    `irrelevant` holds the outputs for photos that show none of the pairs.
    """
    deployed_scorer = predictions.scorer
    photos = predictions.photos
    scorer = protocol_scorer(deployed_scorer, world, photos.pairs)
    sweep = predictions.sweep if scorer is deployed_scorer else predictions.held_out.sweep(scorer, max_k=3)
    deployed = DeployedAccuracy(predictions)
    return Evaluation(
        metrics=sweep.metrics(),
        top2=sweep.metrics(2),
        top3=sweep.metrics(3),
        intervals=sweep.intervals(),
        deployed=deployed.figures,
        deployed_candidates=len(deployed_scorer.pairs),
        split=split,
        world=world,
        photos=len(photos.paths),
        candidates=len(scorer.pairs),
        backend=predictions.backend,
        dropped=deployed_scorer.dropped(),
        per_state=predictions.per_class(STATE),
        per_object=predictions.per_class(OBJECT),
        calibration_errors=predictions.calibration_errors(),
        abstention=predictions.abstention(min_confidences or _DEFAULT_MIN_CONFIDENCES, irrelevant),
        irrelevant_photos=0 if irrelevant is None else len(irrelevant.scores),
        deployed_intervals=deployed.intervals(),
        per_pair=deployed.per_pair(),
        caveats=deployed.caveats(),
        out_of_fold=predictions.held_out.is_out_of_fold,
        outcomes=Outcomes.of(predictions, min_confidences[0] if min_confidences else 0.0),
    )
