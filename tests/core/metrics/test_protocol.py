import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from czsl_core import CzslError
from czsl_core.metrics import BiasSweep, evaluate_scores


def random_case(seed, images=60):
    random = np.random.default_rng(seed)
    pairs = np.array([(s, o) for s in range(3) for o in range(4)])
    seen = random.permutation(12) < random.integers(3, 10)
    truth = np.concatenate([np.arange(12), random.integers(0, 12, images - 12)])
    scores = random.normal(size=(images, 12))
    scores[np.arange(images), truth] += 1.5
    return scores, truth, pairs, seen


def accuracies(scores, truth, seen, bias, k=1):
    """Seen and unseen accuracy, by sorting everything."""
    top_k = np.argsort(-(scores + bias * ~seen), axis=1)[:, :k]
    right = (top_k == truth[:, None]).any(axis=1)
    return right[seen[truth]].mean(), right[~seen[truth]].mean()


def test_equals_the_reference_evaluator(shared_data):
    compared = 0
    for name, by_k in json.loads((shared_data / "metrics" / "expected.json").read_text()).items():
        case = np.load(shared_data / "metrics" / f"{name}.npz")
        for top, values in by_k.items():
            metrics = evaluate_scores(case["scores"], case["truth"], case["pairs"], case["seen"], top_k=int(top[-1]))
            assert {key: getattr(metrics, key) for key in values} == pytest.approx(values, abs=1e-5)
            compared += len(values)
    assert compared == 48


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10_000), st.integers(1, 3))
def test_equals_the_protocol_spelt_out(seed, k):
    scores, truth, pairs, seen = random_case(seed)
    gaps = []
    for row, true in zip(scores, truth, strict=True):
        top_k_at_last_bias = np.argsort(-(row + 1000 * ~seen))[:k]
        if not seen[true] and true in top_k_at_last_bias:
            kth_seen_score = np.sort(row[seen])[-k]
            gaps.append(kth_seen_score - row[true] - 1e-4)
    step = max(len(gaps) // 20, 1)
    biases = [*sorted(gaps)[::step], 1000]
    points = [accuracies(scores, truth, seen, bias, k) for bias in biases]
    area = 0
    for (seen_before, unseen_before), (seen_after, unseen_after) in itertools.pairwise(points):
        area += (unseen_after - unseen_before) * (seen_before + seen_after) / 2

    metrics = evaluate_scores(scores, truth, pairs, seen, top_k=k)
    assert metrics.auc == pytest.approx(area)
    assert metrics.best_hm == pytest.approx(max(2 * s * u / (s + u) if s + u else 0 for s, u in points))
    assert (metrics.best_seen, metrics.best_unseen) == pytest.approx(np.max(points, axis=0))


@pytest.mark.parametrize("seed", range(3))
def test_exact_area_and_best_bias_match_a_fine_sweep(seed):
    scores, truth, pairs, seen = random_case(seed)
    scores = scores.round(2) + np.arange(12) * 1e-4 * ~seen
    fine = np.array([accuracies(scores, truth, seen, bias) for bias in np.arange(-8, 8, 0.002) + 0.00155])
    sweep = BiasSweep(pairs, seen)
    sweep.add(scores, truth)
    assert sweep.metrics().exact_auc == pytest.approx((np.diff(fine[:, 1]) * fine[1:, 0]).sum(), abs=5e-3)
    best = sweep.curve().at(sweep.curve().best_bias())
    assert (best.seen, best.unseen) == pytest.approx(accuracies(scores, truth, seen, best.bias))
    assert best.hm >= (2 * fine.prod(axis=1) / fine.sum(axis=1)).max() - 1e-12


def test_batches_give_the_result_of_the_whole():
    scores, truth, pairs, seen = random_case(0)
    sweep = BiasSweep(pairs, seen, max_k=3)
    for start in range(0, 60, 7):
        sweep.add(scores[start : start + 7], truth[start : start + 7])
    for k in (1, 2, 3):
        assert sweep.metrics(k) == evaluate_scores(scores, truth, pairs, seen, top_k=k)


def test_tiny_probabilities_survive_the_bias():
    scores = np.array([[1, 1e-9, 2e-9], [1, 0, 0]], dtype=np.float32)
    assert evaluate_scores(scores, [2, 0], [[0, 0], [0, 1], [1, 0]], [True, False, False]).best_unseen == 1


def test_constant_scores_earn_no_more_than_chance():
    _, truth, pairs, seen = random_case(1)
    assert evaluate_scores(np.zeros((12, 12)), truth[:12], pairs, seen).best_unseen == 1 / (~seen).sum()


def test_without_unseen_photos_auc_is_null_with_the_reason():
    scores, truth, pairs, seen = random_case(0)
    metrics = evaluate_scores(scores[seen[truth]], truth[seen[truth]], pairs, seen)
    assert (metrics.auc, metrics.best_hm, metrics.best_unseen) == (None, None, None)
    assert "no photos of unseen pairs" in metrics.reason


def test_bad_input_is_refused():
    scores, truth, pairs, seen = random_case(0)
    with pytest.raises(CzslError, match=r"\[N, 12\]"):
        evaluate_scores(scores.T, truth, pairs, seen)
    with pytest.raises(CzslError, match="column indices"):
        evaluate_scores(scores, truth - 1, pairs, seen)
    scores[5, 7] = np.nan
    with pytest.raises(CzslError, match="NaN"):
        evaluate_scores(scores, truth, pairs, seen)


def test_the_interval_of_the_auc_holds_that_of_fresh_samples():
    _, _, pairs, seen = random_case(0)

    def sample(seed):
        sweep = BiasSweep(pairs, seen)
        scores, truth, _, _ = random_case(seed, images=400)
        sweep.add(scores, truth)
        return sweep

    low, high = sample(0).intervals()["exact_auc"]
    fresh_aucs = np.array([sample(seed).metrics().exact_auc for seed in range(100)])
    assert np.mean((low < fresh_aucs) & (fresh_aucs < high)) >= 0.9
    assert high - low < 10 * np.std(fresh_aucs)


def test_the_exact_auc_never_falls_with_k_although_the_published_one_can():
    pairs, seen = [(0, 0), (1, 1), (0, 1), (1, 0)], [True, True, False, False]
    falls = []
    for seed in range(50):
        random = np.random.default_rng(seed)
        truth = np.arange(40) % 4
        scores = random.normal(size=(40, 4)) + 2 * np.eye(4)[truth]
        by_k = [evaluate_scores(scores, truth, pairs, seen, k) for k in (1, 2, 3)]
        assert by_k[0].exact_auc <= by_k[1].exact_auc <= by_k[2].exact_auc
        falls.append(by_k[2].auc < by_k[1].auc)
    assert any(falls)  # its grid of biases is made of gaps to the k-th seen pair, and here there is no third
