"""Adapting the image encoder to small images of the photos' own shape, from training to an engine."""

import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from czsl import export, export_standalone, verify
from czsl_core import CzslError
from czsl_runtime import Predictor, build
from czsl_train import distill, train
from czsl_train.adaptation import recipe
from czsl_train.run import Run
from tests.support.image_text import save_transformers

QUICK = {"epochs": 1, "min_epoch_steps": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return str(save_transformers(tmp_path_factory.mktemp("siglip"), "siglip"))


@pytest.fixture(scope="module")
def wide(shapes, tmp_path_factory):
    folder = shutil.copytree(shapes.parent, tmp_path_factory.mktemp("wide") / "data")
    for path in (folder / "pictures").iterdir():
        Image.open(path).resize((96, 48)).save(path)
    return folder / shapes.name


@pytest.fixture(scope="module")
def adapted(siglip, wide, tmp_path_factory):
    """What `lora-all` makes, with a tiny default backbone."""
    folder = tmp_path_factory.mktemp("adapted") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "_IMAGE_SIZE", 24)
        patch.setattr("czsl_train.training.main.default_config", lambda _: recipe.TrainConfig(backbone=siglip))
        train(wide, folder, QUICK | {"adapt": "lora-all", "head_weight": 1.0})
    return folder


def test_the_encoder_is_adapted_at_the_photos_own_shape(adapted):
    record = Run.open(adapted).record
    assert (record.config.adapt, record.config.aspect_ratio, record.config.epochs) == ("lora-all", 2, 1)
    assert record.framing.shape == (16, 32)


@pytest.mark.parametrize(
    ("settings", "image_size", "epochs"),
    [({}, 112, 2), ({"epochs": 7}, 112, None), ({"backbone": "small"}, None, 2), ({"image_size": 160}, None, 2)],
)
def test_the_defaults_fill_only_what_the_user_left_open(pictures, settings, image_size, epochs):
    photos = pictures[:1] * 10_000
    defaults = recipe.adaptation_defaults({"adapt": "lora-all"} | settings, photos, None)
    assert (defaults.get("image_size"), defaults.get("epochs")) == (image_size, epochs)
    assert recipe.adaptation_defaults(settings, photos, None) == {}


def test_an_oblong_model_is_exported_built_and_served(adapted, wide, tmp_path):
    export(adapted, tmp_path / "b", data=wide, frame_size=(96, 48))
    assert verify(tmp_path / "b", run=adapted, data=wide).passed
    assert build(tmp_path / "b", "tensorrt-rtx").encoder.stat().st_size

    frame = np.asarray(Image.open(next((wide.parent / "pictures").iterdir())).convert("RGB"))
    with Predictor(tmp_path / "b", backend="onnx-cpu") as predictor:
        best = predictor.predict([frame])[0][0]
    (file, *_) = export_standalone(tmp_path / "b", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(file)
    (scores,) = session.run(["scores"], {"frames": frame[None]})
    assert scores[0, 0] == pytest.approx(best.score, rel=0.02)


def test_a_student_of_an_oblong_model_starts_from_its_positions(adapted, wide, tmp_path):
    frozen = {"adapt_learning_rate": 1e-12, "learning_rate": 1e-12, "keep": "last"}
    distill(adapted, wide, tmp_path / "turned", QUICK | frozen | {"aspect_ratio": 0.5})
    name = "tower.network.vit.embeddings.position_embedding.weight"
    teacher, student = (Run.open(run).weights()[name] for run in (adapted, tmp_path / "turned"))
    assert np.allclose(student, teacher[[1, 3, 1, 3, 5, 7, 5, 7]], atol=1e-6)


def test_a_backbone_that_takes_only_squares_says_so(clip_config, shapes, tmp_path):
    with pytest.raises(CzslError, match="aspect_ratio needs SigLIP"):
        train(shapes, tmp_path / "run", clip_config.updated({"image_size": 32, "aspect_ratio": 2.0}))
