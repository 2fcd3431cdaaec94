"""What the encoder is, what it learns from and how it is validated are independent of each other."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import czsl
from czsl_core.images.checksum import short_checksums
from czsl_runtime.selfcheck import query_errors
from czsl_train.adaptation.pruning import keep_channels
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training.cross_validation import CrossValidation
from czsl_train.training.features import FeatureSource
from czsl_train.training.trainer import Trainer
from tests.support.image_text import save_transformers

CHEAP = {"adapt": "lora-all", "image_size": 24, "epochs": 2, "adapt_learning_rate": 2e-3}


@pytest.fixture(scope="module")
def siglip_config(clip_config, tmp_path_factory):
    return clip_config.updated({"backbone": str(save_transformers(tmp_path_factory.mktemp("siglip"), "siglip"))})


@pytest.fixture(scope="module")
def unlabelled(shapes, pictures, tmp_path_factory):
    """30 new photos, among copies of all the data set's."""
    folder = shutil.copytree(shapes.parent / "pictures", tmp_path_factory.mktemp("more") / "photos")
    for picture in pictures[:30]:
        Image.open(picture).rotate(90).save(folder / f"turned-{picture.name}")
    return folder


@pytest.fixture(scope="module")
def everything(shapes, siglip_config, unlabelled, tmp_path_factory):
    """A run of all at once, and for each of its models the first weights and the photos that it learned from."""
    folder = tmp_path_factory.mktemp("everything") / "run"
    starts, photos = [], {}
    for_training, run_stage = FeatureSource.for_training, CrossValidation._run_stage

    def recording_photos(self, batches, seeds):
        photos.setdefault(len(starts) - 1, set()).update(path for batch in batches for path in batch)
        return for_training(self, batches, seeds)

    def recording_start(self, stage, trainer, *arguments):
        starts.append(trainer._model.weights())
        run_stage(self, stage, trainer, *arguments)

    config = siglip_config.updated({**CHEAP, "losses": {"labels": 1, "embedding": 1}, "folds": 2, "keep": "last"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureSource, "for_training", recording_photos)
        patch.setattr(CrossValidation, "_run_stage", recording_start)
        czsl.train(shapes, folder, config, unlabelled=[unlabelled])
    return Run.open(folder), starts, photos


def test_lora_at_a_smaller_size_learns_from_labels_a_teacher_and_unlabelled_photos_with_folds(everything, tmp_path):
    run, _, photos = everything
    first, last = run.record.history
    assert last.losses["embedding"] != first.losses["embedding"]
    assert last.losses["base"] < first.losses["base"]
    assert sum(path.name.startswith("turned") for path in photos[2]) == 30
    assert any(name.endswith(".up") and weight.any() for name, weight in run.weights().items())

    manifest = czsl.export(run.folder, tmp_path / "bundle")
    assert (manifest.framing.size, manifest.parity.top1_agreement, manifest.calibration.out_of_fold) == (24, 1, True)


def test_no_folds_encoder_saw_its_held_out_photos(everything):
    run, starts, photos = everything
    folds = run.folds()
    for fold, is_held_out in enumerate(folds.is_held_out):
        seen = np.isin(folds.photos, short_checksums(list(photos[fold])))
        np.testing.assert_array_equal(seen, ~is_held_out)

    # Nor does a fold start from what another learned.
    encoder = [name for name in starts[0] if name.startswith("tower.")]
    assert any(not np.array_equal(starts[0][name], run.weights()[name]) for name in encoder)
    assert all(np.array_equal(start[name], starts[0][name]) for start in starts[1:] for name in encoder)


def test_an_adapted_fold_that_is_killed_resumes_after_its_last_epoch(everything, shapes, unlabelled, tmp_path):
    run, _, _ = everything
    train_epoch = Trainer.train_epoch
    numbers = []

    def dying_once(self, number, stop):
        numbers.append(number)
        if len(numbers) == 4:
            raise MemoryError
        return train_epoch(self, number, stop)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", dying_once)
        with pytest.raises(MemoryError):
            czsl.train(shapes, tmp_path / "run", run.record.config, unlabelled=[unlabelled])
        czsl.train(shapes, tmp_path / "run", resume=True, unlabelled=[unlabelled])
    assert numbers == [1, 2, 1, 2, 2, 1, 2]
    assert Run.open(tmp_path / "run").weights_checksum == run.weights_checksum


def test_a_student_learns_from_labels_and_its_teacher_and_its_text_side_follows(runs, shapes, unlabelled, tmp_path):
    losses = {"labels": 1, "scores": 1, "queries": 1}
    settings = {**CHEAP, "losses": losses, "freeze_text": False, "keep": "last", "min_epoch_steps": 0}
    czsl.distill(runs("clip"), shapes, tmp_path / "student", settings, unlabelled=[unlabelled])
    student = Run.open(tmp_path / "student")
    assert student.record.history[-1].losses.keys() >= {"base", "state", "object", "scores", "queries"}
    own, teachers = (Model.load(run) for run in (student, Run.open(runs("clip"))))
    pairs = own.candidates("open")
    assert not np.allclose(own.build_scorer(pairs).matrices["pairs"], teachers.build_scorer(pairs).matrices["pairs"])
    assert czsl.export(student.folder, tmp_path / "bundle").parity.top1_agreement == 1


def test_train_prunes_by_what_the_channels_do(shapes, siglip_config, tmp_path, monkeypatch):
    still = {"adapt": "lora-all", "adapt_learning_rate": 1e-12, "learning_rate": 1e-12, "epochs": 1}

    def queries(name, mlp_share):
        czsl.train(shapes, tmp_path / name, siglip_config.updated({**still, "mlp_share": mlp_share}))
        return Run.open(tmp_path / name).validation().queries

    whole, fitted = queries("whole", 1.0), queries("fitted", 0.5)
    monkeypatch.setattr(
        "czsl_train.training.channel_pruning._narrow",
        lambda expand, contract, _, kept: keep_channels(expand, contract, torch.arange(len(kept))),
    )
    assert np.median(query_errors(fitted, whole)) < 0.5 * np.median(query_errors(queries("cut", 0.5), whole))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "losses={lables=1}"], "no loss 'lables'"),
        (["--set", "losses={labels=0}"], "a weight above 0"),
        (["--set", "losses={scores=1}"], "needs a run to learn from"),
        (["--set", "losses={embedding=1}"], "which is frozen"),
        (["--unlabelled", "."], "learns nothing from unlabelled photos"),
    ],
)
def test_losses_that_cannot_work_are_refused_before_any_download(cli, shapes, tmp_path, flags, message):
    result = cli("train", shapes, "--out", tmp_path / "run", *flags)
    assert result.status == 2
    assert message in result.err


def test_a_student_that_could_not_be_judged_honestly_is_refused(runs, everything, shapes, unlabelled, tmp_path):
    for teacher, data, settings, message in [
        (runs("resnet"), shapes, {"folds": 2}, "takes no folds"),
        (everything[0].folder, shapes, {"freeze_text": False}, "must keep freeze_text"),
        (runs("resnet"), unlabelled, {"keep": "best"}, "no epoch is the best"),
    ]:
        with pytest.raises(czsl.CzslError, match=message):
            czsl.distill(teacher, data, tmp_path / "student", settings)


def test_a_student_continues_its_teachers_lora(everything, shapes, tmp_path):
    teacher, _, _ = everything
    still = {"adapt_learning_rate": 1e-12, "learning_rate": 1e-12, "min_epoch_steps": 0}
    czsl.distill(teacher.folder, shapes, tmp_path / "student", still)
    student = Run.open(tmp_path / "student").weights()
    assert all(np.allclose(student[name], weight, atol=1e-6) for name, weight in teacher.weights().items())
    with pytest.raises(czsl.CzslError, match="Remove the setting lora_rank"):
        czsl.distill(teacher.folder, shapes, tmp_path / "other", {"lora_rank": 2})


def test_with_a_frozen_text_side_the_rest_trains_or_training_is_refused(shapes, clip_config, tmp_path):
    frozen = clip_config.updated({"freeze_text": True, "epochs": 2})
    czsl.train(shapes, tmp_path / "hgrl", frozen)
    first, last = (epoch.losses for epoch in Run.open(tmp_path / "hgrl").record.history)
    assert last["base"] == pytest.approx(first["base"], rel=1e-4)
    assert last["state"] < first["state"]
    for method, message in (("csp", "nothing to train"), ("probe", "starts at zero")):
        with pytest.raises(czsl.CzslError, match=message):
            czsl.train(shapes, tmp_path / method, frozen.updated({"method": method}))


def test_the_full_size_backbone_teaches_on_the_photos_that_can_be_read(
    shapes, siglip_config, unlabelled, tmp_path, caplog
):
    folder = shutil.copytree(unlabelled, tmp_path / "photos")
    (folder / "damaged.jpg").write_bytes(b"not a photo")
    config = siglip_config.updated({**CHEAP, "losses": {"embedding": 1}, "keep": "last"})
    with pytest.raises(czsl.ImageError, match="--skip-unreadable"):
        czsl.train(shapes, tmp_path / "run", config, unlabelled=[folder])
    czsl.train(shapes, tmp_path / "run", config, unlabelled=[folder], skip_unreadable=True)
    assert "Leaving out 1 photos" in caplog.text
    first, last = Run.open(tmp_path / "run").record.history
    assert last.losses["embedding"] < first.losses["embedding"]
