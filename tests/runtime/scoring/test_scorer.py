import math

import numpy as np
import pytest

from czsl_core import CzslError
from czsl_runtime.calibration import HeldOut, calibrate
from tests.support.scorers import FUSIONS, random_queries, random_scorer


def softmax(values):
    return [math.exp(v) / sum(math.exp(w) for w in values) for v in values]


def eq21(query, matrix):
    sums = [sum(math.exp(query @ vector) for vector in groups) for groups in matrix]
    return [total / sum(sums) for total in sums]


def test_eq_20_to_22_as_printed():
    scorer = random_scorer(FUSIONS["probability"])
    queries = random_queries(scorer)
    text = scorer.matrices
    for (base, pair, state, obj), scores in zip(queries, scorer.scores(queries), strict=True):
        p_base = softmax([base @ vector for vector in text["pairs"]])
        p_pair = softmax([pair @ vector for vector in text["pairs"]])
        p_state = eq21(state, text["states"])
        p_object = eq21(obj, text["objects"])
        expected = [p_base[c] + p_pair[c] + p_state[s] * p_object[o] for c, (s, o) in enumerate(scorer.pairs)]
        assert scores == pytest.approx(expected, rel=1e-4)


def test_log_space_is_the_sum_of_log_probabilities_up_to_a_constant():
    scorer = random_scorer(FUSIONS["log"])
    (pair, state, obj) = random_queries(scorer)[0]
    text = scorer.matrices
    p_pair = softmax(text["pairs"] @ pair)
    p_state = eq21(state, text["states"])
    p_object = eq21(obj, text["objects"])
    expected = [math.log(p_pair[c] * p_state[s] * p_object[o]) for c, (s, o) in enumerate(scorer.pairs)]
    assert np.ptp(scorer.scores(random_queries(scorer))[0] - expected) < 1e-4


def test_the_bias_goes_to_unseen_pairs_only():
    scorer = random_scorer(FUSIONS["pairs"], bias=100)
    queries = random_queries(scorer)
    scores, columns = scorer.rank(queries, 1000)
    unseen = int((~scorer.seen).sum())
    assert not scorer.seen[columns[:, :unseen]].any()
    plain = np.take_along_axis(scorer.scores(queries), columns, axis=1)
    assert np.allclose(scores - plain, [100] * unseen + [0] * int(scorer.seen.sum()))


def test_narrowing_normalises_over_the_new_candidates():
    scorer = random_scorer(FUSIONS["two softmaxes"])
    narrow = scorer.narrowed(scorer.pairs[[1, 4, 7]])
    assert np.allclose(narrow.scores(random_queries(scorer)).sum(axis=1), 2)
    with pytest.raises(CzslError, match="do not include 's0 o0'"):
        narrow.narrowed(scorer.pairs)


def test_calibration_without_unseen_photos_says_why():
    scorer = random_scorer(FUSIONS["log"], bias=3)
    calibrated, calibration = calibrate(scorer, HeldOut.of(random_queries(scorer), scorer.pairs[scorer.seen][:5]))
    assert calibrated.bias == 0
    assert "unseen" in calibration.uncalibrated
