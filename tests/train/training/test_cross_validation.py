"""Runs with folds, and all that is made from one."""

import csv
import dataclasses
import math
import shutil
import signal

import numpy as np
import pytest

from czsl import evaluate, pick, report, verify
from czsl_core import CzslError
from czsl_core.data import load_for_folds
from czsl_export import export, optimize, relabel
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import HeldOut
from czsl_train import train
from czsl_train.model import Model
from czsl_train.run import Run, write_run
from czsl_train.training.distillation import Teacher
from czsl_train.training.trained_model import TrainedModel
from czsl_train.training.trainer import Trainer

MISLABELLED = "red_circle_val_0"


@pytest.fixture(scope="module")
def data(shapes):
    """The shapes with no splits, no red star, and one wrong label."""
    rows = [row.rsplit(",", 1)[0] for row in shapes.read_text().splitlines() if "red_star" not in row]
    (wrong,) = [index for index, row in enumerate(rows) if MISLABELLED in row]
    rows[wrong] = rows[wrong].replace(",red,circle", ",blue,square")
    path = shapes.with_name("for-folds.csv")
    path.write_text("\n".join(rows))
    return path


@pytest.fixture(scope="module")
def folds_config(config):
    return dataclasses.replace(config, folds=3, fusion="log", epochs=6)


@pytest.fixture(scope="module")
def run(data, folds_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds") / "run"
    train(data, folder, folds_config)
    return Run.open(folder)


@pytest.fixture(scope="module")
def bundle(run):
    export(run.folder, run.folder.with_name("bundle"), recall={"red": 0.85})
    return run.folder.with_name("bundle")


def test_the_final_model_trains_on_everything_and_is_measured_out_of_fold(run, data):
    photos = load_for_folds(data).split("train")
    assert len(run.task().seen_pairs) == 35
    assert len(run.task().training_photos) == len(photos.paths)
    assert not list(data.parent.glob("*czsl-split*"))

    result = evaluate(run.folder, data, world="open")
    assert result.out_of_fold
    assert result.metrics.exact_auc == pytest.approx(run.record.best.exact_auc, abs=0.01)
    scorer = Model.load(run).build_scorer(run.record.vocabulary.all_pairs())
    in_sample = scorer.sweep(run.validation().queries, photos.labels).metrics().pair_accuracy
    assert result.deployed.accuracy < in_sample
    assert len([score for score in result.per_pair if not score.seen]) == 35


def test_the_wrong_label_is_a_suspect_and_the_list_may_be_edited(run, tmp_path):
    rows = list(csv.DictReader((run.folder / "suspects.csv").read_text().splitlines()))
    (position,) = [index for index, row in enumerate(rows) if MISLABELLED in row["image"]]
    assert position < 5
    assert (rows[position]["state"], rows[position]["predicted_state"]) == ("blue", "red")
    copy = shutil.copytree(run.folder, tmp_path / "run")
    (copy / "suspects.csv").write_text("checked")
    assert Run.open(copy).has_folds
    for _ in range(2):
        write_run(copy, run.record, run.weights(), run.task(), run.validation(), {}, "new")
    assert [file.read_text() for file in sorted(copy.glob("suspects*"))] == ["checked", "new", "new"]


def test_a_bundle_keeps_the_operating_point_and_is_not_flattered_by_its_training_photos(run, bundle, data, tmp_path):
    calibration = Bundle.open(bundle).manifest.calibration
    result = evaluate(bundle, data)
    assert calibration.out_of_fold
    assert result.out_of_fold
    assert result.deployed.seen == pytest.approx(calibration.validation.seen, abs=0.03)  # one near tie
    assert next(score.recall for score in result.per_state if score.name == "red") >= 0.85
    assert verify(bundle, run=run.folder, data=data, backend="onnx-cpu").passed

    report(bundle, data, tmp_path / "report.html", run=run.folder, backend="onnx-cpu", seconds=0.01)
    assert "scored by a fold that held it out" in (tmp_path / "report.html").read_text()


def test_relabel_sets_the_same_goal_again_with_new_words(run, bundle, tmp_path):
    pairs = [(state, obj) for state in ("red", "blue", "pink") for obj in run.record.vocabulary.objects]
    manifest = relabel(bundle, run.folder, pairs, tmp_path / "new", unseen_share=0.1)
    assert manifest.calibration.out_of_fold
    assert (manifest.calibration.goal.recall, manifest.calibration.goal.unseen_share) == ({"red": 0.85}, 0.1)
    assert relabel(bundle, run.folder, pairs[6:12], tmp_path / "no-red").calibration.recalls == ()


def test_optimize_and_pick_judge_on_photos_that_no_student_learns_from(run, data, tmp_path, monkeypatch, caplog):
    teacher = Teacher.open(run.folder, data, ())
    assert len(teacher.val.paths) == run.folds().is_reserved.sum()
    assert not set(teacher.val.paths) & set(teacher.examples.paths)

    def one_smaller(original, shape, try_variant):
        try_variant(dataclasses.replace(original, image_size=48))

    monkeypatch.setattr("czsl_export.search.generate.explore", one_smaller)
    arguments = {"max_auc_drop": 100, "seconds": 0.01}
    candidates = tmp_path / "candidates"
    found = optimize(run.folder, data, tmp_path / "a", candidates=candidates, bias=0.5, **arguments)
    picked = pick(candidates, data, tmp_path / "b", **arguments)
    assert len(found.trials) == 4
    assert found.trials[0].auc == pytest.approx(picked.trials[0].auc, abs=0.02)
    assert found.trials[0].auc == pytest.approx(run.record.best.exact_auc, abs=0.2)
    for name in "ab":
        optimized = Bundle.open(tmp_path / name)
        assert optimized.scorer.bias == 0.5
        assert optimized.validation().is_out_of_fold

    student = max((candidates / "bundles").iterdir())
    assert evaluate(student, data).photos == len(teacher.val.paths)
    pairs = [run.record.vocabulary.name(pair) for pair in run.record.vocabulary.all_pairs()]
    assert relabel(student, run.folder, pairs, tmp_path / "c", data=data).relabelled.photos == len(teacher.val.paths)
    parity = verify(tmp_path / "a", run=run.folder, data=data, backend="onnx-cpu").parity
    assert parity.source == "out-of-fold photos"
    assert "which flatters it" in caplog.text


def test_a_student_keeps_the_out_of_fold_scores_of_the_reserved_photos(run):
    everything = run.calibration_photos()
    validation = run.validation()
    kept = HeldOut.of(validation.queries, validation.labels, run.folds().for_student([]), validation.checksums)
    scorer = Model.load(run).build_scorer(run.record.vocabulary.all_pairs())
    expected, _ = everything.where(run.folds().is_reserved[everything.photos]).rank(scorer, 3)
    np.testing.assert_array_equal(kept.rank(scorer, 3)[0], expected)


@pytest.mark.parametrize(("steps", "where"), [(2, "fold 1"), (25, "fold 3"), (-1, "the final model")])
def test_a_stopped_run_resumes_where_it_stopped(run, data, folds_config, tmp_path, monkeypatch, steps, where):
    step = Trainer._step
    taken = []

    def counting_step(self):
        step(self)
        taken.append(self._paths == self._val.paths)
        if len(taken) == steps or (steps < 0 and sum(taken) == 1):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "_step", counting_step)
    with pytest.raises(KeyboardInterrupt, match=f"Stopped in {where}, and saved"):
        train(data, tmp_path / "run", folds_config)
    with pytest.raises(CzslError, match="before its final model"):
        Run.open(tmp_path / "run")
    train(data, tmp_path / "run", resume=True)
    resumed = Run.open(tmp_path / "run")
    assert resumed.weights_checksum == run.weights_checksum
    np.testing.assert_array_equal(resumed.folds().score_changes, run.folds().score_changes)
    # No step was taken twice.
    assert sum(taken) == run.record.best.epoch * math.ceil(len(run.folds().photos) / folds_config.batch_size)
    fold_steps = np.ceil((~run.folds().is_held_out).sum(axis=1) / folds_config.batch_size).sum()
    assert len(taken) - sum(taken) == folds_config.epochs * fold_steps


def test_the_heads_weight_is_chosen_out_of_fold_and_a_named_test_split_stays_out(shapes, clip_config, tmp_path):
    best = train(shapes, tmp_path / "run", dataclasses.replace(clip_config, folds=2, epochs=2))
    run = Run.open(tmp_path / "run")
    scorer = TrainedModel(run).model.build_scorer(run.record.vocabulary.all_pairs())
    assert run.calibration_photos().sweep(scorer).metrics().exact_auc == pytest.approx(best.exact_auc, abs=0.01)
    assert len(run.task().training_photos) == 108
    on_test = evaluate(run.folder, shapes)
    assert not on_test.out_of_fold
    assert "6 unseen pairs are too few to tell how others will fare." in on_test.caveats  # with no advice to add folds
    assert np.isin(run.weights()["method.head_weight"], (0, 0.25, 0.5, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--folds", 101], "from 0 to 100"),
        (["--folds", 3, "--holdout", "photos"], "rules out --holdout"),
        (["--folds", 3, "--method", "zero-shot"], "needs no folds"),
    ],
)
def test_contradictions_are_refused_before_any_download(cli, data, tmp_path, flags, message):
    result = cli("train", data, "--out", tmp_path / "run", *flags)
    assert result.status == 2
    assert message in result.err
