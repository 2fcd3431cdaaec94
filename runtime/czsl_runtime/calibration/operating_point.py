"""Sets a scorer's operating point on held-out photos: the unseen bias, then any recalls, then the confidence."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.metrics import OperatingPoint
from czsl_core.options import Goal
from czsl_runtime.calibration.confidence import CalibrationErrors, fit_confidence
from czsl_runtime.calibration.distance import fit_distance
from czsl_runtime.calibration.held_out import HeldOut
from czsl_runtime.calibration.recall import StateRecall, require_recall
from czsl_runtime.calibration.rejection import MIN_PHOTOS, SHARE_LOST, gate_below
from czsl_runtime.scoring.confidence import GRAPH_TOP_K, Confidence
from czsl_runtime.scoring.rejection import Rejection
from czsl_runtime.scoring.scorer import Scorer

_FEW_UNSEEN_PAIRS = 4
# The distance rejects nearly all that poor fit does, and the relevant photos that they lose add up.
_SHARE_LOST_BESIDE_DISTANCE = 0.005


@dataclass(frozen=True)
class Calibration:
    """An operating point, and how it does on the held-out photos that it was set on.

    Attributes:
        validation: The unseen bias, and the accuracies at it.
        uncalibrated: Why the photos could not choose a bias, or None if they could.
        confidence: The confidence calibration, or None if there were no photos.
        errors: Its remaining calibration errors.
        goal: What it was set for.
        recalls: The result for each state whose recall was required.
        rejection: What lowers the confidence of irrelevant images, if anything does.
        out_of_fold: Whether the scores came from folds, and not from a validation split.
    """

    validation: OperatingPoint
    uncalibrated: str | None
    confidence: Confidence | None = None
    errors: CalibrationErrors | None = None
    goal: Goal = field(default_factory=Goal)
    recalls: tuple[StateRecall, ...] = ()
    rejection: Rejection | None = None
    out_of_fold: bool = False

    def applied_to(self, scorer: Scorer) -> Scorer:
        """Give this operating point to a copy of a scorer, which must have every state of `recalls`."""
        state_offsets = np.zeros(len(scorer.vocabulary.states)) if self.recalls else None
        for recall in self.recalls:
            assert state_offsets is not None
            state_offsets[scorer.vocabulary.find("state", recall.state)] = recall.offset
        return replace(
            scorer,
            bias=self.validation.bias,
            state_offsets=state_offsets,
            confidence=self.confidence,
            rejection=self.rejection,
        )


def calibrate(
    scorer: Scorer, held_out: HeldOut, goal: Goal | None = None, others: HeldOut | None = None
) -> tuple[Scorer, Calibration]:
    """Set a scorer's operating point on photos of its pairs, and return a calibrated copy with its record.

    Of any operating point that it has, only the gates that `goal` does not set are kept. `others` are photos that show
    no candidate, which should get low confidence.
    """
    goal = goal or Goal()
    rejection = replace(scorer.rejection or Rejection(), poor_fit=None)
    scorer = replace(scorer, bias=goal.bias or 0.0, state_offsets=None, confidence=None, rejection=None)
    if not len(held_out.labels):
        if goal.recall or goal.unseen_share is not None:
            raise CzslError("--recall and --unseen-share are set on held-out photos, and there are none.")
        point = OperatingPoint(scorer.bias, None, None, None)
        scorer = replace(scorer, rejection=rejection if rejection.reads_queries else None)
        return scorer, Calibration(point, "there are no photos", goal=goal, rejection=scorer.rejection)

    all_photos = held_out
    is_seen = held_out.is_seen(scorer)
    if scorer.seen.all() and is_seen.any():  # then the folds' unseen pairs stand for nothing that it will meet
        held_out = held_out.where(is_seen)
    if goal.bias is None:
        scorer = replace(scorer, bias=held_out.sweep(scorer).curve().best_bias(goal.unseen_share))

    recalls: tuple[StateRecall, ...] = ()
    if goal.recall:
        recall_photos = _mixed(held_out, scorer, 0) if goal.unseen_share == 0 else held_out
        scorer, recalls = require_recall(scorer, recall_photos, goal.recall)

    if goal.reject_poor_fit and held_out.photo_count >= MIN_PHOTOS:
        top_scores, _ = held_out.rank(scorer, 1)
        share_lost = _SHARE_LOST_BESIDE_DISTANCE if goal.reject_distant or rejection.distance else SHARE_LOST
        rejection = replace(rejection, poor_fit=gate_below(top_scores[:, 0], share_lost))
    if goal.reject_distant:
        rejection = replace(rejection, distance=fit_distance(all_photos), marks_unsure=True)
    if rejection.poor_fit or rejection.reads_queries:
        scorer = replace(scorer, rejection=rejection)
    scorer, errors = _with_confidence(scorer, _mixed(held_out, scorer, goal.unseen_share), others)

    curve = held_out.sweep(scorer).curve()
    return scorer, Calibration(
        validation=curve.at(scorer.bias),
        uncalibrated=curve.undefined_because(),
        confidence=scorer.confidence,
        errors=errors,
        goal=goal,
        recalls=recalls,
        rejection=scorer.rejection,
        out_of_fold=held_out.is_out_of_fold,
    )


def check_recall_photos(calibration: Calibration) -> None:
    """Refuse a required recall that too few photos vouch for."""
    for recall in calibration.recalls:
        # By the rule of three, fewer photos cannot vouch for the recall even if none of them is missed.
        needed = math.ceil(round(3 / (1 - recall.required), 6))
        if recall.photos < needed:
            raise CzslError(
                f"A recall of {recall.required:g} for '{recall.state}' takes {needed} held-out photos of it, and there "
                f"are {recall.photos}. Add photos, or lower --recall."
            )


def warn_of_weak_points(scorer: Scorer, calibration: Calibration) -> None:
    """Log a warning for each part of a calibrated scorer's operating point that the photos could not set well."""
    if calibration.uncalibrated and calibration.goal.bias is None and not scorer.seen.all():
        log.warning("The bias stays at 0, because in validation %s.", calibration.uncalibrated)
    if calibration.rejection is None:
        advice = "Add --background DIR" if calibration.confidence else "Train on some photos, with --background DIR"
        log.warning("This bundle can reject nothing, so even an empty frame gets a pair. %s.", advice)
    for recall in calibration.recalls:
        has_state = scorer.pairs[:, 0] == scorer.vocabulary.find("state", recall.state)
        if recall.unseen_pairs < _FEW_UNSEEN_PAIRS and not scorer.seen[has_state].all():
            advice = "" if calibration.out_of_fold else " Train with --folds 5."
            message = "The recall of '%s' was set on %d unseen pairs, and may not hold on others.%s"
            log.warning(message, recall.state, recall.unseen_pairs, advice)


def _mixed(held_out: HeldOut, scorer: Scorer, unseen_share: float | None) -> HeldOut:
    """Thin out the seen or the unseen rows evenly, until the unseen ones have their share."""
    is_seen = held_out.is_seen(scorer)
    if unseen_share is None or is_seen.all() or not is_seen.any():
        return held_out
    groups = [(np.flatnonzero(is_seen), 1 - unseen_share), (np.flatnonzero(~is_seen), unseen_share)]
    total = min(len(rows) / share for rows, share in groups if share)
    is_kept = np.zeros(len(is_seen), dtype=bool)
    for rows, share in groups:
        evenly_spaced = np.linspace(0, len(rows) - 1, round(total * share)).round().astype(int)
        is_kept[rows[evenly_spaced]] = True
    return held_out.where(is_kept)


def _with_confidence(scorer: Scorer, held_out: HeldOut, others: HeldOut | None) -> tuple[Scorer, CalibrationErrors]:
    """Fit the confidence at the scorer's offsets, and measure its calibration errors on the same photos."""
    scores, columns = held_out.rank(scorer, GRAPH_TOP_K)
    true_columns = scorer.vocabulary.locate(held_out.labels, scorer.pairs)
    hits = columns == true_columns[:, None]
    other_scores = None
    if others is not None and len(others.labels):
        other_scores, _ = others.rank(scorer, GRAPH_TOP_K)
    # In probability space, a pair with no evidence at all scores 0 or the bias.
    floors = () if scorer.fusion.space == "log" else sorted({0.0, scorer.bias})

    scorer = replace(scorer, confidence=fit_confidence(scores, hits, floors, other_scores))
    confidences = scorer.confidences(scores, held_out.queries)
    return scorer, CalibrationErrors.of(confidences, scorer.pairs[columns], held_out.labels)
