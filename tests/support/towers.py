"""Real architectures with few, random weights, saved as their libraries save them."""

import json
import string

import timm
import torch
import transformers

TINY_CLIP = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "head_width": 32, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}


def save_timm(folder, architecture, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments)
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return folder


def save_resnet(folder):
    arguments = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "zero_init_last": False}
    return save_timm(folder, "resnet18", **arguments)


def save_hugging_face_vit(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(folder)
    preprocess = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocess))
    return folder


def save_bert(folder):
    torch.manual_seed(0)
    letters = string.ascii_lowercase
    word_pieces = [f"##{letter}" for letter in letters]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "photo", "of", *letters, *word_pieces]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=len(words), **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder
