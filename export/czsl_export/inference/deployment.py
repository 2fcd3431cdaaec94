"""Builds the scorer that a run is deployed with: its candidate pairs, its operating point and its rejection."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from czsl_core.data.possible_pairs import read_possible_pairs
from czsl_core.errors import CzslError
from czsl_core.images.background import read_background
from czsl_core.images.prefetch import batched
from czsl_core.log import track
from czsl_core.options import Deployment
from czsl_core.types import Array
from czsl_core.vocabulary import union
from czsl_runtime.calibration import Calibration, HeldOut, calibrate, keep_feasible
from czsl_runtime.calibration.rejection import fit_background
from czsl_runtime.scoring.rejection import Rejection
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
        scorer = keep_feasible(
            scorer, task.similarities, held_out, protected=union(task.known_pairs, task.listed_pairs)
        )

    background = background_of(run, deployment)
    scorer = with_background(scorer, model, held_out, background)
    # A softmax says only how a pair compares with the others, and a pair's logit how well it fits.
    has_logits = scorer.fusion.space == "log" and scorer.fusion.pair_queries > 0
    goal = replace(deployment.goal, reject_poor_fit=bool(run.record.config.reject_poor_fit) and has_logits)
    return calibrate(scorer, held_out, goal)


def background_of(run: Run, deployment: Deployment) -> Array:
    """Give the background photos [n, H, W, 3] that were asked for, or else those that the run keeps."""
    if deployment.background is None:
        return run.task().background
    return read_background(Path(deployment.background), run.record.framing)


def with_background(scorer: Scorer, model: "Model", held_out: HeldOut, background: Array) -> Scorer:
    """Teach a scorer to reject `background` photos [n, H, W, 3] of any size, if there are any.

    `held_out` has the same model's queries of relevant photos. The scorer must be calibrated afterwards.
    """
    if not len(background):
        return scorer
    if not len(held_out.labels):
        raise CzslError("Rejection is learned by comparing --background with labelled photos, and this run has none.")
    preprocessing = model.backbone.preprocessing
    batches = list(batched(background, _BATCH))
    queries = []
    for batch in track(batches, "Embedding the background", len(batches)):
        queries.append(model.encode(np.stack([preprocessing.load(image) for image in batch])))
    return replace(scorer, rejection=Rejection(background=fit_background(held_out.queries, np.concatenate(queries))))
