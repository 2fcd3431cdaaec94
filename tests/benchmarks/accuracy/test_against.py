import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from czsl import evaluate
from czsl_benchmarks.accuracy.against import compare
from czsl_benchmarks.accuracy.outcomes import outcome_table
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.bundle import Bundle


@pytest.fixture
def spoiled(stored_bundle, tmp_path):
    """The stored bundle with a bias at which it never predicts a seen pair."""
    bundle = Bundle.open(stored_bundle)
    calibration = bundle.manifest.calibration
    calibration = dataclasses.replace(calibration, validation=dataclasses.replace(calibration.validation, bias=100.0))
    return bundle.copy_with_manifest(tmp_path, dataclasses.replace(bundle.manifest, calibration=calibration)).folder


def test_a_worse_model_fails_and_its_photos_are_listed(cli, stored_bundle, spoiled, shapes):
    result = cli("evaluate", spoiled, shapes, "--split", "train", "--against", stored_bundle, "--json")
    old = evaluate(stored_bundle, shapes, split="train")
    assert result.status == 1
    assert len(result.json["against"]["worse"]) == round(old.deployed.accuracy * old.photos)

    text = cli("evaluate", spoiled, shapes, "--split", "train", "--against", stored_bundle).out
    assert text.startswith("As deployed")
    assert "This model is poor" in text
    assert result.json["against"]["worse"][0]["image"] in text


def test_an_equal_or_better_model_passes(cli, stored_bundle, spoiled, shapes):
    for old in (stored_bundle, spoiled):
        result = cli("evaluate", stored_bundle, shapes, "--split", "train", "--against", old)
        assert result.status == 0
        assert "0 worse. The new model is no worse" in result.out


def test_labels_that_the_old_model_lacks_are_counted_and_not_compared(stored_bundle, shapes):
    old = stored_bundle.with_name("bundle-format-1-relabelled")
    scorer = Bundle.open(old).scorer
    result = evaluate(stored_bundle, shapes, against=old)
    comparison = result.against
    assert 0 < comparison.lacking_photos == result.photos - comparison.photos
    assert not set(comparison.lacking_pairs) & {scorer.vocabulary.name(pair) for pair in scorer.pairs}
    assert "6 unseen pairs are too few" in " ".join(result.caveats)


def test_photos_that_only_the_old_model_can_name_count_as_worse(cli, stored_bundle, shapes):
    narrow = stored_bundle.with_name("bundle-format-1-relabelled")
    result = cli("evaluate", narrow, shapes, "--split", "train", "--against", stored_bundle, "--json")
    against = result.json["against"]
    assert against["photos"] == evaluate(stored_bundle, shapes, split="train").photos > result.json["photos"]
    assert any(photo["predicted"] is None for photo in against["worse"])
    assert "lacks it" in cli("evaluate", narrow, shapes, "--split", "train", "--against", stored_bundle).out


def graded(unripe_missed, ripe_missed, each=300, decide="pair", objects_missed=0):
    """Predictions for `each` photos of unripe fruit and as many of ripe, of which the first of each kind are wrong."""
    labels = np.column_stack([np.repeat([1, 0], each), np.arange(2 * each) % 10])
    top = labels.copy()
    top[:unripe_missed, 0] = 0
    top[each : each + ripe_missed, 0] = 1
    top[:objects_missed, 1] = 0
    vocabulary = Vocabulary(("ripe", "unripe"), tuple("abcdefghij"))
    return SimpleNamespace(
        scorer=SimpleNamespace(vocabulary=vocabulary, pairs=vocabulary.all_pairs(), confidence=None),
        photos=SimpleNamespace(paths=range(2 * each), labels=labels),
        decide=decide,
        decided_pairs=top,
        is_unsure=lambda threshold: [False] * (2 * each - 1) + [True],
    )


def test_deciding_on_the_state_ignores_objects_and_sees_a_loss_in_fewer_photos():
    assert compare(graded(0, 0, objects_missed=99), graded(0, 0), {}).is_worse
    assert not compare(graded(0, 0, 300, "state", objects_missed=99), graded(0, 0, 300, "state"), {}).worse
    # From 97% to 87%, in 60 photos.
    assert not compare(graded(8, 0, 60), graded(2, 6, 60), {}).is_worse
    comparison = compare(graded(8, 0, 60, "state"), graded(2, 6, 60, "state"), {})
    assert comparison.is_worse
    assert outcome_table(comparison.outcomes, comparison)[1] == [
        ["Right", "925", "925"],
        ["Wrong", "67", "67"],
        ["  unripe taken for ripe", "67", "17"],
        ["  ripe taken for unripe", "0", "50"],
        ["Sent for a manual check", "8", "8"],
    ]


def test_a_states_lost_recall_fails_though_the_accuracy_holds():
    comparison = compare(graded(39, 0), graded(9, 30), {})
    assert (comparison.accuracy, comparison.is_worse) == (comparison.old_accuracy, True)
    (fallen,) = [each for each in comparison.classes if each.is_worse]
    assert (fallen.name, fallen.old_recall, fallen.recall) == ("unripe", 0.97, 0.87)


def test_a_required_recall_must_hold_and_a_pass_says_what_it_could_miss():
    assert compare(graded(16, 0), graded(14, 0), {"Unripe": 0.95}).is_worse
    comparison = compare(graded(16, 0), graded(14, 0), {})
    assert not comparison.is_worse
    assert 2 / 600 < comparison.possible_loss < 0.02
