"""Every family of image-text backbone against its own library."""

import json
import shutil

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image

from czsl_core import CzslError
from czsl_train import TrainConfig
from czsl_train.backbones import load_backbone
from czsl_train.backbones.open_clip import check_clip_config
from tests.support.image_text import OPEN_CLIP, save_open_clip, save_transformers
from tests.support.towers import TINY_CLIP

PROMPTS = ("a photo of rotten banana", "x")
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8))


def assert_same_embeddings(backbone, images, embed_images, embed_text):
    pixels = torch.tensor(backbone.preprocessing.load(IMAGE)[None])
    torch.testing.assert_close(backbone.vision.normalise(pixels), images, rtol=0, atol=1e-5)
    torch.testing.assert_close(backbone.vision(pixels).pooled, embed_images(images), rtol=0, atol=1e-4)
    backbone.vision.fold_branches()
    torch.testing.assert_close(backbone.vision(pixels).pooled, embed_images(images), rtol=0, atol=1e-4)
    for prompt in PROMPTS:
        tokens = backbone.text.embed(prompt)[None].requires_grad_()
        ours = backbone.text.encode(tokens)
        torch.testing.assert_close(ours, embed_text(prompt), rtol=0, atol=1e-4)
        (gradient,) = torch.autograd.grad(ours.square().sum(), tokens)
        assert gradient.abs().sum(dim=2).all()  # it reaches every token
    assert backbone.aligned


@pytest.mark.parametrize("family", ["siglip", "siglip2", "clip"])
def test_embeddings_equal_those_of_transformers(tmp_path, family):
    save_transformers(tmp_path, family)
    backbone, _ = load_backbone(TrainConfig(backbone=str(tmp_path), fast_resize=False))
    model = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    padding = {} if family == "clip" else {"padding": "max_length", "max_length": 64}
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")

    def embed_images(images):
        return model.get_image_features(images).pooler_output

    def embed_text(text):
        ids = tokenizer(text, return_tensors="pt", **padding).input_ids
        return model.get_text_features(ids).pooler_output

    images = processor(IMAGE, return_tensors="pt").pixel_values
    assert_same_embeddings(backbone, images, embed_images, embed_text)
    assert backbone.temperature == pytest.approx(1 / model.logit_scale.exp().item())
    with pytest.raises(CzslError, match="Shorten the labels"):
        backbone.text.encode(backbone.text.embed("a" * 80)[None])


@pytest.mark.parametrize("family", OPEN_CLIP)
def test_embeddings_equal_those_of_open_clip(tmp_path, family):
    save_open_clip(tmp_path, family)
    backbone, _ = load_backbone(TrainConfig(backbone=str(tmp_path)))
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    tokenizer = open_clip.get_tokenizer(f"local-dir:{tmp_path}")
    model.eval().requires_grad_(False)
    assert_same_embeddings(
        backbone, preprocess(IMAGE)[None], model.encode_image, lambda text: model.encode_text(tokenizer([text]))
    )


def test_siglip_is_resized_alike_for_training_and_for_distilling(tmp_path):
    resized = TrainConfig(backbone=str(save_transformers(tmp_path, "siglip")), image_size=48)
    pixels = torch.randint(256, (1, 48, 48, 3), dtype=torch.uint8)
    frozen, adapted, old = (
        load_backbone(resized.updated(settings))[0].vision(pixels).pooled
        for settings in ({}, {"adapt": "lora-all"}, {"nearest_positions": False})
    )
    assert torch.equal(frozen, adapted)
    assert not torch.allclose(frozen, old, atol=1e-3)


@pytest.mark.parametrize(("save", "family"), [(save_transformers, "siglip"), (save_open_clip, "pe-core")])
def test_a_backbone_can_be_resized_truncated_or_lend_its_text_encoder(config, tmp_path, save, family):
    save(tmp_path, family)
    pixels = torch.zeros(1, 48, 48, 3, dtype=torch.uint8)

    resized, _ = load_backbone(TrainConfig(backbone=str(tmp_path), image_size=48))
    assert resized.aligned is True
    assert resized.vision(pixels).pooled.shape == (1, 32)

    truncated, _ = load_backbone(TrainConfig(backbone=str(tmp_path), image_size=48, blocks=1))
    assert truncated.aligned is False
    assert len(truncated.vision.blocks()) == 1
    assert truncated.vision(pixels).pooled.isfinite().all()

    borrower, _ = load_backbone(config.updated({"text_tower": str(tmp_path)}))
    assert torch.equal(borrower.text.embed("hat"), resized.text.embed("hat"))


def test_the_families_that_are_promised_pass_and_others_do_not():
    def passes(name):
        try:
            check_clip_config(name, open_clip.get_model_config(name))
        except CzslError:
            return False
        return True

    names = {name for name, _ in open_clip.list_pretrained()}
    families = ("-SigLIP", "MobileCLIP", "PE-Core", "convnext")
    promised = {name for name in names if any(family in name for family in families)}
    refused = {name for name in promised if not passes(name)}
    assert refused == {name for name in promised if "naflex" in name}
    assert not any(map(passes, ("RN50", "coca_ViT-B-32", "roberta-ViT-B-32", "CLAP-HTSAT-tiny-Roberta-base")))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock of the hub: the folder of its repositories, and a list of the weights that were downloaded."""
    served = tmp_path / "served"
    cache = tmp_path / "hub"
    downloaded = []

    def model_info(repo, **_):
        files = [{"rfilename": file.name} for file in (served / repo).iterdir()]
        return huggingface_hub.ModelInfo(id=repo, siblings=files)

    def hf_hub_download(repo, name, revision):
        cached = cache / f"models--{repo.replace('/', '--')}"
        snapshot = cached / "snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True, exist_ok=True)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / "main").write_text(snapshot.name)
        if name.endswith(".safetensors"):
            downloaded.append(name)
        return shutil.copy(served / repo / name, snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return served, downloaded


@pytest.mark.parametrize(
    ("file", "stored", "message"),
    [
        ("config.json", {"model_type": "siglip2", "text_config": {}}, "no fixed size"),
        ("config.json", {"model_type": "blip", "text_config": {}}, "model type is blip"),
        ("config.json", {"model_type": "bert"}, "not a vision model"),
        ("open_clip_config.json", {"model_cfg": open_clip.get_model_config("RN50")}, "neither a plain ViT"),
    ],
)
def test_what_is_not_supported_is_refused_before_its_weights_download(hub, file, stored, message):
    served, downloaded = hub
    repo = served / "owner" / "model"
    repo.mkdir(parents=True)
    (repo / file).write_text(json.dumps(stored))
    (repo / "model.safetensors").touch()
    (repo / "open_clip_model.safetensors").touch()
    for name, expected in (("owner/model", message), ("RN50:openai", "not supported")):
        with pytest.raises(CzslError, match=expected):
            load_backbone(TrainConfig(backbone=name))
    assert downloaded == []


def test_files_that_automodel_left_out_of_the_cache_are_fetched(hub):
    served, _ = hub
    save_transformers(served / "owner/siglip", "siglip")
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/siglip", name, revision=None)
    backbone, _ = load_backbone(TrainConfig(backbone="owner/siglip"))
    assert backbone.aligned


def test_one_repository_can_serve_both_libraries(hub, clip_folder, monkeypatch):
    served, downloaded = hub
    repo = "timm/vit_base_patch16_clip_224.openai"
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-16", TINY_CLIP)
    save_transformers(served / repo, "clip")
    first, _ = load_backbone(TrainConfig(backbone=repo))
    shutil.copytree(clip_folder, served / repo, dirs_exist_ok=True)
    named, _ = load_backbone(TrainConfig(backbone="ViT-B/16:openai"))
    assert downloaded == ["model.safetensors", "open_clip_model.safetensors"]
    assert first.text.width == 16
    assert named.text.width == 32
    pinned, _ = load_backbone(TrainConfig(backbone=repo), first.sources)
    assert pinned.text.width == 16


@pytest.mark.parametrize("family", ["clip", "siglip", "open_clip"])
def test_prompts_that_share_tokens_have_the_embeddings_and_gradients_of_separate_ones(tmp_path, clip_folder, family):
    folder = clip_folder if family == "open_clip" else save_transformers(tmp_path, family)
    text = load_backbone(TrainConfig(backbone=str(folder)))[0].text
    tokens = text.token_embeddings[10:17].clone()
    tokens[6] = tokens[5]  # equal values are still two parameters
    tokens.requires_grad_()
    prompts = torch.randint(7, (150, 4))  # more than one sequence holds
    results = []
    for embeddings in (text.encode_shared(tokens, prompts), text.encode(tokens[prompts])):
        (gradient,) = torch.autograd.grad(embeddings.sin().mean(), tokens)
        results.append((embeddings, gradient))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_beginning_that_prompts_share_is_computed_once(clip_folder):
    text = load_backbone(TrainConfig(backbone=str(clip_folder)))[0].text
    shapes = []
    text.network.transformer.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape[:2]))
    text.encode_shared(text.token_embeddings[:5], torch.tensor([[0, 1, 3], [0, 1, 4], [0, 2, 3]]))
    assert shapes == [(1, 1 + 1 + 2 + 3 + 3)]


def test_a_word_has_the_tokens_that_it_has_in_a_prompt(tmp_path):
    config = TrainConfig(backbone=str(save_transformers(tmp_path, "siglip2")))
    text = load_backbone(config)[0].text
    in_prompt = text.embed("a photo of banana")[len(text.embed("a photo of")) :].mean(dim=0)
    assert torch.equal(text.words(["banana"])[0], in_prompt)
    earlier_text = load_backbone(config.updated({"space_before_words": False}))[0].text
    assert not torch.equal(earlier_text.words(["banana"])[0], in_prompt)
