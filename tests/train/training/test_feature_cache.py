import dataclasses
import os
import shutil
from typing import NamedTuple

import pytest
import torch

from czsl_core.images.prefetch import batched
from czsl_train.backbones import load_backbone
from czsl_train.training.feature_cache import FeatureCache
from tests.support.towers import save_hugging_face_vit


class Reading(NamedTuple):
    tokens: torch.Tensor
    computed: int  # how many photos went through the image encoder, not counting padding


def read_twice(config, photos, limit_gb=1):
    """Fill the cache, and read two epochs from it."""
    backbone, _ = load_backbone(config)
    pixels = backbone.preprocessing.load(photos[0])
    example = backbone.vision(torch.tensor(pixels[None]))
    counts = []
    backbone.vision.register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0].unique(dim=0))))

    cache = FeatureCache(backbone, example, limit_gb, torch.device("cpu"))
    cache.fill(photos)
    batches = list(batched(photos, 4))
    for _ in range(2):
        tokens = torch.cat([features.tokens for features in cache.batches(batches)])
    return Reading(tokens, computed=sum(counts))


def test_tokens_are_computed_once_across_runs(config, pictures, empty_cache):
    first = read_twice(config, pictures[:10])
    second = read_twice(config, pictures[:10])
    assert first.computed == 10
    assert second.computed == 0
    assert torch.equal(first.tokens, second.tokens)


def test_past_the_limit_training_continues_with_the_same_tokens(config, pictures, empty_cache, caplog):
    limited = read_twice(config, pictures[:10], limit_gb=2000e-9)
    sizes = [path.stat().st_size for path in empty_cache.glob("tokens/*/*")]
    assert len(sizes) == 4
    assert sum(sizes) <= 2000
    assert limited.computed == 4 + 2 * 6
    assert "6 photos go through the image encoder" in caplog.text
    unlimited = read_twice(config, pictures[:10])
    torch.testing.assert_close(limited.tokens, unlimited.tokens, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"resize": "pad"},
        {"layers": (0, 4)},
        {"token_grid": 1},
        {"image_size": 48},
        {"fast_decode": False},
        {"to_srgb": False},
        {"bit_depth": 12},
    ],
)
def test_other_settings_never_reuse_old_tokens(config, pictures, empty_cache, change):
    read_twice(config, pictures[:2])
    assert read_twice(dataclasses.replace(config, **change), pictures[:2]).computed == 2


def test_a_full_cache_evicts_what_was_used_least_recently(config, pictures, empty_cache):
    read_twice(config, pictures[:4], limit_gb=2000e-9)
    for path in empty_cache.glob("tokens/*/*"):
        os.utime(path, (0, 0))
    assert read_twice(config, pictures[2:6], limit_gb=2000e-9).computed == 2
    assert sum(path.stat().st_size for path in empty_cache.glob("tokens/*/*")) <= 2000


def test_a_changed_photo_or_a_damaged_entry_is_computed_again(config, pictures, empty_cache, tmp_path):
    photo = tmp_path / "photo.jpg"
    shutil.copy(pictures[0], photo)
    before = read_twice(config, [photo]).tokens
    (entry,) = empty_cache.glob("tokens/*/*")
    entry.write_bytes(bytes(entry.stat().st_size))
    assert torch.equal(read_twice(config, [photo]).tokens, before)
    shutil.copy(pictures[-1], photo)
    assert not torch.equal(read_twice(config, [photo]).tokens, before)


def test_other_weights_or_normalisation_never_reuse_old_tokens(config, pictures, empty_cache, tmp_path):
    config = dataclasses.replace(config, backbone=str(save_hugging_face_vit(tmp_path / "vit")), image_size=32)
    read_twice(config, pictures[:2])
    edits = [("preprocessor_config.json", b"0.5", b"0.4"), ("model.safetensors", b"\x80?", b"\x81?")]
    for name, old, new in edits:
        file = tmp_path / "vit" / name
        file.write_bytes(file.read_bytes().replace(old, new))
        assert read_twice(config, pictures[:2]).computed == 2
