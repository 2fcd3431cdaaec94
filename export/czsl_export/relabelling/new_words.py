"""Calibrates the bias of words that were never trained, which trained words would otherwise outscore."""

import numpy as np

from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.scoring.scorer import Scorer

# With fewer validation photos of new words, the bias is set on the other photos alone.
_LEAST_PHOTOS = 30


def calibrate_new_words(scorer: Scorer, trained: Vocabulary, queries: Array, labels: Array) -> tuple[float, float]:
    """What a pair's score is to gain for a new state, and for a new object.

    `scorer` has its bias for unseen pairs already. `queries` [N, Q, D] are those of validation photos, and their
    `labels` [N, 2] are in its vocabulary.
    """
    shown = scorer.vocabulary.locate(labels, scorer.pairs) >= 0
    new_states, new_objects = scorer.vocabulary.not_in(trained)
    return (
        _bias(scorer, 0, new_states, queries[shown], labels[shown]),
        _bias(scorer, 1, new_objects, queries[shown], labels[shown]),
    )


def _bias(scorer: Scorer, column: int, is_new_word: Array, queries: Array, labels: Array) -> float:
    """`column` is 0 for states and 1 for objects."""
    is_new_pair = is_new_word[scorer.pairs[:, column]]
    if not len(labels) or is_new_pair.all() or not is_new_pair.any():
        return 0.0
    old_scores, old_pairs = _best_among(scorer, ~is_new_pair, queries)
    new_scores, new_pairs = _best_among(scorer, is_new_pair, queries)
    gaps = old_scores - new_scores  # a photo is given a new word at any bias above its gap
    shows_new_word = is_new_word[labels[:, column]]
    if shows_new_word.sum() >= _LEAST_PHOTOS:
        gains = (new_pairs == labels).all(axis=1).astype(int) - (old_pairs == labels).all(axis=1)
        return _most_accurate(gaps, gains)
    if shows_new_word.all():
        return 0.0
    # A trained word is named wrongly now and then. A new word that never is would be too shy to be named rightly.
    errors = (old_pairs[:, column] != labels[:, column])[~shows_new_word].mean()
    share_of_words = is_new_word[np.unique(scorer.pairs[:, column])].mean()
    return float(np.quantile(gaps[~shows_new_word], errors * share_of_words))


def _best_among(scorer: Scorer, allowed: Array, queries: Array) -> tuple[Array, Array]:
    """Each photo's best score [N] and pair [N, 2], among the `allowed` [C] candidates."""
    scores, columns = scorer.rank(queries, 1, np.where(allowed, scorer.offsets(), -np.inf))
    return scores[:, 0], scorer.pairs[columns[:, 0]]


def _most_accurate(gaps: Array, gains: Array) -> float:
    """The bias that gets most photos right. `gains` [N] is 1 where a new word mends an answer, and -1 spoils it."""
    order = np.argsort(gaps)
    totals = np.concatenate([[0], np.cumsum(gains[order])])
    edges = np.concatenate([[gaps.min() - 1], gaps[order], [gaps.max() + 1]])
    best = np.flatnonzero(totals == totals.max())
    middle = best[len(best) // 2]
    return float(edges[middle] + edges[middle + 1]) / 2
