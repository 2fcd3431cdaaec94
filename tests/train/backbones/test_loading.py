import dataclasses
import shutil

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from czsl_core import CzslError
from czsl_core.images.preprocess import Preprocessing
from czsl_train import TrainConfig
from czsl_train.backbones import load_backbone
from tests.support.towers import TINY_CLIP, save_hugging_face_vit, save_timm

PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype=np.uint8))


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture(scope="module")
def clips(clip_config):
    theirs, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{clip_config.backbone}")
    ours, _ = load_backbone(clip_config)
    return ours, theirs.eval().requires_grad_(False), preprocess


@pytest.mark.parametrize("prompt", ["a photo of rotten banana", "a photo of Faux Leather mid-calf boots", "x"])
def test_soft_prompts_of_real_tokens_equal_encode_text(clips, prompt):
    ours, theirs, _ = clips
    expected = theirs.encode_text(open_clip.tokenize([prompt]))
    tokens = ours.text.embed(prompt)[None]
    torch.testing.assert_close(ours.text.encode(tokens), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [(168, 224), (641, 480), (33, 32), (20, 31), (500, 37)])
def test_preprocessing_and_embedding_equal_open_clips(clips, size):
    ours, theirs, preprocess = clips
    width, height = size
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))
    pixels = torch.tensor(dataclasses.replace(ours.preprocessing, fast_resize=False).load(image)[None])
    expected = preprocess(image)[None]
    torch.testing.assert_close(ours.vision.normalise(pixels), expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(ours.vision(pixels).pooled, theirs.encode_image(expected), rtol=1e-4, atol=1e-4)
    for mode, resize in (("shortest", "crop"), ("longest", "pad"), ("squash", "squash")):
        transform = open_clip.image_transform(224, False, mean=(0, 0, 0), std=(1, 1, 1), resize_mode=mode)
        expected_pixels = (255 * transform(image)).round().permute(1, 2, 0)
        assert np.array_equal(Preprocessing(224, resize).load(image), expected_pixels)


def test_clip_brings_its_own_temperature_and_preprocessing(clips):
    ours, _, _ = clips
    assert ours.temperature == pytest.approx(0.07)
    assert ours.preprocessing == Preprocessing(32, "crop", to_srgb=True, fast_resize=True)


def test_a_tag_that_needs_quick_gelu_gets_it(clip_folder, clips, offline_hub, monkeypatch):
    """The tiny CLIP stands where OpenAI's weights would be cached, under a name whose config has plain GELU."""
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-16", {**TINY_CLIP, "quick_gelu": False})
    repo = offline_hub / "models--timm--vit_base_patch16_clip_224.openai"
    shutil.copytree(clip_folder, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    backbone, _ = load_backbone(TrainConfig(backbone="ViT-B-16:openai"))
    assert backbone.sources[0].revision == "a" * 40
    with_quick_gelu, _, _ = clips
    pixels = PIXELS[:, :32, :32]
    assert torch.equal(backbone.vision(pixels).pooled, with_quick_gelu.vision(pixels).pooled)


def test_a_failed_download_names_the_alternatives(offline_hub):
    with pytest.raises(CzslError, match=r"could not be downloaded.*local folder"):
        load_backbone(TrainConfig())


@pytest.mark.parametrize(
    ("name", "message"),
    [("ViT-B-16", "tags for it: openai"), ("huge", "no backbone 'huge'"), ("./no/folder", "no model at")],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(CzslError, match=message):
        load_backbone(TrainConfig(backbone=name))


def test_missing_weights_never_become_random_ones(config, clip_folder, tmp_path):
    shutil.copy(clip_folder / "open_clip_config.json", tmp_path)
    with pytest.raises(CzslError, match="holds no model"):
        load_backbone(TrainConfig(backbone=str(tmp_path)))
    weights = save_hugging_face_vit(tmp_path / "vit") / "model.safetensors"
    incomplete = {name: tensor for name, tensor in load_file(weights).items() if "cls_token" not in name}
    save_file(incomplete, weights)
    with pytest.raises(CzslError, match="lacks 1 weights"):
        load_backbone(dataclasses.replace(config, backbone=str(tmp_path / "vit")))


def test_other_weights_than_a_runs_are_refused(config):
    vision, text = load_backbone(config)[0].sources
    with pytest.raises(CzslError, match="checksum differs"):
        load_backbone(config, [dataclasses.replace(vision, checksum="0"), text])


def test_a_resnets_stages_are_pooled_to_one_grid_and_joined(config):
    encoder = load_backbone(config)[0].vision
    stages = encoder.network.forward_intermediates(encoder.normalise(PIXELS), intermediates_only=True)[1:]
    expected = torch.cat([torch.nn.functional.adaptive_avg_pool2d(stage, 2) for stage in stages], dim=1)
    pooled, tokens = encoder(PIXELS)
    torch.testing.assert_close(tokens, expected.flatten(2).transpose(1, 2))
    torch.testing.assert_close(pooled, expected.mean(dim=(2, 3)))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_vits_chosen_blocks_are_joined(config, tmp_path, library):
    if library == "timm":
        save_timm(tmp_path, "vit_tiny_patch16_224", embed_dim=32, depth=4, num_heads=2, patch_size=8)
    else:
        save_hugging_face_vit(tmp_path)
    config = dataclasses.replace(config, backbone=str(tmp_path), layers=(1, -1))
    encoder = load_backbone(config)[0].vision
    pooled, tokens = encoder(PIXELS)
    images = encoder.normalise(PIXELS)
    last = encoder.network.forward_features(images) if library == "timm" else encoder.bare(images)
    assert tokens.shape == (2, 64, 64)
    torch.testing.assert_close(pooled[:, 32:], last[:, 0])
    torch.testing.assert_close(tokens[:, :, 32:], last[:, 1:])

    coarse_backbone, _ = load_backbone(dataclasses.replace(config, token_grid=4))
    coarse = coarse_backbone.vision(PIXELS).tokens
    torch.testing.assert_close(coarse[:, 0], tokens[:, [0, 1, 8, 9]].mean(dim=1))
    with pytest.raises(CzslError, match="from 0 to 3"):
        load_backbone(dataclasses.replace(config, layers=(4,)))


def test_soft_prompts_pass_through_the_real_bert(config):
    text = load_backbone(dataclasses.replace(config, text_layers=2))[0].text
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.text_tower)
    model = transformers.AutoModel.from_pretrained(config.text_tower)
    tokens = tokenizer("a photo of hat", return_tensors="pt")
    expected = model(**tokens).last_hidden_state.mean(dim=1)
    torch.testing.assert_close(text.encode(text.embed("a photo of hat")[None]), expected)
