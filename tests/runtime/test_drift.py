import dataclasses

import numpy as np
import pytest

from czsl_benchmarks.accuracy.stress import CONDITIONS
from czsl_core.errors import CorruptFileError
from czsl_core.images.appearance import measure_samples, sample_pixels
from czsl_runtime import Predictor
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import HeldOut
from czsl_runtime.calibration.appearance import Appearance
from czsl_runtime.calibration.distance import fit_distance
from czsl_runtime.drift import DriftWatch
from czsl_runtime.scoring.rejection import Background, Gate, Rejection
from tests.support.scorers import FUSIONS, random_scorer

SCORER = random_scorer(FUSIONS["pairs"])
COLOURS = [(170, 40, 40), (50, 150, 40), (160, 150, 30), (70, 60, 150)]


def items(columns, seed):
    """Oblong images of mottled items on a grey belt, each pair in a colour of its own."""
    random = np.random.default_rng(seed)
    for column in columns:
        image = np.full((160, 224, 3), 90.0)
        image[20 : random.integers(120, 150), 30:190] = COLOURS[column] * random.normal(1, 0.04, 3)
        mottling = random.normal(0, 10, (80, 112, 1)).repeat(2, 0).repeat(2, 1)
        yield (image * random.normal(1, 0.03) + mottling).clip(0, 255).astype(np.uint8)


def summary(images, labels, vocabulary):
    return Appearance.of(measure_samples(np.stack([sample_pixels(each) for each in images])), labels, vocabulary)


@pytest.fixture(scope="module")
def appearance():
    columns = np.arange(120) % 4
    return summary(items(columns, seed=0), SCORER.pairs[columns], SCORER.vocabulary)


def kinds_reported(watch, columns, disturb=lambda image: image, queries=None):
    kinds = set()
    for row, (column, image) in enumerate(zip(columns, items(columns, seed=1), strict=True)):
        watch.add(disturb(image), column, None if queries is None else queries[row])
        kinds |= watch.changes.keys()
    return kinds


def test_a_changed_mix_is_no_drift_unless_the_pairs_are_mistaken(appearance):
    assert kinds_reported(DriftWatch(appearance, SCORER), np.arange(4).repeat(130)) == set()
    mistaken = DriftWatch(appearance, SCORER)
    for image in items([0] * 64, seed=1):
        mistaken.add(image, 1, None)
    assert "colour" in mistaken.changes


@pytest.mark.parametrize(
    ("condition", "kind", "word"),
    [
        ("warm light", "colour", "redder"),
        ("green light", "colour", "greener"),
        ("underexposed", "exposure", "darker"),
        ("blur", "sharpness", "blurrier"),
    ],
)
def test_a_change_is_named_once_and_ends(appearance, caplog, condition, kind, word):
    watch = DriftWatch(appearance, SCORER)
    columns = np.arange(128) % 4
    assert kinds_reported(watch, columns, CONDITIONS[condition]) == {kind}
    assert word in watch.changes[kind]
    assert caplog.text.count("Drift") == 1
    kinds_reported(watch, columns)
    assert watch.changes == {}


def test_one_odd_item_that_stays_in_view_is_no_drift(appearance):
    watch = DriftWatch(appearance, SCORER)
    odd = CONDITIONS["warm light"](next(items([0], seed=2)))
    for _ in range(128):
        watch.add(odd, 0, None)
    assert watch.changes == {}


def test_distant_embeddings_are_drift_unless_they_are_the_users_background(appearance):
    random = np.random.default_rng(0)
    columns = np.arange(128) % 4
    near, far = (random.normal(0, 0.1, (128, 1, 8)) + np.eye(8)[axis] for axis in (0, 1))
    rejection = Rejection(distance=fit_distance(HeldOut.of(near, SCORER.pairs[columns])))
    with_background = dataclasses.replace(rejection, background=Background(5, tuple(np.eye(8)[0]), Gate(0.5, 0.1)))
    cases = ((rejection, near, set()), (rejection, far, {"embeddings"}), (with_background, far, set()))
    for gates, queries, kinds in cases:
        watch = DriftWatch(appearance, dataclasses.replace(SCORER, rejection=gates))
        assert kinds_reported(watch, columns, queries=queries) == kinds


def with_appearance(folder, out, appearance):
    bundle = Bundle.open(folder)
    return bundle.copy_with_manifest(out, dataclasses.replace(bundle.manifest, appearance=appearance))


@pytest.mark.parametrize("backend", ["onnx-cpu", "tensorrt"])
def test_a_predictor_watches_if_its_bundle_has_a_summary(
    stored_bundle, frames, tmp_path, request, backend, monkeypatch
):
    if backend == "tensorrt":
        request.getfixturevalue("gpu")
        monkeypatch.setattr("czsl_runtime.predictor._GPU_WATCH_SECONDS", 0)
    bundle = Bundle.open(stored_bundle)
    pixels = [bundle.manifest.framing.load(frame) for frame in frames] * 2
    kept = summary(pixels, np.zeros((len(pixels), 2), int), bundle.scorer.vocabulary)
    with Predictor(with_appearance(stored_bundle, tmp_path, kept).folder, backend) as predictor:
        predictor.predict(frames * 3, batch_size=1)
        assert predictor.drift == {}
        predictor.predict([frame // 8 for frame in frames] * 12, batch_size=1)
        assert "darker" in predictor.drift["exposure"]
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        assert predictor.drift is None


def test_an_incomplete_summary_is_refused(stored_bundle, appearance, tmp_path):
    with pytest.raises(CorruptFileError, match="incomplete appearance"):
        with_appearance(stored_bundle, tmp_path, dataclasses.replace(appearance, within=(1.0,)))
