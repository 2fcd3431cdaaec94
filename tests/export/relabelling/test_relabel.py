import itertools

import numpy as np
import pytest

from czsl import describe, evaluate, report, verify
from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_core.data.synthetic import OBJECTS, STATES
from czsl_export import export, relabel
from czsl_runtime import EngineOptions, Predictor, build
from czsl_runtime.bundle import Bundle
from czsl_train import distill, train
from czsl_train.model import Model
from czsl_train.run import Run
from tests.support.files import contents

EVERY = list(itertools.product(STATES, OBJECTS))
SOME = [pair for pair in EVERY if pair[0] != "blue" and pair != ("red", "star")]


def scores(bundle, pictures):
    with Predictor(bundle, "onnx-cpu") as predictor:
        predictions = predictor.predict(pictures[::9], 100)
    return [{(pair.state, pair.object): pair.score for pair in prediction} for prediction in predictions]


@pytest.mark.parametrize("tower", ["resnet", "clip"])
def test_there_and_back_gives_the_first_bundle(bundles, runs, pictures, tmp_path, tower):
    relabel(bundles(tower), runs(tower), [("red", "star"), ("wet", "moon")], tmp_path / "b")
    manifest = relabel(tmp_path / "b", runs(tower), EVERY, tmp_path / "b", force=True)
    first = Bundle.open(bundles(tower)).manifest
    assert manifest.world == "open"
    assert manifest.calibration == first.calibration
    assert scores(tmp_path / "b", pictures) == scores(bundles(tower), pictures)


def test_the_encoders_engine_is_kept_and_the_rest_is_written_again(cli, bundles, runs, shapes, pictures, tmp_path):
    old = bundles("resnet")
    new = tmp_path / "new"
    engine = EngineOptions(cache=tmp_path / "engines")
    (tmp_path / "pairs.csv").write_text("Object;State\n" + "".join(f"{o};{s}\n" for s, o in SOME + SOME[:1]))
    before = contents(old)
    built = build(old, "tensorrt-rtx", engine=engine)
    built_at = built.encoder.stat().st_mtime_ns
    result = cli("relabel", old, "--run", runs("resnet"), "--pairs", tmp_path / "pairs.csv", "--out", new)
    assert result.status == 0
    assert "not trained" not in result.err
    assert contents(old) == before
    assert (new / "encoder.onnx").read_bytes() == (old / "encoder.onnx").read_bytes()
    again = build(new, "tensorrt-rtx", engine=engine)
    assert again.encoder == built.encoder
    assert again.encoder.stat().st_mtime_ns == built_at
    assert set(scores(new, pictures)[0]) == set(SOME)
    assert verify(new, run=runs("resnet"), data=shapes).passed

    val = evaluate(new, shapes, split="val")
    manifest = Bundle.open(new).manifest
    assert val.photos == manifest.relabelled.photos == 30
    assert vars(manifest.calibration.validation).items() <= vars(val.deployed).items()
    assert manifest.calibration.validation != Bundle.open(old).manifest.calibration.validation
    assert val.calibration_errors.pair == pytest.approx(manifest.calibration.errors.pair, abs=1e-3)


def test_softmaxes_run_over_the_new_pairs_alone(bundles, runs, tmp_path):
    run = Run.open(runs("resnet"))
    relabel(bundles("resnet"), run.folder, EVERY[::7], tmp_path / "b")
    relabelled = Bundle.open(tmp_path / "b")
    queries = relabelled.expected().queries
    reference = Model.load(run).build_scorer(relabelled.scorer.pairs)
    assert np.allclose(relabelled.expected().scores, reference.scores(queries) + relabelled.scorer.offsets())
    original = Bundle.open(bundles("resnet")).scorer
    assert not np.allclose(reference.scores(queries), original.scores(queries)[:, original.columns(reference.pairs)])


def test_new_words_are_encoded_with_a_warning(cli, bundles, runs, pictures, tmp_path):
    pairs = "".join(f"{s},{o}\n" for s, o in [*EVERY, ("Wet", "star"), ("dry", "star"), ("RED", "full moon")])
    (tmp_path / "pairs.csv").write_text("state,object\n" + pairs)
    flags = ("--run", runs("clip"), "--pairs", tmp_path / "pairs.csv", "--out", tmp_path / "b", "--json")
    result = cli("relabel", bundles("clip"), *flags)
    assert result.json["new_words"] == {"states": ["dry", "Wet"], "objects": ["full moon"]}
    assert result.err.count("were not trained") == 2
    found = scores(tmp_path / "b", pictures)[0]
    assert len(set(found.values())) == len(found) == 39
    assert "Untrained states" in cli("inspect", tmp_path / "b").out
    assert verify(tmp_path / "b", run=runs("clip")).passed


def test_an_int8_bundle_is_calibrated_on_its_own_queries(bundles, runs, shapes, tmp_path):
    old = bundles("resnet", "int8")
    kept = relabel(old, runs("resnet"), SOME, tmp_path / "kept").calibration
    measured = relabel(old, runs("resnet"), SOME, tmp_path / "measured", data=shapes).calibration
    floats = relabel(bundles("resnet"), runs("resnet"), SOME, tmp_path / "float").calibration
    assert kept.confidence.scale == pytest.approx(measured.confidence.scale, rel=0.01)
    assert abs(kept.confidence.scale - measured.confidence.scale) < abs(kept.confidence.scale - floats.confidence.scale)
    assert Bundle.open(tmp_path / "kept").validation() is not None


@pytest.mark.parametrize("form", ["int8", "shortlist"])
def test_a_compact_scorer_stays_compact(bundles, runs, pictures, tmp_path, form):
    relabel(bundles("clip"), runs("clip"), EVERY, tmp_path / "first", scorer=form)
    assert relabel(tmp_path / "first", runs("clip"), SOME[:9], tmp_path / "second").compression.form == form
    with Predictor(tmp_path / "second", "onnx-cpu") as predictor:
        predictor.restrict(states=["green"])
        assert [pair.state for pair in predictor.predict(pictures[:1])[0]] == ["green"] * 4


@pytest.mark.parametrize("tower", ["resnet", "clip"])
def test_pairs_that_no_validation_photo_shows_borrow_their_calibration(
    bundles, runs, pictures, tmp_path, caplog, tower
):
    manifest = relabel(bundles(tower), runs(tower), [("wet", "moon")], tmp_path / "b")
    assert manifest.relabelled.borrowed is True
    assert manifest.calibration.errors is None
    assert (manifest.calibration.confidence is None) == (manifest.fusion.space == "probability")
    assert "No validation photo shows these pairs" in caplog.text
    assert list(scores(tmp_path / "b", pictures)[0]) == [("wet", "moon")]


def test_unseen_pairs_without_validation_photos_keep_a_bias(bundles, runs, shapes, tmp_path):
    dataset = load_dataset(shapes)
    named = [dataset.vocabulary.name(pair) for pair in dataset.split("test").pairs]
    manifest = relabel(bundles("clip"), runs("clip"), named, tmp_path / "b")
    closed = bundles("clip", world="closed")
    assert manifest.relabelled.borrowed is True
    assert manifest.calibration.validation.unseen is None
    assert manifest.calibration.validation.bias == pytest.approx(Bundle.open(closed).scorer.bias)
    assert manifest.calibration.validation.bias != 0


def test_new_words_are_what_the_text_encoder_alone_gives(clip_config, tmp_path):
    for name, pair in (("first", "red,star"), ("second", "rotten,tin can")):
        (tmp_path / "pairs.csv").write_text(f"state,object\n{pair}\n")
        train(tmp_path / "pairs.csv", tmp_path / name, clip_config.updated({"method": "zero-shot"}))
    export(tmp_path / "first", tmp_path / "b")
    relabel(tmp_path / "b", tmp_path / "first", tmp_path / "pairs.csv", tmp_path / "new")
    second = Model.load(Run.open(tmp_path / "second"))
    expected = second.build_scorer(second.candidates("open")).matrices["pairs"]
    assert np.allclose(Bundle.open(tmp_path / "new").scorer.matrices["pairs"], expected, atol=1e-6)


def test_another_run_is_refused_even_with_the_same_text(bundles, runs, shapes, config, tmp_path):
    train(shapes, tmp_path / "other", config.updated({"seed": 9, "epochs": 1}))
    distill(runs("resnet"), shapes, tmp_path / "student", {"epochs": 1})
    for run in (runs("clip"), tmp_path / "other", tmp_path / "student"):
        with pytest.raises(CzslError, match="was not exported from"):
            relabel(bundles("resnet"), run, SOME, tmp_path / "b")
        with pytest.raises(CzslError, match="was not exported from"):
            report(bundles("resnet"), shapes, tmp_path / "report.html", run=run)
    assert not (tmp_path / "b").exists()


def test_a_probe_takes_other_pairs_but_no_new_words(config, shapes, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"method": "probe", "epochs": 1}))
    export(tmp_path / "run", tmp_path / "b")
    relabel(tmp_path / "b", tmp_path / "run", SOME, tmp_path / "some")
    assert len(describe(tmp_path / "some")["in_use"]["states"]) == 5
    with pytest.raises(CzslError, match="reads no words"):
        relabel(tmp_path / "b", tmp_path / "run", [("wet", "star")], tmp_path / "wet")
    with pytest.raises(CzslError, match="--force"):
        relabel(tmp_path / "b", tmp_path / "run", SOME, tmp_path / "b")


def test_a_misspelt_state_does_not_drop_its_required_recall(runs, tmp_path):
    export(runs("resnet"), tmp_path / "strict", recall={"red": 0.5})
    misspelt = [("redd" if state == "red" else state, obj) for state, obj in EVERY]
    with pytest.raises(CzslError, match="recall of 'red'"):
        relabel(tmp_path / "strict", runs("resnet"), misspelt, tmp_path / "b")
    relabel(tmp_path / "strict", runs("resnet"), [pair for pair in EVERY if pair[0] != "red"], tmp_path / "b")
    assert not Bundle.open(tmp_path / "b").manifest.calibration.recalls
