"""The main job on 200 real photos, with the pretrained `small` backbone."""

import csv
from collections import Counter

import pytest

from czsl import evaluate, verify
from czsl_export import export
from czsl_train import TrainConfig, train

STATES, OBJECTS = ("Black", "Blue", "Red", "White"), ("Casual Shoes", "Shirts", "Tshirts", "Watches")


@pytest.fixture(scope="module")
def photos(shared_data, tmp_path_factory):
    """Up to 12 photos of each of 16 pairs, with one diagonal unseen."""
    rows, counts = [("image", "state", "object", "split")], Counter()
    with (shared_data / "fashion" / "labels.csv").open() as file:
        for image, state, obj, _ in csv.reader(file):
            number = counts[state, obj]
            if state in STATES and obj in OBJECTS and number < 12:
                counts[state, obj] += 1
                is_seen = STATES.index(state) != OBJECTS.index(obj)
                split = "train" if is_seen and number < 8 else ("val", "test")[number % 2]
                rows.append((shared_data / "fashion" / image, state, obj, split))
    assert 120 < len(rows) <= 200
    path = tmp_path_factory.mktemp("photos") / "labels.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def run(photos, shared_data):
    vectors = str(shared_data / "glove-6b-50d-excerpt.txt")
    train(photos, photos.parent / "run", TrainConfig(backbone="small", word_vectors=vectors, batch_size=32, epochs=10))
    return photos.parent / "run"


def test_unseen_pairs_are_named_far_above_chance(run, photos):
    result = evaluate(run, photos, world="open")
    assert result.candidates == 16
    assert result.metrics.best_hm > 0.3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_bundle_agrees_with_the_run(run, photos, tmp_path, precision):
    export(run, tmp_path / "bundle", precision=precision, data=photos)
    result = verify(tmp_path / "bundle", run=run, data=photos, backend="onnx-cpu")
    assert result.passed
    assert result.parity.top1_agreement >= (1 if precision == "fp32" else 0.97)
