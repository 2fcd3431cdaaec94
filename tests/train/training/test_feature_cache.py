import dataclasses
import shutil

import pytest
import torch

from czsl_core.images.prefetch import batched
from czsl_train.backbones import load_backbone
from czsl_train.training.feature_cache import FeatureCache
from tests.support.towers import save_hugging_face_vit


def read_twice(config, photos, limit_gb=1):
    """The tokens, and how many different photos went through the tower to fill the cache and give two epochs."""
    backbone = load_backbone(config)[0]
    example = backbone.vision(torch.tensor(backbone.preprocessing.load(photos[0])[None]))
    counts = []
    backbone.vision.register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0].unique(dim=0))))
    cache = FeatureCache(backbone, example, limit_gb, torch.device("cpu"))
    cache.fill(photos)
    epochs = [torch.cat([batch.tokens for batch in cache.batches(list(batched(photos, 4)))]) for _ in range(2)]
    return epochs[1], sum(counts)


def test_tokens_are_computed_once_across_runs(config, pictures, empty_cache):
    (first, computed), (second, recomputed) = read_twice(config, pictures[:10]), read_twice(config, pictures[:10])
    assert (computed, recomputed) == (10, 0)
    assert torch.equal(first, second)


def test_past_the_limit_training_goes_on_with_the_same_tokens(config, pictures, empty_cache, caplog):
    tokens, computed = read_twice(config, pictures[:10], limit_gb=2000e-9)
    sizes = [path.stat().st_size for path in empty_cache.glob("tokens/*/*")]
    assert len(sizes) == 4
    assert sum(sizes) <= 2000
    assert computed == 4 + 2 * 6
    assert "6 photos go through the tower" in caplog.text
    torch.testing.assert_close(tokens, read_twice(config, pictures[:10])[0], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    "change", [{"resize": "pad"}, {"layers": (0, 4)}, {"token_grid": 1}, {"image_size": 48}, {"fast_decode": False}]
)
def test_other_settings_never_meet_old_tokens(config, pictures, empty_cache, change):
    read_twice(config, pictures[:2])
    assert read_twice(dataclasses.replace(config, **change), pictures[:2])[1] == 2


def test_a_changed_photo_or_a_damaged_entry_is_computed_again(config, pictures, empty_cache, tmp_path):
    photo = tmp_path / "photo.jpg"
    shutil.copy(pictures[0], photo)
    before, _ = read_twice(config, [photo])
    (entry,) = empty_cache.glob("tokens/*/*")
    entry.write_bytes(bytes(entry.stat().st_size))
    assert torch.equal(read_twice(config, [photo])[0], before)
    shutil.copy(pictures[-1], photo)
    assert not torch.equal(read_twice(config, [photo])[0], before)


def test_other_weights_or_colour_scaling_never_meet_old_tokens(config, pictures, empty_cache, tmp_path):
    config = dataclasses.replace(config, backbone=str(save_hugging_face_vit(tmp_path / "vit")), image_size=32)
    read_twice(config, pictures[:2])
    for name, old, new in (("preprocessor_config.json", b"0.5", b"0.4"), ("model.safetensors", b"\x80?", b"\x81?")):
        (tmp_path / "vit" / name).write_bytes((tmp_path / "vit" / name).read_bytes().replace(old, new))
        assert read_twice(config, pictures[:2])[1] == 2
