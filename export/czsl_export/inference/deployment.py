"""Builds the scorer that a run is deployed with: its candidate pairs, its operating point and its rejection."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from czsl_core.data.possible_pairs import read_possible_pairs
from czsl_core.errors import CzslError
from czsl_core.images.background import draw_empty_frames, find_background
from czsl_core.images.decoding import ImageSource
from czsl_core.images.prefetch import batched
from czsl_core.log import track
from czsl_core.options import Deployment
from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_runtime.calibration import Calibration, calibrate, keep_feasible
from czsl_runtime.calibration.appearance import Appearance
from czsl_runtime.calibration.operating_point import check_recall_photos
from czsl_runtime.calibration.rejection import INDISTINCT_BACKGROUND, fit_background
from czsl_runtime.scoring.rejection import Background, Rejection
from czsl_runtime.scoring.scorer import Scorer
from czsl_train.run import Run

if TYPE_CHECKING:
    from czsl_train.model import Model

_BATCH = 8


def deployed_scorer(run: Run, model: "Model", deployment: Deployment) -> tuple[Scorer, Calibration]:
    """Choose a run's pairs, and calibrate their scorer on its stored held-out queries."""
    task = model.task
    pairs = model.candidates(deployment.world)
    is_listed = deployment.world == "open" and len(task.listed_pairs) > 0
    if deployment.pairs is not None:
        pairs = read_possible_pairs(Path(deployment.pairs), model.vocabulary, task.known_pairs)
        is_listed = True
    scorer = replace(model.build_scorer(pairs), listed=is_listed)

    held_out = run.calibration_photos()
    if deployment.feasible:
        protected = union(task.seen_pairs, held_out.labels, task.listed_pairs)
        scorer = keep_feasible(scorer, task.similarities, held_out, protected)

    config = run.record.config
    # A softmax says only how a pair compares with the others, and a pair's logit how well it fits.
    has_logits = scorer.fusion.space == "log" and scorer.fusion.pair_queries > 0
    goal = replace(
        deployment.goal,
        decide=deployment.decide or run.record.decide,
        reject_poor_fit=bool(config.reject_poor_fit) and has_logits,
        reject_distant=bool(config.reject_distant),
    )
    scorer, calibration = calibrate(with_background(scorer, run, model, deployment), held_out, goal)
    check_recall_photos(calibration)
    return scorer, calibration


def appearance_of(run: Run) -> Appearance | None:
    """Summarise how a run's held-out photos look, if it has measured enough of them."""
    validation = run.validation()
    return Appearance.of(validation.appearance, validation.labels, run.record.vocabulary)


def with_background(scorer: Scorer, run: Run, model: "Model", deployment: Deployment) -> Scorer:
    """Teach a run's scorer to reject the background photos that were asked for, or else the run's own.

    The scorer must be calibrated afterwards.
    """
    relevant = run.calibration_photos().queries
    if deployment.background is not None:
        if not len(relevant):
            raise CzslError(
                "Rejection is learned by comparing --background with labelled photos, and this run has none."
            )
        background = fit_background(relevant, _embed(model, find_background(Path(deployment.background))))
        if background is None:
            raise CzslError(f"{INDISTINCT_BACKGROUND} Give --background only photos that show none of the objects.")
    else:
        background = _own_background(run, model, relevant) if len(relevant) else None
    return replace(scorer, rejection=Rejection(background=background))


def _own_background(run: Run, model: "Model", relevant: Array) -> Background | None:
    """Fit the run's background photos, unless it cannot tell them apart, which `train` has said."""
    queries = run.validation().background_queries
    if len(model.task.background):
        queries = _embed(model, list(model.task.background))
    elif len(model.task.background_photos) and not len(queries):
        raise CzslError("The background photos had moved when this run was trained. Add --background DIR.")
    if len(queries) and (background := fit_background(relevant, queries)):
        return background

    # Heads that were trained from scratch embed an empty frame among the photos, where no distance can reject it.
    if not run.record.config.reject_distant or (model.backbone.aligned and not run.record.has_new_heads):
        return None
    drawn = fit_background(relevant, _embed(model, draw_empty_frames(run.record.framing.size)))
    return drawn and replace(drawn, photos=0)


def _embed(model: "Model", images: Sequence[ImageSource]) -> Array:
    preprocessing = model.backbone.preprocessing
    batches = list(batched(images, _BATCH))
    queries = []
    for batch in track(batches, "Embedding the background", len(batches)):
        queries.append(model.encode(np.stack([preprocessing.load(image) for image in batch])))
    return np.concatenate(queries)
