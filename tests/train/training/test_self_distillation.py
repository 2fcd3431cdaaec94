import shutil

import numpy as np
import pytest
import torch

from czsl_core import CzslError
from czsl_core.vocabulary import Vocabulary
from czsl_export.inference.extend_vocabulary import load_with_vocabulary
from czsl_runtime.selfcheck import query_errors
from czsl_train import distill, train
from czsl_train.adaptation.positions import corner_positions, nearest_positions, patch_grid
from czsl_train.adaptation.pruning import keep_channels, mlp_layers
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training import fit
from czsl_train.training.channel_pruning import prune_channels
from czsl_train.training.distillation import Teacher
from tests.support.image_text import save_open_clip, save_transformers

QUICK = {"min_epoch_steps": 0, "epochs": 1, "keep": "last"}
IMITATION = {"losses": {"queries": 1.0}, "epochs": 2, "keep": "last", "augment": False}
UNTRAINED = {**QUICK, "adapt_learning_rate": 1e-12, "learning_rate": 1e-12}


def error(student, teacher):
    return np.median(query_errors(Run.open(student).validation().queries, Run.open(teacher).validation().queries))


def test_positions_keep_their_prefix_and_take_the_nearest_patch():
    table = torch.arange(17.0)[:, None]
    assert nearest_positions(table, (4, 4), (2, 2)).flatten().tolist() == [0, 6, 8, 14, 16]
    assert torch.equal(nearest_positions(table[None], (4, 4), (4, 4)), table[None])


def test_a_smaller_grid_can_be_cut_from_any_corner():
    table = torch.arange(10.0)[:, None]
    corners = [corner.flatten().tolist() for corner in corner_positions(table, (3, 3), (1, 2))]
    assert corners == [[0, 1, 2], [0, 2, 3], [0, 7, 8], [0, 8, 9]]
    assert corner_positions(table, (3, 3), (2, 4)) == []


def test_a_student_starts_from_the_positions_that_match_its_teacher_best(runs, shapes, tmp_path, monkeypatch):
    def spoiled(*arguments):
        return 50 * nearest_positions(*arguments).flip(-1)

    monkeypatch.setattr("czsl_train.training.warm_start.nearest_positions", spoiled)
    distill(runs("clip"), shapes, tmp_path / "chosen", UNTRAINED | {"image_size": 24})
    monkeypatch.setattr("czsl_train.training.warm_start.corner_positions", lambda *_: [])
    distill(runs("clip"), shapes, tmp_path / "forced", UNTRAINED | {"image_size": 24})
    assert error(tmp_path / "chosen", runs("clip")) < error(tmp_path / "forced", runs("clip"))


def test_an_oblong_grid_takes_rows_and_columns_apart():
    assert nearest_positions(torch.arange(16.0)[:, None], (4, 4), (1, 2)).flatten().tolist() == [9, 11]
    assert nearest_positions(torch.arange(6.0)[:, None], (2, 3), (3, 1)).flatten().tolist() == [1, 4, 4]


@pytest.mark.parametrize(
    ("side", "aspect_ratio", "grid"),
    [(6, 1, (6, 6)), (6, 0.75, (7, 5)), (7, 1.33, (6, 8)), (6, 1.78, (4, 9)), (1, 3, (1, 1))],
)
def test_the_grid_has_the_photos_shape_and_no_more_patches(side, aspect_ratio, grid):
    assert patch_grid(side, aspect_ratio) == grid


def test_a_student_of_the_same_size_starts_as_its_teacher(runs, shapes, tmp_path):
    distill(runs("clip"), shapes, tmp_path / "student", UNTRAINED)
    assert error(tmp_path / "student", runs("clip")) < 5e-3  # the teacher's features were cached in fp16


@pytest.mark.parametrize(
    ("save", "family", "settings"),
    [
        (save_transformers, "siglip", {"image_size": 24, "mlp_share": 0.5, "skip_blocks": [1]}),
        (save_transformers, "clip", {"image_size": 24}),
        (save_open_clip, "siglip", {"image_size": 48, "mlp_share": 0.5, "skip_blocks": [0]}),
        (save_open_clip, "convnext", {"image_size": 32}),
    ],
)
def test_a_cheaper_encoder_learns_the_full_ones_queries(clip_config, shapes, tmp_path, save, family, settings):
    backbone = save(tmp_path / "backbone", family)
    train(shapes, tmp_path / "teacher", clip_config.updated({"backbone": str(backbone), "method": "zero-shot"}))
    distill(tmp_path / "teacher", shapes, tmp_path / "before", settings | UNTRAINED)
    distill(tmp_path / "teacher", shapes, tmp_path / "after", settings | IMITATION)
    assert error(tmp_path / "after", tmp_path / "teacher") < 0.9 * error(tmp_path / "before", tmp_path / "teacher")

    # Loading merges the low-rank updates, and must give what was validated with them apart.
    run = Run.open(tmp_path / "after")
    stored = run.validation()
    differences = np.abs(Model.load(run).encode(stored.pixels[:1]) - stored.queries).max(axis=(1, 2))
    assert differences.min() < 1e-3


def cut_without_fitting(expand, contract, _, kept):
    keep_channels(expand, contract, kept)


def test_the_kept_channels_stand_in_for_the_pruned_ones(runs, shapes, tmp_path, monkeypatch):
    settings = {**UNTRAINED, "mlp_share": 0.5}
    distill(runs("clip"), shapes, tmp_path / "fitted", settings)
    monkeypatch.setattr("czsl_train.training.channel_pruning._narrow", cut_without_fitting)
    distill(runs("clip"), shapes, tmp_path / "cut", settings)
    assert error(tmp_path / "fitted", runs("clip")) < 0.3 * error(tmp_path / "cut", runs("clip"))
    layers = mlp_layers(Model.load(Run.open(tmp_path / "fitted")).tower)
    assert sum(expand.out_features for expand, _ in layers.values()) == 256
    with pytest.raises(CzslError, match="pruned further"):
        distill(tmp_path / "fitted", shapes, tmp_path / "wider", {"mlp_share": 1.0})


@pytest.mark.parametrize("idle", [0, 1])
def test_the_mlp_that_matters_least_gives_up_its_channels(runs, pictures, idle):
    model = Model.load(Run.open(runs("clip")))
    model = model.pretrained(EncoderSpec(model.record.config.backbone, mlp_share=0.5, adapt="lora-all"))
    layers = mlp_layers(model.tower)
    layers[idle][1].weight.mul_(1e-3)
    prune_channels(model, pictures)
    assert (layers[idle][0].out_features, layers[1 - idle][0].out_features) == (16, 240)


def test_a_pruned_student_passes_its_widths_on(runs, shapes, tmp_path):
    distill(runs("clip"), shapes, tmp_path / "half", UNTRAINED | {"mlp_share": 0.5})
    distill(tmp_path / "half", shapes, tmp_path / "same", UNTRAINED)
    assert error(tmp_path / "same", tmp_path / "half") < 1e-3
    distill(tmp_path / "half", shapes, tmp_path / "quarter", UNTRAINED | {"mlp_share": 0.25})
    layers = mlp_layers(Model.load(Run.open(tmp_path / "quarter")).tower)
    assert sum(expand.out_features for expand, _ in layers.values()) == 128


def test_a_pruned_student_takes_new_words(runs, shapes, tmp_path):
    distill(runs("clip"), shapes, tmp_path / "half", UNTRAINED | {"mlp_share": 0.5})
    run = Run.open(tmp_path / "half")
    extended = load_with_vocabulary(run, run.record.vocabulary.joined(Vocabulary(("purple",), ("hat",))))
    pixels = run.validation().pixels
    assert np.allclose(extended.encode(pixels), Model.load(run).encode(pixels), atol=1e-4)


def test_with_labels_a_student_learns_them_and_keeps_its_best_epoch(runs, shapes, tmp_path):
    kept = distill(runs("clip"), shapes, tmp_path / "student", {"image_size": 24, "epochs": 3})
    history = Run.open(tmp_path / "student").record.history
    assert history[0].losses.keys() == {"labels", "scores", "queries"}
    assert history[-1].losses["labels"] < history[0].losses["labels"]
    assert kept.merit >= max(epoch.merit for epoch in history)


@pytest.mark.parametrize("minds", [False, True])
def test_photos_are_not_mirrored_if_the_teacher_tells_left_from_right(runs, shapes, minds):
    teacher = Teacher.open(runs("clip"), shapes, ())
    pairs = teacher.model.build_scorer(teacher.model.task.known_pairs).matrices["pairs"]

    def encode(pixels):
        rows = pixels.astype(float).sum(axis=(1, 3))
        is_left = rows[:, :16].sum(axis=1) > rows[:, 16:].sum(axis=1)
        return np.repeat(100 * pairs[np.where(is_left & minds, 0, -1), None], 3, axis=1)

    teacher.model.encode = encode
    assert teacher.student_config({}).augment != minds


def test_a_run_with_folds_gives_its_students_no_labels(clip_config, shapes, tmp_path):
    train(shapes, tmp_path / "teacher", clip_config.updated({"folds": 2, "epochs": 1}))
    kept = distill(tmp_path / "teacher", shapes, tmp_path / "student", QUICK)
    assert kept.losses.keys() == {"scores", "queries"}
    with pytest.raises(CzslError, match="flatter"):
        distill(tmp_path / "teacher", shapes, tmp_path / "other", {"losses": {"labels": 1.0}})


def test_a_time_limit_shortens_the_schedule_beforehand(runs, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("czsl_train.training.time_limit._seconds_per_photo", lambda *_: 1.0)
    settings = {"batch_size": 2, "min_epoch_steps": 0}
    distill(runs("clip"), shapes, tmp_path / "student", settings, minutes=4)
    run = Run.open(tmp_path / "student")
    config, validated = run.record.config, len(run.validation().labels)
    planned = config.epochs * config.max_epoch_steps * 2.2 + (config.epochs + 1) * validated * 0.45
    assert run.record.finished
    assert 220 < planned <= 240
    with pytest.raises(CzslError, match="time limit"):
        distill(runs("clip"), shapes, tmp_path / "none", settings, minutes=1)
    with pytest.raises(CzslError, match="nothing to shorten"):
        distill(runs("resnet"), shapes, tmp_path / "none", minutes=1)
    assert not (tmp_path / "none").exists()


def test_it_needs_no_labels_and_resumes_exactly(runs, pictures, tmp_path, cli, monkeypatch):
    photos = tmp_path / "photos"
    photos.mkdir()
    for picture in pictures[:16]:
        shutil.copy(picture, photos)
    settings = {**QUICK, "image_size": 24, "mlp_share": 0.5, "epochs": 2}
    distill(runs("clip"), photos, tmp_path / "whole", settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(fit, "_log_epoch", lambda *_: 1 / 0)
        distill(runs("clip"), photos, tmp_path / "broken", settings)
    done = cli("distill", runs("clip"), photos, "--out", tmp_path / "broken", "--resume")
    assert "no labelled photos" in done.out
    assert Run.open(tmp_path / "broken").weights_checksum == Run.open(tmp_path / "whole").weights_checksum


def test_what_cannot_be_pruned_is_refused(runs, clip_config, shapes, tmp_path):
    with pytest.raises(CzslError, match="Set adapt to lora-all"):
        train(shapes, tmp_path / "run", clip_config.updated({"mlp_share": 0.5}))
    with pytest.raises(CzslError, match="Only a plain ViT"):
        distill(runs("resnet"), shapes, tmp_path / "run", {"mlp_share": 0.5})
    with pytest.raises(CzslError, match="some of the blocks from 0 to 1"):
        distill(runs("clip"), shapes, tmp_path / "run", {"skip_blocks": [0, 1]})
