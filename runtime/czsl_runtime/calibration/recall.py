"""Raises a state's scores until the top pair has that state for a required share of its photos."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.metrics.curve import BIAS_MARGIN
from czsl_core.metrics.protocol import pair_draws
from czsl_core.types import Array
from czsl_runtime.calibration.held_out import HeldOut
from czsl_runtime.scoring.scorer import Scorer

# The margin: the recall must be reached in this share of the bootstrap samples of pairs and photos.
_ASSURANCE = 0.9
# Raising one state takes photos from another, so several states take turns, at most this often.
_MAX_ROUNDS = 8


@dataclass(frozen=True)
class StateRecall:
    """What a required recall took, and what it gives on the photos that it was set on.

    Attributes:
        state: The state's name.
        required: The recall that was asked for.
        offset: What is added to the score of each pair with this state. It is 0 if none was needed.
        recall: The share of the state's photos whose top pair has it. The margin puts it above `required`.
        false_alarms: The share of the other photos whose top pair has it, or None if there are none.
        photos: How many photos show the state.
        unseen_pairs: How many unseen pairs those include.
    """

    state: str
    required: float
    offset: float
    recall: float
    false_alarms: float | None
    photos: int
    unseen_pairs: int


def require_recall(
    scorer: Scorer, held_out: HeldOut, required: Mapping[str, float]
) -> tuple[Scorer, tuple[StateRecall, ...]]:
    """Find the least offsets that give each state its recall, from 0 to 1, on seen pairs and on unseen pairs alike.

    The scorer's unseen bias must be calibrated. This returns a copy with the offsets, and the result for each state.
    """
    states = {scorer.vocabulary.find("state", name): recall for name, recall in required.items()}
    offsets = np.zeros(len(scorer.vocabulary.states))
    for _ in range(_MAX_ROUNDS):
        before = offsets.copy()
        for state, recall in states.items():
            offsets[state] += _missing_offset(replace(scorer, state_offsets=offsets), held_out, state, recall)
        if np.array_equal(offsets, before):
            break
    else:
        raise CzslError(f"The model cannot give {' and '.join(required)} these recalls at once. Lower one of them.")

    scorer = replace(scorer, state_offsets=offsets)
    return scorer, tuple(_measure(scorer, held_out, state, recall) for state, recall in states.items())


def _missing_offset(scorer: Scorer, held_out: HeldOut, state: int, recall: float) -> float:
    """Find how much more one state's scores must be raised."""
    has_state = scorer.pairs[:, 0] == state
    photos = held_out.where(held_out.labels[:, 0] == state)
    if not len(photos.labels) or not has_state.any():
        name = scorer.vocabulary.states[state]
        raise CzslError(f"No held-out photo shows one of these pairs with '{name}', so its recall cannot be set.")
    if has_state.all():
        return 0.0
    own_scores, _ = photos.rank(scorer, 1, has_state)
    rival_scores, _ = photos.rank(scorer, 1, ~has_state)
    gaps = (rival_scores - own_scores)[:, 0]  # a photo is recalled at any offset above its gap

    is_seen = photos.is_seen(scorer)
    groups = [rows for rows in (is_seen, ~is_seen) if rows.any()]
    needed = max(_assured_gap(gaps[rows], photos.labels[rows], is_seen[rows], recall) for rows in groups)
    return needed + BIAS_MARGIN if needed >= 0 else 0.0


def _assured_gap(gaps: Array, labels: Array, is_seen: Array, recall: float) -> float:
    """Bound from above the gap below which `recall` of the photos lie."""
    by_sample = []
    for rows in pair_draws(labels, is_seen):
        rank = int(np.ceil(recall * len(rows))) - 1
        by_sample.append(np.partition(gaps[rows], rank)[rank])
    return float(np.quantile(by_sample, _ASSURANCE))


def _measure(scorer: Scorer, held_out: HeldOut, state: int, required: float) -> StateRecall:
    assert scorer.state_offsets is not None
    _, columns = held_out.rank(scorer, 1)
    is_predicted = scorer.pairs[columns[:, 0], 0] == state
    shows_state = held_out.labels[:, 0] == state
    unseen_labels = held_out.labels[shows_state & ~held_out.is_seen(scorer)]
    return StateRecall(
        state=scorer.vocabulary.states[state],
        required=required,
        offset=float(scorer.state_offsets[state]),
        recall=float(is_predicted[shows_state].mean()),
        false_alarms=None if shows_state.all() else float(is_predicted[~shows_state].mean()),
        photos=held_out.where(shows_state).photo_count,
        unseen_pairs=len(np.unique(unseen_labels, axis=0)),
    )
