"""The CPU's autocast rounds as a GPU's does, so these run on any machine, if slowly."""

import pytest
import torch

from czsl_core.log import log
from czsl_train import devices, train
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training import features, precision
from czsl_train.training.features import FeatureSource


@pytest.fixture
def model(runs, empty_cache, monkeypatch, caplog):
    """A tiny CLIP, which lists the type of each batch that it computes."""
    model = Model.load(Run.open(runs("clip")))
    model.dtypes = []
    layer = next(module for module in model.tower.modules() if isinstance(module, torch.nn.Conv2d))
    layer.register_forward_hook(lambda _, __, output: model.dtypes.append(output.dtype))
    monkeypatch.setattr(precision, "inference_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(precision, "_MIN_PHOTOS", 20)
    caplog.set_level("INFO", log.name)
    return model


def embed(model, photos, **settings):
    source = FeatureSource(model, model.method.setup.config.updated(settings))
    source.prepare((), photos)
    return torch.cat([batch.pooled for batch in source.for_evaluation(photos)])


def spoil_16_bits(model, factor):
    def spoil(_, __, output):
        return output._replace(pooled=output.pooled * factor) if torch.is_autocast_enabled("cpu") else None

    model.tower.register_forward_hook(spoil)


def test_16_bits_are_used_where_the_sample_agrees_and_cached_apart(model, pictures, caplog):
    fast = embed(model, pictures)
    assert model.dtypes == [torch.float32] + 3 * [torch.bfloat16]
    assert "so the image encoder runs in bf16" in caplog.text
    assert torch.equal(embed(model, pictures[::-1]).flip(0), fast)
    assert len(model.dtypes) == 4  # not even the sample is computed again

    exact = embed(model, pictures, feature_precision="fp32")
    assert model.dtypes[4:] == 2 * [torch.float32]
    assert 0 < ((fast - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.03


@pytest.mark.parametrize(("factor", "message"), [(1.1, "so the image encoder runs in fp32"), (torch.inf, "overflows")])
def test_a_backbone_that_16_bits_spoil_runs_in_fp32(model, pictures, caplog, factor, message):
    spoil_16_bits(model, factor)
    assert torch.equal(embed(model, pictures), embed(model, pictures, feature_precision="fp32"))
    assert model.dtypes.count(torch.bfloat16) == 1
    assert message in caplog.text


def test_a_few_photos_are_not_worth_a_sample(model, pictures):
    embed(model, pictures[:19])
    assert set(model.dtypes) == {torch.float32}


def test_augmented_photos_are_encoded_in_the_checked_precision(model, pictures, monkeypatch):
    monkeypatch.setattr(features, "autocast_dtype", lambda _: torch.bfloat16)
    spoil_16_bits(model, 1.1)
    source = FeatureSource(model.train(), model.method.setup.config.updated({"augment": True}))
    source.prepare(pictures, ())
    next(source.for_training([pictures[:2]], [[0, 1]]))
    assert model.dtypes[-1] == torch.float32


@pytest.mark.parametrize(("factor", "dtype"), [(1.0, torch.bfloat16), (1.1, torch.float32)])
def test_a_cpu_fine_tunes_in_the_checked_precision(model, pictures, factor, dtype):
    spoil_16_bits(model, factor)
    source = FeatureSource(model.train(), model.method.setup.config.updated({"adapt": "lora-all"}))
    source.prepare(pictures, ())
    next(source.for_training([pictures[:2]], [[0, 1]]))
    assert model.dtypes[-1] == dtype
    source.queries(pictures[:2])
    assert model.dtypes[-1] == torch.float32  # the stem
    assert not torch.is_autocast_enabled("cpu")


def test_a_fine_tuned_encoder_runs_once_for_each_validation(model, pictures):
    source = FeatureSource(model, model.method.setup.config.updated({"adapt": "lora-all"}))
    source.queries(pictures[:4])
    source.queries(pictures[:4])
    assert len(model.dtypes) == 1
    source.for_training([], [])
    source.queries(pictures[:4])
    assert len(model.dtypes) == 2


def test_a_gpus_training_precision_is_not_taken_for_validation(shapes, clip_config, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "autocast_dtype", lambda _: torch.bfloat16)
    train(shapes, tmp_path / "run", clip_config.updated({"adapt": "lora", "epochs": 1}))
    run = Run.open(tmp_path / "run")
    stored = run.validation()
    queries = Model.load(run).encode(stored.pixels[:1])
    assert abs(queries - stored.queries).max(axis=(1, 2)).min() < 1e-3


@pytest.mark.parametrize(
    ("device", "capabilities", "expected"),
    [
        ("cuda", {}, torch.float16),
        ("cpu", {"avx512_bf16": True}, torch.bfloat16),
        ("cpu", {"amx_bf16": True}, torch.bfloat16),
        ("cpu", {"avx512_f": True, "avx512_bf16": False}, torch.float32),
        ("mps", {"avx512_bf16": True}, torch.float32),
    ],
)
def test_only_a_type_that_the_hardware_has_is_tried(monkeypatch, device, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert devices.inference_dtype(torch.device(device)) == expected
