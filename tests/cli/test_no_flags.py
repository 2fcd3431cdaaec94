"""What train, export, evaluate and predict do with no flags, on plain folders."""

import csv
import dataclasses
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import czsl
from czsl_core.data import folds as folds_module
from czsl_core.data import load_for_folds
from czsl_export import export_standalone
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import Bundle
from czsl_train.run import Run
from czsl_train.training.cross_validation import CrossValidation
from tests.support.files import contents
from tests.support.images import noisy_frame, scene


@pytest.fixture(scope="module")
def made(shapes, config, tmp_path_factory):
    """Folders of shapes with no red star, and their run and bundle. Only the model is not the default one."""
    root = tmp_path_factory.mktemp("no-flags")
    for row in csv.DictReader(shapes.read_text().splitlines()):
        if (row["state"], row["object"]) != ("red", "star"):
            (folder := root / "photos" / f"{row['state']}_{row['object']}").mkdir(parents=True, exist_ok=True)
            shutil.copy(shapes.parent / row["image"], folder)
    (root / "belt").mkdir()
    for seed in range(6):
        scene(seed, 64).save(root / "belt" / f"{seed}.png")
    plain = czsl.TrainConfig(backbone=config.backbone, text_tower=config.text_tower, image_size=64, epochs=3)
    plain = plain.updated({"learning_rate": 5e-3, "batch_size": 24})
    czsl.train(root / "photos", root / "run", plain)
    czsl.export(root / "run", root / "bundle")
    return SimpleNamespace(root=root, photos=root / "photos", run=root / "run", bundle=root / "bundle", config=plain)


def test_every_photo_is_trained_on_even_beside_a_saved_split(made, tmp_path):
    assert (Run.open(made.run).record.config.folds, len(Run.open(made.run).task().seen_pairs)) == (5, 35)
    assert czsl.evaluate(made.bundle, made.photos).out_of_fold
    photos = shutil.copytree(made.photos, tmp_path / "photos")
    czsl.split(photos)
    brief = made.config.updated({"epochs": 1})
    czsl.train(photos, tmp_path / "all", brief)
    czsl.train(photos, tmp_path / "split", brief, holdout="pairs")
    assert [len(Run.open(tmp_path / name).task().seen_pairs) for name in ("all", "split")] == [35, 25]


@pytest.mark.parametrize("cause", ["large", "fine-tuned"])
def test_a_costly_run_holds_out_once_and_then_trains_on_everything(made, tmp_path, monkeypatch, cause):
    if cause == "large":
        monkeypatch.setattr(folds_module, "_MAX_SCORES", 2000)
    czsl.train(made.photos, tmp_path / "run", made.config.updated({"epochs": 1, "augment": cause == "fine-tuned"}))
    run = Run.open(tmp_path / "run")
    (is_held_out,) = run.folds().is_held_out
    assert (run.record.config.folds, len(run.task().seen_pairs)) == (1, 35)
    assert czsl.evaluate(run.folder, made.photos).photos == is_held_out.sum() < len(is_held_out) / 2


def test_data_that_is_too_large_for_any_fold_is_split(made, tmp_path, monkeypatch):
    monkeypatch.setattr(folds_module, "_MAX_SCORES", 10)
    czsl.train(shutil.copytree(made.photos, tmp_path / "photos"), tmp_path / "run", made.config.updated({"epochs": 1}))
    assert not Run.open(tmp_path / "run").has_folds


def test_a_preset_keeps_the_papers_split(made, tmp_path):
    photos = shutil.copytree(made.photos, tmp_path / "photos")
    folds = czsl.TrainConfig.from_preset("ut-zappos").folds
    czsl.train(photos, tmp_path / "run", made.config.updated({"epochs": 1, "folds": folds}))
    assert not Run.open(tmp_path / "run").has_folds


def test_irrelevant_images_are_unsure_in_every_form_of_the_model(made, pictures, tmp_path):
    blanks = [np.full((64, 64, 3), level, np.uint8) for level in (0, 90, 255)]
    irrelevant = [*blanks, *(np.asarray(scene(seed, 64)) for seed in range(10, 15)), noisy_frame(64, 64)]
    with czsl.Predictor(made.bundle, "onnx-cpu") as predictor:
        answers = predictor.predict(irrelevant)
        relevant = predictor.predict(pictures)
    assert np.mean([answer.unsure for answer in answers]) > 0.75
    assert np.mean([answer.unsure for answer in relevant]) < 0.15

    export_standalone(made.bundle, tmp_path / "model.onnx")
    pixels = np.stack([*irrelevant, *(Bundle.open(made.bundle).manifest.framing.load(path) for path in pictures)])
    (confidences,) = cpu_session(tmp_path / "model.onnx").run(["confidences"], {"pixels": pixels})
    assert confidences[:, 0] == pytest.approx([answer[0].confidence for answer in [*answers, *relevant]], abs=2e-3)


def test_a_new_word_is_not_rejected_for_its_distance(made, tmp_path):
    rejection = czsl.relabel(made.bundle, made.run, [("red", "moon")], tmp_path / "moon").calibration.rejection
    assert Bundle.open(made.bundle).scorer.rejection.distance is not None
    assert rejection.distance is None


def test_a_run_and_a_bundle_hold_no_photo_and_no_path_of_the_data(made, tmp_path, monkeypatch):
    czsl.train(made.photos, tmp_path / "run", made.config.updated({"epochs": 1}), background=made.root / "belt")
    czsl.export(tmp_path / "run", tmp_path / "bundle")
    framing = Run.open(tmp_path / "run").record.framing
    photos = [*made.photos.glob("*/*"), *(made.root / "belt").iterdir()]
    rows = {framing.load(photo)[32].tobytes() for photo in photos}
    backbones = made.config.backbone.removesuffix("resnet").encode()  # which the user named, and a run must find again
    for name, data in contents(tmp_path).items():
        assert str(tmp_path.parent).encode() not in data.replace(backbones, b""), name
        assert not any(row in data for row in rows), name
        if name.suffix == ".safetensors" and name.stem != "expected":  # which are drawn
            assert not [
                array for array in load_file(tmp_path / name).values() if array.dtype == np.uint8 and array.size
            ]
    assert Bundle.open(tmp_path / "bundle").scorer.rejection.background.photos == 6

    monkeypatch.setenv("CZSL_CACHE", str(tmp_path / "another machine"))
    assert czsl.export(tmp_path / "run", tmp_path / "there").calibration.rejection.background.photos == 6
    with pytest.raises(czsl.CzslError, match="background photos, which have moved"):
        czsl.optimize(tmp_path / "run", made.photos, tmp_path / "fast")


def test_parity_uses_the_photos_while_they_are_there_and_else_synthetic_images(made, tmp_path, monkeypatch):
    assert Bundle.open(made.bundle).manifest.parity.photos == 32
    monkeypatch.setenv("CZSL_CACHE", str(tmp_path / "another machine"))
    manifest = czsl.export(made.run, tmp_path / "bundle")
    assert (manifest.parity, manifest.gpu_encoder.precision) == (None, "fp16")
    assert manifest.calibration == Bundle.open(made.bundle).manifest.calibration
    result = czsl.verify(tmp_path / "bundle", run=made.run, backend="onnx-cpu")
    assert (result.passed, result.parity.source) == (True, "synthetic images")


def edited(photos, folder, edit):
    for path in shutil.copytree(photos, folder).glob("*/*"):
        edit(path)
    return folder


def add_a_comment(path):
    data = path.read_bytes()
    path.write_bytes(data[:2] + b"\xff\xfe\x00\x06mine" + data[2:])


def enlarge_and_save_again(path):
    image = Image.open(path)
    image.resize((2 * image.width, 2 * image.height), Image.Resampling.BICUBIC).save(path, quality=95)


@pytest.mark.parametrize("edit", [add_a_comment, enlarge_and_save_again])
def test_edited_training_photos_are_still_scored_out_of_fold(made, tmp_path, edit):
    bundle = Bundle.open(made.bundle)
    photos = load_for_folds(edited(made.photos, tmp_path / "photos", edit)).split("train")
    np.testing.assert_array_equal(bundle.learned().identify(photos.paths), bundle.folds().photos)
    before, after = (czsl.evaluate(made.bundle, data) for data in (made.photos, tmp_path / "photos"))
    assert after.out_of_fold
    assert after.deployed.accuracy == pytest.approx(before.deployed.accuracy, abs=0 if edit is add_a_comment else 0.08)


def test_a_bundle_without_folds_leaves_out_its_training_photos(made, bundles, caplog):
    assert czsl.evaluate(bundles(), made.photos).photos == len(list(made.photos.glob("*/*_[vt][ae]*")))
    assert "photos are left out, because the model learned from them" in caplog.text


def test_a_student_is_not_judged_on_the_unlabelled_photos_that_it_learned_from(made, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for path in made.photos.glob("*/*"):
        add_a_comment(flat / shutil.copy(path, flat))
    with pytest.raises(czsl.CzslError, match="holds no images besides the data set's"):
        czsl.distill(made.run, made.photos, tmp_path / "student", unlabelled=[flat])
    czsl.distill(made.run, flat, tmp_path / "student", {"epochs": 1})
    with pytest.raises(czsl.CzslError, match="learned from these photos"):
        czsl.evaluate(tmp_path / "student", made.photos)
    with pytest.raises(czsl.CzslError, match="photos that it would be judged on"):
        czsl.optimize(made.run, made.photos, tmp_path / "fast", students=[str(tmp_path / "student")], minutes=0)


def test_a_killed_replacement_resumes_and_the_old_run_stays_whole(made, tmp_path, monkeypatch, cli):
    run = shutil.copytree(made.run, tmp_path / "run")
    train_fold = CrossValidation._train_fold
    trained = []

    def dying_once(self, fold):
        trained.append(fold)
        if len(trained) == 3:
            raise MemoryError
        train_fold(self, fold)

    monkeypatch.setattr(CrossValidation, "_train_fold", dying_once)
    with pytest.raises(MemoryError):
        czsl.train(made.photos, run, dataclasses.replace(made.config, epochs=1), force=True)
    assert Run.open(run).weights_checksum == Run.open(made.run).weights_checksum

    result = cli("train", made.photos, "--out", run, "--resume")
    assert trained == [0, 1, 2, 2, 3, 4]
    assert (Run.open(run).record.config.epochs, (run / "unfinished").exists()) == (1, False)
    assert "Wrote" in result.out
    assert cli("train", made.photos, "--out", run, "--resume").out.endswith("finished already, and is unchanged.\n")


def test_background_photos_that_show_the_objects_leave_a_usable_run(made, tmp_path, caplog):
    czsl.train(made.photos, tmp_path / "run", made.config.updated({"epochs": 1}), background=made.photos)
    assert "cannot tell the background photos" in caplog.text
    assert czsl.export(tmp_path / "run", tmp_path / "bundle").calibration.rejection.distance
    with pytest.raises(czsl.CzslError, match="cannot tell the background photos"):
        czsl.export(tmp_path / "run", tmp_path / "other", background=made.photos)


def test_a_first_try_prints_no_warning_and_no_jargon(made, pictures, cli, tmp_path, caplog):
    settings = [f"--set={name}={getattr(made.config, name)}" for name in ("backbone", "text_tower", "image_size")]
    results = [
        cli("train", made.photos, "--out", tmp_path / "run", "--epochs", 1, *settings),
        cli("export", tmp_path / "run", "--out", tmp_path / "bundle"),
        cli("predict", tmp_path / "bundle", pictures[0], "--backend", "onnx-cpu"),
    ]
    text = "".join(result.out + result.err for result in results)
    assert [result.status for result in results] == [0, 0, 0]
    assert not [word for word in ("Warning", "AUC", "HM", "bias", "ECE", "log space", "world") if word in text], text
