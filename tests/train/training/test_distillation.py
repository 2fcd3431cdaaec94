import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_runtime.selfcheck import query_errors
from czsl_train import distill, train
from czsl_train.backbones import load_backbone
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training import fit
from czsl_train.training.distillation import Teacher
from tests.support.towers import save_hugging_face_vit, save_timm


def text_matrices(folder):
    model = Model.load(Run.open(folder))
    return model.build_scorer(model.candidates("open")).matrices


def assert_same_text(student, teacher):
    student_matrices = text_matrices(student)
    teacher_matrices = text_matrices(teacher)
    assert student_matrices.keys() == teacher_matrices.keys()
    for name, matrix in student_matrices.items():
        assert np.array_equal(matrix, teacher_matrices[name])


def test_a_resnet_learns_a_clips_queries_and_keeps_its_text(runs, config, shapes, tmp_path):
    settings = {"backbone": config.backbone, "image_size": 32, "learning_rate": 5e-3, "batch_size": 12, "epochs": 24}
    distill(runs("clip"), shapes, tmp_path / "student", settings)
    assert_same_text(tmp_path / "student", runs("clip"))
    student = Run.open(tmp_path / "student")
    teacher = Run.open(runs("clip"))
    assert student.record.best is student.record.history[-1]
    assert student.record.history[-1].losses["scores"] < student.record.history[0].losses["scores"]
    # Unrelated queries would be 1.4 apart.
    assert np.median(query_errors(student.validation().queries, teacher.validation().queries)) < 1.1


@pytest.mark.parametrize("method", ["hpl", "probe", "zero-shot"])
def test_every_kind_of_method_can_be_distilled(clip_config, shapes, tmp_path, method):
    train(shapes, tmp_path / "teacher", clip_config.updated({"method": method, "epochs": 1}))
    distill(tmp_path / "teacher", shapes, tmp_path / "student", {"image_size": 24, "blocks": 1, "epochs": 2})
    assert_same_text(tmp_path / "student", tmp_path / "teacher")
    assert Run.open(tmp_path / "student").record.framing.size == 24


def test_a_student_starts_from_its_teachers_finetuned_image_encoder(config, shapes, tmp_path):
    train(shapes, tmp_path / "teacher", config.updated({"adapt": "unfreeze", "adapt_learning_rate": 0.01, "epochs": 1}))
    distill(tmp_path / "teacher", shapes, tmp_path / "student", {"epochs": 1, "adapt_learning_rate": 1e-12})
    student = Run.open(tmp_path / "student").weights()
    teacher = Run.open(tmp_path / "teacher").weights()
    names = [name for name in teacher if name.startswith("tower.")]
    assert names
    for name in names:
        assert np.allclose(student[name], teacher[name], atol=1e-6)


def test_unlabelled_photos_are_learned_from_but_never_the_data_sets_own(runs, shapes, pictures, tmp_path):
    (tmp_path / "more").mkdir()
    for picture in pictures[:5]:
        shutil.copy(picture, tmp_path / "more")
        Image.open(picture).rotate(90).save(tmp_path / "more" / f"turned-{picture.name}")
    examples = Teacher(Run.open(runs("resnet")), load_dataset(shapes), [tmp_path / "more"]).examples
    assert len(examples.paths) == 77
    assert [path.name.startswith("turned") for path in examples.unlabelled] == [True] * 5

    distill(runs("resnet"), shapes, tmp_path / "with", {"epochs": 1}, unlabelled=[tmp_path / "more"])
    distill(runs("resnet"), shapes, tmp_path / "without", {"epochs": 1})
    assert Run.open(tmp_path / "with").weights_checksum != Run.open(tmp_path / "without").weights_checksum
    with pytest.raises(CzslError, match="no images besides"):
        distill(runs("resnet"), shapes, tmp_path / "own", unlabelled=[shapes.parent / "pictures"])


def test_distilling_resumes_exactly_and_only_as_distilling(runs, shapes, tmp_path, monkeypatch):
    settings = {"image_size": 32, "epochs": 2}
    distill(runs("resnet"), shapes, tmp_path / "whole", settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(fit, "_log_epoch", lambda *_: 1 / 0)
        distill(runs("resnet"), shapes, tmp_path / "broken", settings)
    with pytest.raises(CzslError, match="Resume it with distill"):
        train(shapes, tmp_path / "broken", resume=True)
    distill(runs("resnet"), shapes, tmp_path / "broken", resume=True)
    assert Run.open(tmp_path / "broken").weights_checksum == Run.open(tmp_path / "whole").weights_checksum


def test_a_student_may_change_neither_the_text_side_nor_its_teacher(runs, shapes, tmp_path):
    with pytest.raises(CzslError, match="text matrices"):
        distill(runs("resnet"), shapes, tmp_path / "student", {"state_groups": 2})
    with pytest.raises(CzslError, match="replace its teacher"):
        distill(runs("resnet"), shapes, runs("resnet"), force=True)


@pytest.mark.parametrize("library", ["open_clip", "transformers", "timm"])
def test_blocks_are_dropped_and_tokens_merged(config, clip_config, tmp_path, library):
    if library == "transformers":
        config = config.updated({"backbone": str(save_hugging_face_vit(tmp_path)), "image_size": 32})
    elif library == "timm":
        sizes = {"embed_dim": 32, "depth": 4, "num_heads": 2, "patch_size": 8, "img_size": 32}
        folder = save_timm(tmp_path, "vit_tiny_patch16_224", **sizes)
        config = config.updated({"backbone": str(folder), "image_size": 32})
    else:
        config = clip_config
    backbone, _ = load_backbone(config.updated({"blocks": 2, "merge_before": [1]}))
    encoder = backbone.vision
    token_counts = []
    for block in encoder.blocks():
        block.register_forward_hook(lambda _, inputs, output: token_counts.append(inputs[0].shape[1]))
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    together = encoder(pixels)
    assert token_counts == [17, 10]
    assert torch.allclose(encoder(pixels[:1]).tokens, together.tokens[:1], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"merge_before": [2]}, "plain ViT"), ({"merge_before": [9]}, "from 0 to 4"), ({"blocks": 9}, "only 5")],
)
def test_work_that_an_image_encoder_cannot_drop_is_refused(config, settings, message):
    with pytest.raises(CzslError, match=message):
        load_backbone(config.updated(settings))
