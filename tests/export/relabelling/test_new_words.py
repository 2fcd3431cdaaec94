"""The bias of words that relabel adds."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

from czsl_benchmarks import evaluate, verify
from czsl_core.data.synthetic import OBJECTS, STATES
from czsl_core.vocabulary import Vocabulary
from czsl_export import export_standalone, relabel
from czsl_export.relabelling.new_words import calibrate_new_words
from czsl_runtime import Predictor
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.scorer import Fusion, Scorer

TRAINED = Vocabulary(tuple("abcd"), ("hat",))
DROWNED_BY = 4.0


def drowned_world():
    """Five states that are equally easy to see. The new one scores too low by a constant."""
    vocabulary, random = Vocabulary(tuple("abcde"), ("hat",)), np.random.default_rng(0)
    pairs = vocabulary.all_pairs()
    scorer = Scorer(Fusion("log", 1, primitives=False), vocabulary, pairs, pairs[:, 0] < 4, {"pairs": np.eye(5)})
    states = random.integers(5, size=4000)
    scores = 2 * np.eye(5)[states] + random.normal(size=(4000, 5)) - DROWNED_BY * np.eye(5)[4]
    return scorer, scores[:, None].astype(np.float32), pairs[states]


@pytest.mark.parametrize("has_photos", [False, True])
def test_the_bias_undoes_the_drowning_with_or_without_photos_of_the_new_word(has_photos):
    scorer, queries, labels = drowned_world()
    kept = has_photos | (labels[:, 0] < 4)
    state_bias, object_bias = calibrate_new_words(scorer, TRAINED, queries[kept], labels[kept])
    assert (state_bias, object_bias) == (pytest.approx(DROWNED_BY, abs=0.3), 0)


def test_word_biases_count_in_rankings_sweeps_and_narrower_worlds():
    scorer, queries, labels = drowned_world()
    biased = dataclasses.replace(scorer, word_biases=(DROWNED_BY * np.eye(5)[4], np.zeros(1)))
    right = biased.rank(queries, 1)[1][:, 0] == labels[:, 0]
    assert scorer.sweep(queries, labels).curve().at(0).unseen < 0.1
    assert biased.sweep(queries, labels).curve().at(0).unseen == right[labels[:, 0] == 4].mean() > 0.7
    assert biased.narrowed(scorer.pairs[3:]).offsets().tolist() == [0, DROWNED_BY]


def test_only_a_bundle_with_added_words_needs_format_2(bundles, runs, shapes, pictures, tmp_path):
    def stored(states):
        relabel(bundles("clip"), runs("clip"), itertools.product(states, OBJECTS), tmp_path / "b", force=True)
        return json.loads((tmp_path / "b" / "manifest.json").read_text())

    plain, added = stored(STATES), stored([*STATES, "wet"])
    assert (plain["format_version"], "added_words" in plain) == (1, False)
    assert (added["format_version"], added["added_words"]["object_bias"]) == (2, 0)
    bundle = Bundle.open(tmp_path / "b")
    wet = bundle.scorer.pairs[:, 0] == bundle.scorer.vocabulary.find("state", "wet")
    assert bundle.scorer.offsets()[wet] == pytest.approx(bundle.scorer.bias + added["added_words"]["state_bias"])
    with Predictor(bundle.folder, "onnx-cpu") as predictor:
        assert 0 < [answer[0].state for answer in predictor.predict(pictures)].count("wet") < len(pictures) / 2
    assert evaluate(bundle.folder, shapes, split="val").deployed == bundle.manifest.calibration.validation
    assert verify(bundle.folder, run=runs("clip"), data=shapes).passed
    assert export_standalone(bundle.folder, tmp_path / "model.onnx")
