"""Calibrates the bias of words that were never trained, which trained words would otherwise outscore."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from czsl_core.vocabulary import Array, Vocabulary, union
from czsl_runtime.scoring import Scorer
from czsl_train.model import Model
from czsl_train.widening import untrained_twins

# With fewer validation photos of new words, trained words stand in for them.
_LEAST_PHOTOS = 30
# A larger world is sampled, and so are the photos.
_MOST_PAIRS, _MOST_PHOTOS = 2048, 2048
_BIASES = np.arange(-10, 20.01, 0.25)


@dataclass(frozen=True, eq=False)
class _Contest:
    """For each photo, the best pair with a new word against the best without: its lead, and which is right."""

    lead: Array
    new_is_right: Array
    old_is_right: Array

    @classmethod
    def of(cls, new: Array, new_pairs: Array, old: Array, old_pairs: Array, labels: Array) -> "_Contest":
        """From the scores `new` and `old` [N, C] of two sets of pairs [C, 2]."""
        return cls(
            lead=new.max(axis=1) - old.max(axis=1),
            new_is_right=(new_pairs[new.argmax(axis=1)] == labels).all(axis=1),
            old_is_right=(old_pairs[old.argmax(axis=1)] == labels).all(axis=1),
        )

    def right_answers(self) -> Array:
        """How many photos are right at each of the biases that are tried."""
        return np.where(self.lead + _BIASES[:, None] > 0, self.new_is_right, self.old_is_right).sum(axis=1)


def calibrate_new_words(
    model: Model, trained: Vocabulary, scorer: Scorer, queries: Array, labels: Array
) -> tuple[float, float]:
    """What a pair's score is to gain for a new state, and for a new object: whatever gets most photos right.

    `scorer` has its bias for unseen pairs already. `labels` [N, 2] are in its vocabulary, and `model` has the
    `untrained_twins` of the names in `trained`.
    """
    kept = np.random.default_rng(0).permutation(np.flatnonzero((labels >= 0).all(axis=1)))[:_MOST_PHOTOS]
    queries, labels = queries[kept], labels[kept]
    is_new = scorer.vocabulary.not_in(trained)
    biases = []
    for column in (0, 1):
        contests = []
        if is_new[column].any():
            contests = _from_photos(scorer, is_new[column], column, queries, labels)
            contests = contests or _from_twins(model, trained, scorer, column, queries, labels)
        biases.append(_best_bias(contests))
    return biases[0], biases[1]


def _from_photos(scorer: Scorer, is_new: Array, column: int, queries: Array, labels: Array) -> list[_Contest]:
    """If there are enough photos of the new words themselves."""
    shown = scorer.vocabulary.locate(labels, scorer.pairs) >= 0
    queries, labels = queries[shown], labels[shown]
    if is_new[labels[:, column]].sum() < _LEAST_PHOTOS:
        return []
    scorer = scorer.narrowed(_sampled(scorer.pairs, labels))
    scores, new = scorer.scores(queries) + scorer.offsets(), is_new[scorer.pairs[:, column]]
    if new.all():
        return []
    return [_Contest.of(scores[:, new], scorer.pairs[new], scores[:, ~new], scorer.pairs[~new], labels)]


def _from_twins(
    model: Model, trained: Vocabulary, scorer: Scorer, column: int, queries: Array, labels: Array
) -> list[_Contest]:
    """Each trained word in turn is replaced by its untrained twin, as if it had just been added."""
    labels, pairs = (trained.translated(indices, scorer.vocabulary) for indices in (labels, scorer.pairs))
    is_known = (labels >= 0).all(axis=1)
    queries, labels = queries[is_known], labels[is_known]
    pairs = _sampled(pairs[(pairs >= 0).all(axis=1)], np.concatenate([labels, model.task.seen_pairs]))
    twin_pairs = pairs.copy()
    twin_pairs[:, column] = model.vocabulary.translated(pairs, untrained_twins(trained))[:, column]
    # In log space a pair's score does not depend on the other candidates, but for a constant for each photo.
    both = dataclasses.replace(model.freeze(np.concatenate([pairs, twin_pairs])), bias=scorer.bias)
    own, twins = np.split(both.scores(queries) + both.offsets(), 2, axis=1)
    swaps = (pairs[:, column] == word for word in np.unique(labels[:, column]))
    return [_Contest.of(twins[:, new], pairs[new], own[:, ~new], pairs[~new], labels) for new in swaps if not new.all()]


def _sampled(pairs: Array, needed: Array) -> Array:
    return union(np.random.default_rng(0).permutation(pairs)[:_MOST_PAIRS], needed)


def _best_bias(contests: list[_Contest]) -> float:
    """The middle of the biases that do best, so that a plateau gives its centre."""
    if not contests:
        return 0.0
    right = np.sum([contest.right_answers() for contest in contests], axis=0)
    return float(np.median(_BIASES[right == right.max()]))
