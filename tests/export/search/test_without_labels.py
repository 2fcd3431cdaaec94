import shutil

import pytest

from czsl import pick, verify
from czsl_core.data.unlabelled import held_out_photos
from czsl_core.images.discovery import find_photos
from czsl_export import optimize, relabel
from czsl_runtime import Predictor, build
from czsl_runtime.bundle import Bundle
from czsl_train import train
from czsl_train.training.distillation import Teacher
from tests.support.image_text import save_transformers


@pytest.fixture(scope="module")
def photos(shapes, tmp_path_factory):
    return shutil.copytree(shapes.parent / "pictures", tmp_path_factory.mktemp("unlabelled") / "photos")


@pytest.fixture(scope="module")
def zero_shot(clip_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero-shot")
    (folder / "pairs.csv").write_text("state,object\nred,ring\nblue,ring\nred,square\n")
    backbone = save_transformers(folder / "backbone", "siglip")
    train(folder / "pairs.csv", folder / "run", clip_config.updated({"backbone": str(backbone), "method": "zero-shot"}))
    return folder / "run"


@pytest.fixture(scope="module")
def searched(zero_shot, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("czsl_export.search.space._SELF_STEPS", ((0, 0.72, 1), (1, 0.72, 0.5), (2, 0.72, 0.25)))
        return optimize(zero_shot, photos, folder / "b", min_agreement=0.01, candidates=folder / "all", seconds=0.02)


def test_a_zero_shot_run_is_optimized_by_agreement(searched, zero_shot, photos):
    steps = [
        "as trained",
        "24 px",
        "24 px, 50% MLP",
        "24 px, 25% MLP",
    ]
    assert [trial.name for trial in searched.trials] == [
        f"{step}, {kind}" for step in steps for kind in ("fp32", "int8")
    ]
    assert all(trial.auc is None for trial in searched.trials)
    assert sorted(path.name for path in (searched.candidates / "bundles").iterdir()) == [f"0{n}" for n in range(1, 9)]

    manifest = Bundle.open(searched.bundle).manifest
    assert manifest.optimized.min_agreement == 0.01
    assert manifest.parity.photos == len(held_out_photos(find_photos(photos), required=True))
    verification = verify(searched.bundle, run=zero_shot, data=photos)
    assert (verification.passed, verification.checks[-1].name) == (True, "agreement")


def test_the_optimized_bundle_takes_new_words(searched, zero_shot, pictures, tmp_path):
    relabel(searched.bundle, zero_shot, [("green", "ring"), ("green", "cross")], tmp_path / "b")
    with Predictor(tmp_path / "b") as predictor:
        assert predictor.predict(pictures[:1])[0][0].state == "green"


def test_a_pruned_candidate_builds_for_tensorrt(searched):
    assert build(searched.candidates / "bundles" / "07", "tensorrt-rtx").encoder.stat().st_size


def test_pick_judges_on_the_same_photos(searched, photos, tmp_path):
    picked = pick(searched.candidates, photos, tmp_path / "b", min_agreement=1, seconds=0.02)
    assert [trial.agreement for trial in picked.trials] == [trial.agreement for trial in searched.trials]
    assert Bundle.open(picked.bundle).manifest.parity.top1_agreement == 1


def test_no_student_learns_from_the_photos_that_judge_it(zero_shot, photos):
    teacher = Teacher.open(zero_shot, zero_shot.parent / "pairs.csv", [photos], hold_out=True)
    assert sorted([*teacher.examples.paths, *teacher.held_out]) == find_photos(photos)
    assert 0.1 < len(teacher.held_out) / len(find_photos(photos)) < 0.3


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "Add --min-agreement"), (["--min-agreement", 0.9, "--max-auc-drop", 2], "need labelled photos")],
)
def test_a_budget_that_needs_labels_is_refused(zero_shot, photos, tmp_path, cli, flags, message):
    done = cli("optimize", zero_shot, photos, "--out", tmp_path / "b", *flags)
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert message in done.err
