"""Each family of image-text model, shrunk and with random weights, saved as its library saves it."""

import io
import string

import open_clip
import sentencepiece
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.scripts.random_clip import save_untrained_clip

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_VISION = {**_SIZES, "num_hidden_layers": 4, "image_size": 32, "patch_size": 8}
_TINY_VIT = {"depth": 2, "embed_dim": 32, "num_heads": 2, "img_size": 64}

# The name of a real architecture, and what shrinks its image encoder.
OPEN_CLIP = {
    "siglip": ("ViT-B-16-SigLIP", {"timm_model_kwargs": _TINY_VIT}),
    "siglip2": ("ViT-B-16-SigLIP2", {"timm_model_kwargs": _TINY_VIT}),
    "mobileclip": ("MobileCLIP2-S0", {"timm_model_kwargs": {"layers": (1, 1, 1, 1), "embed_dims": (16, 32, 32, 64)}}),
    "pe-core": ("PE-Core-T-16-384", {"timm_model_kwargs": {**_TINY_VIT, "embed_dim": 64}}),
    "convnext": ("convnext_base", {"timm_model_kwargs": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)}}),
    "eva": ("EVA02-B-16", {"timm_model_kwargs": _TINY_VIT}),
    "clipa": ("ViT-L-14-CLIPA", {"layers": 2, "width": 64, "patch_size": 16}),
}


def save_open_clip(folder, family):
    name, vision = OPEN_CLIP[family]
    config = open_clip.get_model_config(name)
    config["embed_dim"] = 32
    config["vision_cfg"] |= {**vision, "image_size": 64}
    config["text_cfg"] |= {"width": 32, "heads": 2, "layers": 2}
    if "hf_tokenizer_name" in config["text_cfg"]:
        config["text_cfg"]["vocab_size"] = 64
        makers = {"siglip": _siglip_tokenizer, "siglip2": _siglip2_tokenizer, "clipa": _bert_tokenizer}
        tokenizer = makers[family](folder)
        tokenizer.save_pretrained(folder)
    save_untrained_clip(folder, config)
    _add_noise(folder / "open_clip_model.safetensors")
    return folder


def save_transformers(folder, family, **vision):
    torch.manual_seed(0)
    text = {**_SIZES, "vocab_size": 64}
    vision = _VISION | vision
    text["hidden_size"] = vision["hidden_size"]
    size = {"height": vision["image_size"], "width": vision["image_size"]}
    if family == "clip":
        tokenizer = _clip_tokenizer()
        text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=size)
    else:
        tokenizer = _siglip_tokenizer(folder) if family == "siglip" else _siglip2_tokenizer(folder)
        text |= {"bos_token_id": None, "eos_token_id": 1}
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        resample = Image.Resampling.BICUBIC if family == "siglip" else Image.Resampling.BILINEAR
        processor = transformers.SiglipImageProcessor(size=size, resample=resample.value)
    for part in (transformers.AutoModel.from_config(config), tokenizer, processor):
        part.save_pretrained(folder)
    _add_noise(folder / "model.safetensors")
    return folder


def _add_noise(weights):
    """So that no term is hidden by starting at 0 or 1."""
    tensors = load_file(weights)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor + 0.05 * torch.randn(tensor.shape)
    save_file(tensors, weights, metadata={"format": "pt"})


def _siglip_tokenizer(folder):
    """No start token, and the end token pads."""
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentences = iter(["a photo of", *string.ascii_lowercase])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, model_type="char", minloglevel=2, **ids
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spiece.model").write_bytes(model.getvalue())
    return transformers.SiglipTokenizer(str(folder / "spiece.model"))


def _siglip2_tokenizer(_):
    """No start token, and a token of its own pads."""
    words = ["<pad>", "<eos>", " ", *string.ascii_lowercase]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def _clip_tokenizer():
    letters = string.ascii_lowercase
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])


def _bert_tokenizer(_):
    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
