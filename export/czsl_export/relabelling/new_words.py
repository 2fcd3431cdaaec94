"""Warns of words that were never trained, and calibrates their bias, as trained words would outscore them."""

import numpy as np

from czsl_core.log import log
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.calibration import HeldOut
from czsl_runtime.scoring.scorer import Scorer

# With fewer validation photos of new words, the bias is set on the other photos alone.
_MIN_PHOTOS_OF_NEW_WORDS = 30
_MAX_NAMES_SHOWN = 20
# The columns of a pair.
_STATE = 0
_OBJECT = 1


def warn_of_new_words(new_words: Vocabulary, understands_new_words: bool) -> None:
    """Log a warning that lists any untrained states, and one that lists any untrained objects."""
    advice = "evaluate on photos of them before you rely on them"
    if not understands_new_words:
        advice = "train with photos of them: without an image-text backbone, such words are rarely predicted correctly"
    for kind, names in (("states", new_words.states), ("objects", new_words.objects)):
        if not names:
            continue
        shown = ", ".join(names[:_MAX_NAMES_SHOWN])
        if len(names) > _MAX_NAMES_SHOWN:
            shown += f", ... ({len(names)})"
        log.warning(
            "These %s were not trained, and have only the text encoder's embedding of their names: %s. "
            "Check their spelling, and %s.",
            kind,
            shown,
            advice,
        )


def calibrate_new_words(scorer: Scorer, trained: Vocabulary, held_out: HeldOut) -> tuple[float, float]:
    """Choose what a pair's score gains for a new state and for a new object, so that they compete with trained ones.

    The scorer's unseen bias must be calibrated already, and `held_out` must be labelled in its vocabulary.
    """
    held_out = held_out.where(scorer.vocabulary.locate(held_out.labels, scorer.pairs) >= 0)
    is_new_state, is_new_object = scorer.vocabulary.not_in(trained)
    state_bias = _word_bias(scorer, _STATE, is_new_state, held_out)
    object_bias = _word_bias(scorer, _OBJECT, is_new_object, held_out)
    return state_bias, object_bias


def _word_bias(scorer: Scorer, column: int, is_new_word: Array, held_out: HeldOut) -> float:
    """Choose the bias of new states or of new objects, as `column` says."""
    labels = held_out.labels
    is_new_pair = is_new_word[scorer.pairs[:, column]]
    if not len(labels) or is_new_pair.all() or not is_new_pair.any():
        return 0.0
    old_scores, old_pairs = _best_among(scorer, ~is_new_pair, held_out)
    new_scores, new_pairs = _best_among(scorer, is_new_pair, held_out)
    gaps = old_scores - new_scores  # a new word is predicted for a photo at any bias above its gap

    shows_new_word = is_new_word[labels[:, column]]
    if shows_new_word.sum() >= _MIN_PHOTOS_OF_NEW_WORDS:
        new_is_correct = (new_pairs == labels).all(axis=1)
        old_is_correct = (old_pairs == labels).all(axis=1)
        return _most_accurate_bias(gaps, gains=new_is_correct.astype(int) - old_is_correct)
    if shows_new_word.all():
        return 0.0

    # A trained word is a false positive now and then. A new word that never is would rarely be predicted at all.
    is_wrong = old_pairs[:, column] != labels[:, column]
    error_rate = is_wrong[~shows_new_word].mean()
    share_of_new_words = is_new_word[np.unique(scorer.pairs[:, column])].mean()
    return float(np.quantile(gaps[~shows_new_word], error_rate * share_of_new_words))


def _best_among(scorer: Scorer, allowed: Array, held_out: HeldOut) -> tuple[Array, Array]:
    """Find each photo's best score [N] and pair [N, 2], among the `allowed` [C] candidate pairs."""
    scores, columns = held_out.rank(scorer, 1, allowed)
    return scores[:, 0], scorer.pairs[columns[:, 0]]


def _most_accurate_bias(gaps: Array, gains: Array) -> float:
    """Maximise accuracy. `gains` [N] is 1 where a new word corrects a prediction, and -1 where it spoils one."""
    order = np.argsort(gaps)
    # Any bias between edges[i] and edges[i + 1] gains totals[i] photos.
    totals = np.concatenate([[0], np.cumsum(gains[order])])
    edges = np.concatenate([[gaps.min() - 1], gaps[order], [gaps.max() + 1]])
    best = np.flatnonzero(totals == totals.max())
    middle = best[len(best) // 2]
    return float(edges[middle] + edges[middle + 1]) / 2
