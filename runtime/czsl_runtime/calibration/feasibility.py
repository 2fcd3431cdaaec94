"""Feasibility filtering: drops implausible pairs from the open world, by their word similarity to seen pairs."""

import dataclasses

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.metrics import BiasSweep
from czsl_core.types import Array
from czsl_runtime.calibration.held_out import HeldOut
from czsl_runtime.scoring.scorer import Scorer

# Thresholds are tried that drop these shares of the unseen pairs.
_SHARES = np.arange(10) / 10


def feasibility(seen_pairs: Array, state_similarity: Array, object_similarity: Array) -> Array:
    """Score how plausible each pair is, as [S, O], from the cosines [S, S] and [O, O]. Seen pairs [N, 2] get infinity.

    The score is the mean of two cosines: from the pair's object to the closest object seen with its state, and from
    its state to the closest state seen with its object. Where there is none, that half is -1, the lowest cosine.
    """
    is_seen = np.zeros((len(state_similarity), len(object_similarity)), dtype=bool)
    is_seen[seen_pairs[:, 0], seen_pairs[:, 1]] = True
    closest_object = _closest_seen(object_similarity, is_seen)
    closest_state = _closest_seen(state_similarity, is_seen.T).T
    return np.where(is_seen, np.inf, (closest_object + closest_state) / 2)


def keep_feasible(scorer: Scorer, similarities: tuple[Array, Array], held_out: HeldOut, protected: Array) -> Scorer:
    """Drop the pairs below the feasibility threshold that does best on held-out photos, and record that threshold.

    `similarities` are the cosines that `feasibility` takes. The `protected` pairs [n, 2] stay whatever their score, as
    the seen ones do. The threshold is chosen without this protection, or the held-out photos could never lose by a
    higher one.
    """
    if not len(held_out.labels) or held_out.sweep(scorer).metrics().reason:
        raise CzslError("The feasibility threshold is chosen on validation photos of both seen and unseen pairs.")

    def scores_of(scorer: Scorer) -> Array:
        table = feasibility(scorer.pairs[scorer.seen], *similarities)
        return table[scorer.pairs[:, 0], scorer.pairs[:, 1]]

    # Each fold has seen pairs of its own, and so feasibility scores of its own.
    parts = [(part, scores_of(part.scorer)) for part in held_out.parts(scorer)]

    def merit(threshold: float) -> float:
        sweeps = []
        for part, part_scores in parts:
            is_kept = part_scores >= threshold
            changes = None if part.changes is None else part.changes[:, is_kept]
            filtered = _filtered(part.scorer, is_kept, threshold)
            sweeps.append(filtered.sweep(held_out.queries[part.rows], held_out.labels[part.rows], changes=changes))
        return BiasSweep.joined(sweeps).metrics().merit

    unseen_scores = np.sort(np.concatenate([part_scores[~part.scorer.seen] for part, part_scores in parts]))
    ranks = (_SHARES * len(unseen_scores)).astype(int)
    thresholds = np.unique(unseen_scores[ranks]).tolist()
    best_threshold = max(thresholds, key=merit)  # a tie goes to the first, which drops the fewest pairs
    is_protected = scorer.vocabulary.locate(scorer.pairs, protected) >= 0
    return _filtered(scorer, (scores_of(scorer) >= best_threshold) | is_protected, best_threshold)


def _filtered(scorer: Scorer, is_kept: Array, threshold: float) -> Scorer:
    return dataclasses.replace(scorer.narrowed(scorer.pairs[is_kept]), feasibility=threshold)


def _closest_seen(similarity: Array, is_seen: Array) -> Array:
    """For each row of the mask [M, W], take each word's highest cosine [W, W] with the words set in that row."""
    return np.stack([similarity[:, row].max(axis=1, initial=-1) for row in is_seen])
