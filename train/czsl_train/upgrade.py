"""Brings the run.json of an earlier release up to date. A setting that a run lacks means the old behaviour."""

from typing import Any

# How a run that lacks these settings, or left them unset, was trained.
_EARLIER_SETTINGS = {
    "feature_precision": "fp32",
    "space_before_words": False,
    "reject_poor_fit": False,
    "reject_distant": False,
    "nearest_positions": False,
    "fast_resize": False,
    "to_srgb": False,
    "text_tuning": "soft",
    "zero_shot_start": False,
    "tidy_labels": False,
    "word_dropout": 0.0,
    "min_epoch_steps": 0,
}


def upgrade(record: dict[str, Any], version: int) -> None:
    """Change the parsed record of a run, in place, to what this release would have written."""
    config = record["config"]
    config |= {name: value for name, value in _EARLIER_SETTINGS.items() if config.get(name) is None}
    if version < 4 and record.get("teacher"):
        _upgrade_student(record)


def _upgrade_student(record: dict[str, Any]) -> None:
    """Spell out in settings what having a teacher, and `adapt = self`, used to imply."""
    config = record["config"]
    config |= {"keep": "last", "freeze_text": True, "folds": None}
    if config["adapt"] == "self":
        config |= {"adapt": "lora-all", "losses": {"scores": 0.1, "queries": 1.0}}
    else:
        config |= {"mixup": True, "losses": {"labels": 1.0, "scores": 1.0, "queries": 1.0}}
        record["has_new_heads"] = True
