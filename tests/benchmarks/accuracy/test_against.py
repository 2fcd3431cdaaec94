import dataclasses

import pytest

from czsl import evaluate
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
