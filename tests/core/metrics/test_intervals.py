import numpy as np
import pytest

from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.metrics.intervals import interval_over_pairs, sign_test, student_t
from czsl_core.metrics.protocol import pair_draws

PHOTOS_PER_PAIR = 50


def test_the_interval_holds_the_accuracy_on_other_pairs_that_differ_widely():
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), PHOTOS_PER_PAIR)[:, None].repeat(2, axis=1)
    draws = np.array(list(pair_draws(labels, np.zeros(len(labels), dtype=bool))))

    def outcomes():
        return random.random(len(labels)) < np.repeat(random.beta(4, 1.5, 4), PHOTOS_PER_PAIR)

    held = []
    widths = []
    for _ in range(200):
        correct = outcomes()
        low, high = interval_over_pairs(correct.mean(), correct[draws].mean(axis=1), len(correct), 4)
        held.append(low <= outcomes().mean() <= high)
        widths.append(high - low)
    assert np.mean(held) >= 0.92
    assert np.median(widths) < 0.75


def test_one_pair_says_nothing_and_a_perfect_score_is_not_certain():
    assert interval_over_pairs(0.9, np.full(10, 0.9), 100, 1) == (0, 1)
    low, high = interval_over_pairs(1.0, np.ones(10), 100, 3)
    assert low < 0.9
    assert high == pytest.approx(1)


def test_the_sign_test_counts_coin_flips():
    assert sign_test(losses=5, gains=0) == 1 / 32
    assert sign_test(losses=3, gains=1) == 5 / 16
    assert sign_test(losses=0, gains=0) == 1
    assert sign_test(losses=600, gains=600) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("degrees", "tabulated"), [(1, 12.706), (2, 4.303), (3, 3.182), (27, 2.052)])
def test_students_t(degrees, tabulated):
    assert student_t(degrees) == pytest.approx(tabulated, abs=0.01)


def test_a_drops_interval_holds_the_true_drop_though_three_pairs_lose_unequally():
    random = np.random.default_rng(0)
    pairs = np.column_stack([np.arange(4), np.arange(4)])
    truth = np.repeat(np.arange(1, 4), PHOTOS_PER_PAIR)

    def sweep(is_right):
        result = BiasSweep(pairs, np.arange(4) == 0)
        result.add(np.eye(4)[np.where(is_right, truth, 0)], truth)
        return result

    held = []
    for _ in range(40):
        is_kept = random.random(len(truth)) > np.repeat(random.beta(2, 6, 3), PHOTOS_PER_PAIR)
        drop = AucDrop.between(sweep(True), sweep(is_kept))
        held.append(drop.low <= 0.25 <= drop.high)
    assert np.mean(held) >= 0.95
