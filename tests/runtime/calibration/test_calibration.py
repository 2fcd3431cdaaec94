"""The operating point, on a model whose image embeddings are its scores."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from czsl_core import CzslError
from czsl_core.options import Goal
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.calibration import Folds, HeldOut, calibrate, warn_of_weak_points
from czsl_runtime.calibration.distance import distance_slack, fit_distance, relative_distances
from czsl_runtime.calibration.operating_point import check_recall_photos
from czsl_runtime.calibration.rejection import fit_background
from czsl_runtime.scoring.rejection import Rejection
from czsl_runtime.scoring.scorer import Fusion, Scorer

VOCABULARY = Vocabulary(("fresh", "rotten"), tuple("abcdef"))
PAIRS = VOCABULARY.all_pairs()
SEEN = np.arange(12) % 3 > 0
SCORER = Scorer(Fusion("log", 1, primitives=False), VOCABULARY, PAIRS, SEEN, {"pairs": np.eye(12, dtype=np.float32)})


def photos(count=1200, seed=0):
    """Unseen pairs score too low, and so do rotten ones."""
    truth = np.arange(count) % 12
    noise = np.random.default_rng(seed).normal(size=(count, 12))
    scores = 3 * np.eye(12)[truth] + noise + 1.5 * SEEN - 0.5 * PAIRS[:, 0]
    return HeldOut.of(scores[:, None].astype(np.float32), PAIRS[truth])


def top_pairs(scorer, held_out):
    return PAIRS[scorer.rank(held_out.queries, 1)[1][:, 0]]


def test_the_unseen_share_chooses_the_bias_that_is_best_for_that_mix():
    points = {share: calibrate(SCORER, photos(), Goal(share))[1].validation for share in (0.05, 0.5, 0.95)}
    assert points[0.05].bias < points[0.5].bias < points[0.95].bias
    for share in points:
        accuracies = {other: (1 - share) * point.seen + share * point.unseen for other, point in points.items()}
        assert max(accuracies, key=accuracies.get) == share
    assert calibrate(SCORER, photos(), Goal(bias=-2.0))[0].bias == -2


def test_the_confidence_is_calibrated_for_that_mix_too():
    scorer, _ = calibrate(SCORER, photos(6000), Goal(unseen_share=0.0))
    fresh = photos(6000, seed=1)
    fresh = fresh.where(fresh.is_seen(scorer))
    confidences = scorer.confidences(scorer.rank(fresh.queries, 12)[0], None)[:, 0]
    assert confidences.mean() == pytest.approx((top_pairs(scorer, fresh) == fresh.labels).all(axis=1).mean(), abs=0.02)


def test_a_required_recall_holds_on_fresh_photos_and_its_false_alarms_are_reported():
    scorer, calibration = calibrate(SCORER, photos(), Goal(recall={"Rotten": 0.95}))
    fresh = photos(12000, seed=1)
    is_rotten = fresh.labels[:, 0] == 1
    assert top_pairs(calibrate(SCORER, photos())[0], fresh)[is_rotten, 0].mean() < 0.9

    flagged = top_pairs(scorer, fresh)[:, 0]
    (result,) = calibration.recalls
    assert 0.95 <= flagged[is_rotten].mean() < 0.99
    assert result.false_alarms == pytest.approx(flagged[~is_rotten].mean(), abs=0.05)
    assert np.array_equal(calibration.applied_to(SCORER).offsets(), scorer.offsets())
    assert calibrate(scorer, photos())[0].state_offsets is None


def test_a_recall_that_is_already_met_costs_nothing():
    assert calibrate(SCORER, photos(), Goal(recall={"fresh": 0.5}))[1].recalls[0].offset == 0


def test_a_recall_from_few_photos_is_refused_and_one_from_few_pairs_is_warned_of(caplog):
    scorer, calibration = calibrate(SCORER, photos(48), Goal(recall={"rotten": 0.95}))
    with pytest.raises(CzslError, match="takes 60 held-out photos of it, and there are 24"):
        check_recall_photos(calibration)
    warn_of_weak_points(scorer, calibration)
    assert "set on 2 unseen pairs" in caplog.text
    assert "can reject nothing" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recall": {"fresh": 0.99, "rotten": 0.99}}, "cannot give fresh and rotten these recalls at once"),
        ({"recall": {"mouldy": 0.9}}, "knows no state 'mouldy'"),
        ({"recall": {"rotten": 95}}, "between 0 and 1"),
        ({"unseen_share": float("nan")}, "from 0 to 1"),
        ({"bias": float("inf")}, "from -1000 to 1000"),
        ({"bias": 1, "unseen_share": 0.1}, "rules out --bias"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused(arguments, message):
    with pytest.raises(CzslError, match=message):
        calibrate(SCORER, photos(240), Goal(**arguments))


def test_poor_fit_and_background_each_reject_what_the_other_misses():
    relevant = photos()
    fits_nothing = relevant.queries - 4
    fits_too_well = relevant.queries + 4
    scorer = dataclasses.replace(
        SCORER, rejection=Rejection(background=fit_background(relevant.queries, fits_too_well))
    )
    scorer, calibration = calibrate(scorer, relevant, Goal(reject_poor_fit=True))

    def rejected(queries):
        return np.mean(calibration.rejection.relevance(scorer.rank(queries, 1)[0], queries) < 0.5)

    assert rejected(photos(seed=1).queries) < 0.04
    assert rejected(fits_nothing) > 0.9
    assert rejected(fits_too_well) > 0.9
    assert fit_background(relevant.queries, photos(seed=1).queries) is None


def test_a_background_fitted_on_few_wide_embeddings_spares_new_photos():
    random = np.random.default_rng(0)
    relevant, new, same, other = random.normal(size=(4, 60, 1, 300))
    background = fit_background(np.repeat(relevant, 2, axis=0), other + 0.5)
    assert (background.gate.of(new[:, 0] @ background.vector) > 0.5).mean() > 0.95
    assert fit_background(np.repeat(relevant, 2, axis=0), same) is None


def test_a_trained_photo_is_scored_as_each_fold_that_held_it_out_did():
    is_seen = np.ones((2, 2, 6), dtype=bool)
    is_seen[0, 0, 0] = False
    changes = np.zeros((3, 2, 6), np.float16)
    changes[:, 1, 3:] = 5 * np.eye(3)
    is_held_out = np.array([[True, False, False], [True, True, False]])
    folds = Folds(VOCABULARY, np.array([10, 11, 12]), np.zeros(3, dtype=bool), is_held_out, is_seen, changes)
    queries = np.eye(12, dtype=np.float32)[[0, 0, 0, 0], None]
    held_out = HeldOut.of(queries, PAIRS[[0, 0, 0, 0]], folds, np.array([11, 99, 12, 10]))

    assert held_out.photos.tolist() == [1, 3, 0, 3]  # 99 is new, and every fold trained on 12
    scorer = dataclasses.replace(SCORER, seen=np.ones(12, dtype=bool))
    assert held_out.rank(scorer, 1)[1].ravel().tolist() == [0, 9, 11, 10]
    assert held_out.is_seen(scorer).tolist() == [True, False, True, True]
    assert held_out.as_deployed(scorer).fold.tolist() == [-1, 1, 1]


def test_the_distance_allows_for_a_model_that_drew_its_training_photos_together():
    random = np.random.default_rng(0)
    labels = np.indices((2, 100)).reshape(2, -1).T % [2, 5]
    trained, held_out, new, far = (4 + spread * random.normal(size=(200, 1, 16)) for spread in (0.5, 1, 1, 3))
    in_sample = HeldOut.of(trained, labels)
    slack = distance_slack(relative_distances(in_sample, held_out), np.arange(200) < 100)

    def rejected(photos, queries):
        return (Rejection(distance=fit_distance(photos)).relevance(np.zeros((200, 1)), queries) < 0.5).mean()

    with_folds = dataclasses.replace(in_sample, folds=SimpleNamespace(distance_slack=slack))
    assert rejected(in_sample, new) > 0.5
    assert rejected(with_folds, new) < 0.08 < 0.9 < rejected(with_folds, far)
