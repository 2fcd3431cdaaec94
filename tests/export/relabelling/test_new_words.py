"""The bias of words that relabel adds."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

from czsl import evaluate, verify
from czsl_core.data.synthetic import OBJECTS, STATES
from czsl_core.vocabulary import Vocabulary
from czsl_export import export_standalone, relabel
from czsl_export.relabelling.new_words import calibrate_new_words
from czsl_runtime import Predictor
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import HeldOut
from czsl_runtime.scoring.scorer import Fusion, Scorer

TRAINED = Vocabulary(tuple("abcd"), ("hat",))
HANDICAP = 4.0
# Without photos of the new word, the bias is a low quantile that tends to 3.76. This many keep its noise near 0.01.
PHOTOS = 100_000


def world_with_a_handicapped_state():
    """Five states that are equally easy to see. The new one scores too low by a constant."""
    vocabulary = Vocabulary(tuple("abcde"), ("hat",))
    random = np.random.default_rng(0)
    pairs = vocabulary.all_pairs()
    scorer = Scorer(Fusion("log", 1, primitives=False), vocabulary, pairs, pairs[:, 0] < 4, {"pairs": np.eye(5)})
    states = random.integers(5, size=PHOTOS)
    scores = 2 * np.eye(5)[states] + random.normal(size=(PHOTOS, 5)) - HANDICAP * np.eye(5)[4]
    return scorer, scores[:, None].astype(np.float32), pairs[states]


@pytest.mark.parametrize("has_photos", [False, True])
def test_the_bias_undoes_the_handicap_with_or_without_photos_of_the_new_word(has_photos):
    scorer, queries, labels = world_with_a_handicapped_state()
    kept = has_photos | (labels[:, 0] < 4)
    state_bias, object_bias = calibrate_new_words(scorer, TRAINED, HeldOut.of(queries[kept], labels[kept]))
    assert state_bias == pytest.approx(HANDICAP, abs=0.3)
    assert object_bias == 0


def test_without_photos_of_it_a_new_word_gets_its_share_of_the_errors():
    scorer, queries, labels = world_with_a_handicapped_state()
    shows_trained_state = labels[:, 0] < 4
    queries = queries[shows_trained_state]
    labels = labels[shows_trained_state]
    state_bias, _ = calibrate_new_words(scorer, TRAINED, HeldOut.of(queries, labels))

    scores = scorer.scores(queries)
    error_rate = np.mean(scores[:, :4].argmax(axis=1) != labels[:, 0])
    scores[:, 4] += state_bias
    assert np.mean(scores.argmax(axis=1) == 4) == pytest.approx(error_rate / 5, abs=1e-4)


def test_word_biases_count_in_rankings_sweeps_and_narrower_worlds():
    scorer, queries, labels = world_with_a_handicapped_state()
    biased = dataclasses.replace(scorer, word_biases=(HANDICAP * np.eye(5)[4], np.zeros(1)))
    right = biased.rank(queries, 1)[1][:, 0] == labels[:, 0]
    assert scorer.sweep(queries, labels).curve().at(0).unseen < 0.1
    assert biased.sweep(queries, labels).curve().at(0).unseen == right[labels[:, 0] == 4].mean() > 0.7
    assert biased.narrowed(scorer.pairs[3:]).offsets().tolist() == [0, HANDICAP]


def test_a_bundle_keeps_the_bias_of_its_added_words(bundles, runs, shapes, pictures, tmp_path):
    run = runs("clip")

    def relabelled_manifest(states):
        relabel(bundles("clip"), run, itertools.product(states, OBJECTS), tmp_path / "b", force=True)
        return json.loads((tmp_path / "b" / "manifest.json").read_text())

    plain = relabelled_manifest(STATES)
    assert plain["added_words"] is None
    added = relabelled_manifest([*STATES, "wet"])
    assert added["format_version"] == plain["format_version"] == 4
    assert added["added_words"]["object_bias"] == 0
    bundle = Bundle.open(tmp_path / "b")
    wet = bundle.scorer.pairs[:, 0] == bundle.scorer.vocabulary.find("state", "wet")
    assert bundle.scorer.offsets()[wet] == pytest.approx(bundle.scorer.bias + added["added_words"]["state_bias"])
    with Predictor(bundle.folder, "onnx-cpu") as predictor:
        top_states = [prediction[0].state for prediction in predictor.predict(pictures)]
    assert 0 < top_states.count("wet") < len(pictures) / 2
    deployed = evaluate(bundle.folder, shapes, split="val").deployed
    assert vars(bundle.manifest.calibration.validation).items() <= vars(deployed).items()
    assert verify(bundle.folder, run=run, data=shapes).passed
    assert export_standalone(bundle.folder, tmp_path / "model.onnx")
