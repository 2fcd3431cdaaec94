import dataclasses
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from czsl_core.data.dataset import Split
from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.options import Budget
from czsl_core.vocabulary import Vocabulary
from czsl_export.parity import Answers, Photos, check_parity, measure_parity
from czsl_export.search.candidates import Candidate
from czsl_export.search.estimates import expected_drop, soft_merit
from czsl_export.search.measure import CandidateMeasurer, Measurement
from czsl_export.search.pareto_plot import pareto_front
from czsl_runtime.calibration import HeldOut
from czsl_runtime.manifest import Optimized
from czsl_runtime.scoring.confidence import Confidence
from czsl_runtime.scoring.scorer import Fusion, Scorer

VOCABULARY = Vocabulary(("fresh", "rotten"), ("apple", "pear"))
PAIRS = VOCABULARY.all_pairs()
TRUTH = np.arange(400) % 4
PHOTOS = Photos("", (), Split((), PAIRS[TRUTH], PAIRS))
MEASURED_ONLY = {"world": "closed", "uses_expected_drop": False}


def sweep_and_top_pairs(wrong, seen=(True, False, True, False)):
    """The `wrong` photos get the other state, so surely that no bias mends it."""
    top = TRUTH.copy()
    top[wrong] ^= 2
    sweep = BiasSweep(PAIRS, seen)
    sweep.add(np.eye(4)[top], TRUTH)
    return sweep, PAIRS[top]


def sweep_of_many_pairs(wrong):
    """Like `sweep_and_top_pairs`, with enough unseen pairs for a narrow interval: the odd ones of 40."""
    pairs = np.indices((2, 20)).reshape(2, -1).T
    truth = np.arange(400) % 40
    top = truth.copy()
    top[wrong] ^= 2
    sweep = BiasSweep(pairs, np.arange(40) % 2 == 0)
    sweep.add(np.eye(40)[top], truth)
    return sweep


def optimized(auc_drop=0.0, **more):
    return SimpleNamespace(optimized=Optimized("", "", 0.01, auc_drop, 1.0, **{"world": "closed", **more}))


def trials_of(folder, budget, **candidates):
    measurer = CandidateMeasurer(PHOTOS, dataclasses.replace(budget, **MEASURED_ONLY), "onnx-cpu", None, 1)
    bundle = SimpleNamespace(folder=folder, scorer=SimpleNamespace(vocabulary=VOCABULARY))
    for speed, (name, wrong) in enumerate(candidates.items(), start=1):
        sweep, top = sweep_and_top_pairs(wrong)
        candidate = Candidate(name, "", milder=tuple(measurer.measurements))
        measurer.measurements[name] = Measurement(
            candidate, bundle, Answers("", None, None, top), None, sweep, 1 / speed, speed
        )
    return {trial.name: trial for trial in measurer.trials()}


def test_a_candidate_that_beats_a_milder_one_is_not_believed(tmp_path):
    trials = trials_of(tmp_path, Budget(1), run=[], half=range(8), quarter=[0])
    assert [trial.refused for trial in trials.values()] == [None, "over budget", "may be lucky"]
    assert trials["quarter"].drop.value == pytest.approx(0.005)
    assert trials["quarter"].guarded_drop == pytest.approx((0.005 + trials["half"].drop.value) / 2)
    assert [trial.name for trial in pareto_front(list(trials.values()))] == ["quarter", "run"]
    assert trials_of(tmp_path, Budget(1), run=[], quarter=[0])["quarter"].refused is None


def test_confidence_refuses_a_tie_that_other_photos_could_break(tmp_path):
    models = {"run": range(20), "other": range(20, 40)}
    assert trials_of(tmp_path, Budget(1), **models)["other"].refused is None
    assert trials_of(tmp_path, Budget(1, confidence=0.9), **models)["other"].refused == "may be lucky"


def test_a_states_recall_is_bounded_though_the_auc_holds(tmp_path):
    models = {"run": [0, 4, 8, 12], "other": [2, 6, 10, 14]}
    trial = trials_of(tmp_path, Budget(1, {"Rotten": 1.5}), **models)["other"]
    assert trial.drop.value == 0
    assert trial.refused == "loses recall of Rotten"
    assert trial.recall_drop["Rotten"] == pytest.approx(0.02)
    assert trials_of(tmp_path, Budget(1, {"Rotten": 2}), **models)["other"].refused is None


def test_pairing_cancels_the_mistakes_that_two_models_share():
    reference = sweep_of_many_pairs(range(80))
    shared = AucDrop.between(reference, sweep_of_many_pairs(range(88)))
    apart = AucDrop.between(reference, sweep_of_many_pairs(range(80, 168)))
    assert shared.value == pytest.approx(apart.value)
    assert 0 <= shared.low < shared.value < shared.high
    assert apart.high - apart.low > 3 * (shared.high - shared.low)


def test_without_unseen_photos_the_drop_is_in_accuracy():
    perfect, _ = sweep_and_top_pairs([], seen=[True] * 4)
    worse, _ = sweep_and_top_pairs(range(20), seen=[True] * 4)
    assert AucDrop.between(perfect, worse).value == pytest.approx(0.05)


@pytest.mark.parametrize("seen", [[True] * 4, [True, False, True, False]])
@pytest.mark.parametrize(("wrong", "passes"), [(1, True), (6, False)])
def test_an_optimized_bundle_fails_where_its_measured_loss_is_over_budget(seen, wrong, passes):
    def answers(rows):
        sweep, top = sweep_and_top_pairs(rows, seen)
        answers = mock.Mock(wraps=Answers("", None, None, top), backend="", queries=np.ones((400, 1, 2)), top=top)
        answers.sweep = lambda *_: sweep
        return answers

    parity = measure_parity(answers([]), answers(range(wrong)), PHOTOS, "closed")
    (check,) = check_parity(parity, optimized())
    assert parity.auc_drop.low < 0.01
    assert check.passed == passes


def test_the_reference_qualifies_even_if_another_candidate_counts_as_milder(tmp_path):
    measurer = CandidateMeasurer(PHOTOS, Budget(0, **MEASURED_ONLY), "onnx-cpu", None, 1)
    bundle = SimpleNamespace(folder=tmp_path, scorer=SimpleNamespace(vocabulary=VOCABULARY))
    for name, wrong, milder in (("dense", [], ("lossy",)), ("lossy", range(8), ("dense",))):
        sweep, top = sweep_and_top_pairs(wrong)
        answers = Answers("", None, None, top)
        measurer.measurements[name] = Measurement(Candidate(name, "", milder), bundle, answers, None, sweep, 1, 1)
    assert [trial.refused for trial in measurer.trials()] == [None, "over budget"]


@pytest.mark.parametrize(
    ("interval", "verdict", "passed"),
    [
        ((-0.005, 0.009), "within budget", True),
        ((-0.05, 0.06), "inconclusive", True),
        ((-0.005, 0.07), "over budget", False),
        ((0.011, 0.07), "over budget", False),
        (None, "inconclusive", True),
    ],
)
def test_a_budget_gets_one_of_three_verdicts(interval, verdict, passed):
    drop = interval and AucDrop(sum(interval) / 2, *interval)
    (check,) = check_parity(SimpleNamespace(auc_drop=drop), optimized())
    assert check.detail.startswith(verdict)
    assert (check.passed, check.conclusive) == (passed, verdict != "inconclusive")


def test_a_budget_is_verified_in_the_world_that_it_was_set_in():
    parity = SimpleNamespace(auc_drop=AucDrop(0, 0, 0), open_auc_drop=AucDrop(0.05, 0.03, 0.07))
    assert check_parity(parity, optimized())[0].passed
    assert not check_parity(parity, optimized(world="open"))[0].passed
    relabelled = SimpleNamespace(auc_drop=AucDrop(0.05, 0.03, 0.07), open_auc_drop=None)
    assert not check_parity(relabelled, optimized(world="open"))[0].passed


@pytest.mark.parametrize(
    ("share", "photos", "verdict"), [(0.99, 500, "within budget"), (1.0, 5, "inconclusive"), (0.85, 500, "over budget")]
)
def test_agreement_is_verified_by_its_interval(share, photos, verdict):
    parity = SimpleNamespace(top1_agreement=share, photos=photos)
    (check,) = check_parity(parity, optimized(auc_drop=None, min_agreement=0.9))
    assert check.detail.startswith(verdict)


def test_a_candidate_that_agrees_too_rarely_is_refused_though_its_auc_holds(tmp_path):
    models = {"run": range(20), "other": range(20, 40)}
    trial = trials_of(tmp_path, Budget(1, min_agreement=0.95), **models)["other"]
    assert (trial.agreement, trial.refused) == (0.9, "agrees too rarely")
    assert trials_of(tmp_path, Budget(1, min_agreement=0.9), **models)["other"].refused is None


def test_a_loss_on_one_unseen_pair_is_less_certain_than_one_on_all():
    reference = sweep_of_many_pairs([])
    spread = AucDrop.between(reference, sweep_of_many_pairs(range(1, 20, 2)))
    on_one = AucDrop.between(reference, sweep_of_many_pairs(range(1, 400, 40)))
    assert on_one.value == pytest.approx(spread.value)
    assert on_one.high - on_one.low > 1.5 * (spread.high - spread.low)


def test_the_expected_drop_needs_no_labels_and_is_less_noisy_than_the_measured_one():
    """The run's scores are the true log-probabilities, and the candidate's are those with noise."""
    matrices = {"pairs": np.eye(4, dtype=np.float32)}
    seen = np.array([True, False, True, False])
    scorer = Scorer(Fusion("log", 1, False), VOCABULARY, PAIRS, seen, matrices, confidence=Confidence(1.0, -1e9))
    measured = []
    expected = []
    for seed in range(30):
        random = np.random.default_rng(seed)
        logits = 3 * random.normal(size=(500, 1, 4)).astype(np.float32)
        labels = PAIRS[(logits[:, 0] + random.gumbel(size=(500, 4))).argmax(axis=1)]
        noisy = logits + random.normal(size=logits.shape).astype(np.float32)
        metrics = scorer.sweep(logits, labels).metrics()
        measured.append(metrics.merit - scorer.sweep(noisy, labels).metrics().merit)
        expected.append(expected_drop(scorer, metrics, logits, noisy))
    assert 0.5 * np.mean(measured) < np.mean(expected) < np.mean(measured)
    assert np.std(expected) / np.mean(expected) < 0.5 * np.std(measured) / np.mean(measured)
    assert expected_drop(scorer, metrics, logits, logits) == pytest.approx(0)


def test_the_soft_merit_is_fair_to_a_candidate_that_errs_elsewhere_and_sees_a_worse_one():
    """Each model sees the true pair through noise of its own, and its scores are the true log-probabilities."""
    matrices = {"pairs": np.eye(4, dtype=np.float32)}
    seen = np.array([True, False, True, False])
    scorer = Scorer(Fusion("log", 1, False), VOCABULARY, PAIRS, seen, matrices, confidence=Confidence(1.0, -1e9))
    random = np.random.default_rng(0)
    truth = np.arange(8000) % 4
    run, equal, worse = (
        (signal * (signal * np.eye(4)[truth] + random.normal(size=(8000, 4))))[:, None].astype(np.float32)
        for signal in (1.7, 1.7, 1.5)
    )
    merits = [soft_merit(scorer, HeldOut.of(queries, PAIRS[truth])) for queries in (run, equal, worse)]
    assert merits[1] / merits[0] == pytest.approx(1, abs=0.03)
    assert merits[2] / merits[0] < 0.9
    assert expected_drop(scorer, scorer.sweep(run, PAIRS[truth]).metrics(), run, equal) > 0.05
