"""The papers' settings for the public benchmarks.

A preset pins every setting that affects what is learned, so that no change of a default can alter its results.
"""

from typing import Any

from czsl_core.errors import CzslError

PRESETS = ("ut-zappos", "mit-states", "c-gqa")

# From HGRL's paper.
_HGRL_PAPER: dict[str, Any] = {
    "backbone": "ViT-L-14:openai",
    "text_tuning": "soft",
    "zero_shot_start": False,
    "zeta": 0.5,
    "pair_zeta": 0.5,
    "gavr": True,
    "word_graph": True,
    "dgp": True,
    "gape": True,
}
_HGRL_PAPER_BY_DATASET: dict[str, dict[str, Any]] = {
    "ut-zappos": {"learning_rate": 5e-4, "batch_size": 180, "state_groups": 3, "object_groups": 3, "loss_weight": 1.0},
    "mit-states": {"learning_rate": 5e-5, "batch_size": 32, "state_groups": 5, "object_groups": 5, "loss_weight": 0.1},
    "c-gqa": {"learning_rate": 5e-5, "batch_size": 32, "state_groups": 5, "object_groups": 5, "loss_weight": 0.1},
}

# From HPL's paper. Its learning rates are HGRL's. The baselines take these settings too, which is our choice.
_HPL_PAPER: dict[str, Any] = {"prompts": ("state", "object", "pair"), "thing_word": "thing", "the_word": "the"}
_HPL_PAPER_BY_DATASET: dict[str, dict[str, Any]] = {
    "ut-zappos": {"batch_size": 128, "weight_decay": 1e-5, "alpha": 0.5},
    "mit-states": {"batch_size": 128, "weight_decay": 1e-5, "alpha": 0.2},
    "c-gqa": {"batch_size": 128, "weight_decay": 5e-5, "alpha": 0.3},
}

# Our reading of HGRL, chosen on UT-Zappos' validation. Eq. 5, 15 and 22 as printed do far worse: see docs/methods.md.
_HGRL_READING: dict[str, Any] = {
    "adapt": "none",
    "residual_attention": True,
    "mixing": "compatible",
    "mix_share": 0.1,
    "enhance_share": 0.5,
    "fusion": "log",
    "temperature": 0.02,
}

# For the settings that the papers do not give. None is the backbone's own value, which its weights fix.
_OUR_CHOICES: dict[str, Any] = {
    "text_tower": None,
    "text_layers": None,
    "image_size": 224,
    "aspect_ratio": 1.0,
    "nearest_positions": False,
    "resize": "crop",
    "fast_decode": False,
    "fast_resize": False,
    "to_srgb": False,
    "bit_depth": None,
    "blocks": None,
    "merge_before": (),
    "skip_blocks": (),
    "mlp_share": 1.0,
    "layers": (-1,),
    "token_grid": 4,
    "depth_balance": 0.0,
    "width": None,
    "tidy_labels": False,
    "space_before_words": True,
    "feature_precision": "auto",
    "losses": {"labels": 1.0},
    "mixup": False,
    "freeze_text": False,
    "keep": "best",
    "epochs": 20,
    "patience": 2,
    "photos_per_pair": None,
    "folds": 0,
    "reject_poor_fit": False,
    "reject_distant": False,
    "min_epoch_steps": 0,
    "max_epoch_steps": None,
    "warmup_steps": 0,
    "max_grad_norm": None,
    "text_learning_rate": None,
    "schedule": "constant",
    "weight_decay": 0.0,
    "dropout": 0.3,
    "accumulate": 1,
    "text_chunk": 1024,
    "augment": False,
    "adapt_layers": 2,
    "adapt_learning_rate": 1e-4,
    "lora_rank": 8,
    "experts_per_image": 2,
    "attention_heads": 4,
    "swap_words": False,
    "head_width": 64,
    "head_weight": None,
    "graph_density": 0.05,
    "alpha": None,
}


def preset_settings(name: str, method: str) -> dict[str, Any]:
    """Collect a preset's settings, apart from `method`. HGRL follows its own paper, and all others follow HPL's."""
    if name not in PRESETS:
        raise CzslError(f"There is no preset '{name}'. Use one of {', '.join(PRESETS)}.")
    settings = _OUR_CHOICES | _HGRL_PAPER | _HGRL_READING | _HGRL_PAPER_BY_DATASET[name] | _HPL_PAPER
    if method == "hgrl":
        settings["word_vectors"] = "glove-wiki-gigaword-300"  # the paper names GloVe, but not which one
    else:
        settings["word_vectors"] = "text-tower"  # only HGRL trains on word vectors
        settings |= _HPL_PAPER_BY_DATASET[name]
        settings["temperature"] = 0.01  # CLIP's own
    settings["word_dropout"] = 0.3 if method == "csp" else 0.0  # from CSP's reference code
    return settings
