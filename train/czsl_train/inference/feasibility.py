"""Feasibility filtering: drops implausible pairs from the open world, by their word similarity to seen pairs."""

import dataclasses

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_runtime.scoring.scorer import Scorer

# Thresholds are tried that drop these shares of the unseen pairs.
_SHARES = np.arange(10) / 10


def feasibility(seen_pairs: Array, state_similarity: Array, object_similarity: Array) -> Array:
    """Score how plausible each pair is.

    The score is the mean of two cosines: from the pair's object to the closest object seen with its state, and from
    its state to the closest state seen with its object. Where there is none, that half is -1, the lowest cosine.

    Args:
        seen_pairs: [N, 2] state and object indices of the training pairs.
        state_similarity: [S, S] cosines between the states' word vectors.
        object_similarity: [O, O] the same for objects.

    Returns:
        [S, O] scores, which are infinite for the seen pairs.
    """
    is_seen = np.zeros((len(state_similarity), len(object_similarity)), dtype=bool)
    is_seen[seen_pairs[:, 0], seen_pairs[:, 1]] = True
    closest_object = _closest_seen(object_similarity, is_seen)
    closest_state = _closest_seen(state_similarity, is_seen.T).T
    return np.where(is_seen, np.inf, (closest_object + closest_state) / 2)


def keep_feasible(scorer: Scorer, table: Array, queries: Array, labels: Array) -> Scorer:
    """Drop the pairs below the feasibility threshold that does best on validation. Seen pairs always stay.

    Args:
        scorer: A scorer of all the pairs to choose from.
        table: [S, O] the scores that `feasibility` gives.
        queries: [N, Q, D] embeddings of the validation photos.
        labels: [N, 2] their state and object indices.

    Returns:
        A scorer of the remaining pairs, which records the threshold.

    Raises:
        CzslError: If the validation photos lack either seen or unseen pairs.
    """
    if not len(labels) or scorer.sweep(queries, labels).metrics().reason:
        raise CzslError("The feasibility threshold is chosen on validation photos of both seen and unseen pairs.")
    pair_scores = table[scorer.pairs[:, 0], scorer.pairs[:, 1]]

    def filtered(threshold: float) -> Scorer:
        kept_pairs = scorer.pairs[pair_scores >= threshold]
        return dataclasses.replace(scorer.narrowed(kept_pairs), feasibility=threshold)

    def merit(threshold: float) -> float:
        return filtered(threshold).sweep(queries, labels).metrics().merit

    unseen_scores = np.sort(pair_scores[~scorer.seen])
    ranks = (_SHARES * len(unseen_scores)).astype(int)
    thresholds = np.unique(unseen_scores[ranks]).tolist()
    best_threshold = max(thresholds, key=merit)  # a tie goes to the first, which drops the fewest pairs
    return filtered(best_threshold)


def _closest_seen(similarity: Array, is_seen: Array) -> Array:
    """For each row of the mask [M, W], take each word's highest cosine [W, W] with the words set in that row."""
    return np.stack([similarity[:, row].max(axis=1, initial=-1) for row in is_seen])
