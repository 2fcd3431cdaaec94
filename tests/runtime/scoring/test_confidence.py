import numpy as np
import pytest

from czsl_core import CzslError
from czsl_core.metrics.reliability import calibration_error
from czsl_runtime import Predictor
from czsl_runtime.calibration import HeldOut, calibrate
from czsl_runtime.calibration.confidence import fit_confidence
from czsl_runtime.scoring.confidence import Confidence, likeliest
from tests.support.scorers import FUSIONS, random_queries, random_scorer


def drawn(truth, count, seed):
    """Sorted scores, and outcomes drawn from the confidences that `truth` gives them."""
    random = np.random.default_rng(seed)
    scores = -np.sort(-random.normal(20, 6, (count, 16)) - random.normal(0, 4, (count, 1)))
    outcomes = (random.random((count, 1)) > truth.of(scores).cumsum(axis=1)).sum(axis=1)
    return scores, outcomes[:, None] == np.arange(16)


@pytest.mark.parametrize("truth", [Confidence(0.4, 11.0), Confidence(2.0, 5.0, floor=15.0, margin=0.1)])
def test_the_fit_finds_the_truth_and_is_calibrated_on_other_photos(truth):
    floors = [0.0, 15.0] if truth.floor else []
    fitted = fit_confidence(*drawn(truth, 8000, seed=0), floors)
    scores, hits = drawn(truth, 8000, seed=1)
    assert (fitted.scale, fitted.rest) == pytest.approx((truth.scale, truth.rest), rel=0.06)
    assert fitted.floor == truth.floor
    assert fitted.margin == truth.margin
    assert calibration_error(fitted.of(scores)[:, 0], hits[:, 0]) < 0.02
    assert calibration_error(Confidence(1.0, 0.0).of(scores)[:, 0], hits[:, 0]) > 0.2


def test_calibration_error_by_hand():
    assert calibration_error(np.array([0.95, 1.0, 0.25, 0.25]), np.array([1, 0, 1, 0])) == pytest.approx(0.3625)


def test_few_easy_photos_do_not_give_certainty():
    scores = np.tile([9.0, 1.0, 0.0], (8, 1))
    hits = np.tile([True, False, False], (8, 1))
    assert 0.85 < fit_confidence(scores, hits).of(scores)[0, 0] < 0.95


def test_misleading_scores_do_not_reverse_the_ranking():
    scores = np.tile([2.0, 1.0, 0.0], (50, 1))
    hits = np.tile([False, False, True], (50, 1))
    assert fit_confidence(scores, hits).of(scores)[0] == pytest.approx([1 / 3] * 3, abs=0.01)


def test_low_scores_all_round_give_low_confidence():
    high, low = Confidence(1.0, 5.0).of(np.array([[1000.0, 995.0], [0.0, -5.0]]))[:, 0]
    assert (high, low) == pytest.approx((0.993, 0.007), abs=1e-3)


def test_photos_of_no_candidate_get_low_confidence():
    random = np.random.default_rng(0)
    hits = np.tile([True, False], (200, 1))
    gaps = np.array([0, 4])
    own = random.normal(10, 1, (200, 1)) - gaps
    others = random.normal(6, 1, (5000, 1)) - gaps
    without = fit_confidence(own, hits)
    with_others = fit_confidence(own, hits, others=others)
    assert with_others.of(others)[:, 0].mean() < 0.2 < 0.5 < without.of(others)[:, 0].mean()
    assert with_others.of(own)[:, 0].mean() > 0.95


def test_the_likeliest_state_need_not_be_the_top_pairs():
    assert likeliest([0.4, 0.3, 0.2], [7, 2, 2]) == pytest.approx((2, 0.5))


@pytest.mark.parametrize("fusion", FUSIONS)
def test_every_fusion_is_calibrated_along_with_its_bias(fusion):
    scorer = random_scorer(FUSIONS[fusion], bias=0)
    queries = random_queries(scorer, 4000)
    random = np.random.default_rng(0)
    scores = scorer.scores(queries)
    logits = scores / 2 if scorer.fusion.space == "log" else np.log(scores)
    labels = scorer.pairs[(logits + random.gumbel(size=scores.shape)).argmax(axis=1)]
    scorer, calibration = calibrate(scorer, HeldOut.of(queries[:2000], labels[:2000]))
    best, columns = scorer.rank(queries[2000:], 16)
    right = (scorer.pairs[columns[:, 0]] == labels[2000:]).all(axis=1)
    assert max(calibration.errors.pair, calibration_error(scorer.confidence.of(best)[:, 0], right)) < 0.05


def test_answers_carry_confidences_that_do_not_depend_on_top_k(confident_bundle, pictures):
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        for one, listed, every in zip(*(predictor.predict(pictures, k) for k in (1, 16, 36)), strict=True):
            confidences = [pair.confidence for pair in every]
            assert confidences == sorted(confidences, reverse=True)
            assert 0 < sum(confidences) <= 1 + 1e-9
            assert one[0].confidence == pytest.approx(confidences[0], abs=1e-5)
            for kind in ("state", "object"):
                names = {getattr(pair, kind) for pair in listed}
                totals = {n: sum(pair.confidence for pair in listed if getattr(pair, kind) == n) for n in names}
                alone = getattr(one, kind)
                assert totals[alone.name] == pytest.approx(max(totals.values())) == alone.confidence


def test_unsure_is_below_the_minimum_confidence(confident_bundle, pictures):
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        plain = predictor.predict(pictures)
        middle = sorted(answer[0].confidence for answer in plain)[18]
        answers = predictor.predict(pictures, min_confidence=middle)
        with pytest.raises(CzslError, match="from 0 to 1"):
            predictor.predict(pictures, min_confidence=50)
    assert answers == plain
    assert not any(answer.unsure for answer in plain)
    assert [answer.unsure for answer in answers] == [answer[0].confidence < middle for answer in plain]


def test_an_uncalibrated_bundle_makes_up_no_confidence(stored_bundle, pictures):
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        (answer,) = predictor.predict(pictures[:1])
        with pytest.raises(CzslError, match="no calibrated confidence"):
            predictor.predict(pictures, min_confidence=0.5)
    assert answer[0].confidence is None
    assert answer.state.confidence is None
    assert answer.state.name == answer[0].state
