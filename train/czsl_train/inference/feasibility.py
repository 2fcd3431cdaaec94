"""Drops implausible pairs from the open world, by word similarity to the seen ones."""

import dataclasses

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_runtime.scoring.scorer import Scorer

# The shares of unseen pairs that are tried as the share to drop.
_SHARES = np.arange(10) / 10


def feasibility(seen_pairs: Array, state_similarity: Array, object_similarity: Array) -> Array:
    """[S, O]: the mean of the closest other object seen with the state, and the closest other state seen with
    the object. Where there is none, that half is -1, the least a cosine can be.
    """
    is_seen = np.zeros((len(state_similarity), len(object_similarity)), dtype=bool)
    is_seen[seen_pairs[:, 0], seen_pairs[:, 1]] = True
    by_object = np.stack([object_similarity[:, row].max(axis=1, initial=-1) for row in is_seen])
    by_state = np.stack([state_similarity[:, column].max(axis=1, initial=-1) for column in is_seen.T], axis=1)
    return np.where(is_seen, np.inf, (by_object + by_state) / 2)


def keep_feasible(scorer: Scorer, table: Array, queries: Array, labels: Array) -> Scorer:
    """Keep the pairs at or above the threshold that does best on these validation queries. Seen pairs always stay."""
    values = table[scorer.pairs[:, 0], scorer.pairs[:, 1]]
    if not len(labels) or scorer.sweep(queries, labels).metrics().reason:
        raise CzslError("The feasibility threshold is chosen on validation photos of both seen and unseen pairs.")

    def filtered(threshold: float) -> Scorer:
        return dataclasses.replace(scorer.narrowed(scorer.pairs[values >= threshold]), feasibility=threshold)

    unseen = np.sort(values[~scorer.seen])
    thresholds = np.unique(unseen[(_SHARES * len(unseen)).astype(int)]).tolist()
    # Among equals, the first drops the least.
    return filtered(max(thresholds, key=lambda t: filtered(t).sweep(queries, labels).metrics().merit))
