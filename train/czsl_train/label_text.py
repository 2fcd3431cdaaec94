"""Turns labels such as `Late_blight` into the plain text that a text encoder was trained on."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from czsl_core.errors import CzslError
from czsl_core.vocabulary import Descriptions, Vocabulary, label_key
from czsl_train.config import TrainConfig

_WORD_BREAK = re.compile(
    r"""
    _                                # Late_blight
    | (?<!\d)\. | \.(?!\d)           # Navy.Blue, but not 2.5
    | (?<=[a-z]{3})(?=[A-Z][a-z])    # LateBlight, but not McIntosh
    """,
    re.VERBOSE,
)


def tidy(label: str) -> str:
    """Put a label in lower case, with single spaces between its words. A label with no words stays as it is."""
    words = _WORD_BREAK.sub(" ", label).lower().split()
    return " ".join(words) or label


def phrases_of(vocabulary: Vocabulary, config: TrainConfig) -> Vocabulary:
    """Choose the text that the text encoder reads for each label: its description, or else its name."""
    states = _phrases(vocabulary.states, config.state_descriptions, config.tidy_labels)
    objects = _phrases(vocabulary.objects, config.object_descriptions, config.tidy_labels)
    return Vocabulary(states, objects)


def with_descriptions(config: TrainConfig, more: Descriptions) -> TrainConfig:
    """Copy the settings with more descriptions of labels, and refuse any that contradicts an existing one."""
    return dataclasses.replace(
        config,
        state_descriptions=_merge_descriptions(config.state_descriptions, more.states),
        object_descriptions=_merge_descriptions(config.object_descriptions, more.objects),
    )


def descriptions_in(config: TrainConfig) -> Descriptions:
    """Collect the descriptions of labels from the settings."""
    return Descriptions(config.state_descriptions, config.object_descriptions)


def check_descriptions(vocabulary: Vocabulary, descriptions: Descriptions) -> None:
    """Refuse a description that is empty or for an unknown label, since a misspelt name would go unnoticed."""
    _check_descriptions("state", vocabulary.states, descriptions.states)
    _check_descriptions("object", vocabulary.objects, descriptions.objects)


def _phrases(names: Sequence[str], descriptions: Mapping[str, str], tidy_labels: bool | None) -> tuple[str, ...]:
    described = {label_key(name): text for name, text in descriptions.items()}
    phrases = []
    for name in names:
        description_words = described.get(label_key(name), "").lower().split()
        if description_words:
            phrases.append(" ".join(description_words))
        elif tidy_labels:
            phrases.append(tidy(name))
        else:
            phrases.append(name)
    return tuple(phrases)


def _merge_descriptions(existing: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    merged = {label_key(name): text for name, text in existing.items()}
    for name, text in added.items():
        kept = merged.setdefault(label_key(name), text)
        if label_key(kept) != label_key(text):
            raise CzslError(f"{name!r} is already described as {kept!r}. Keep that one.")
    return merged


def _check_descriptions(kind: str, names: Sequence[str], descriptions: Mapping[str, str]) -> None:
    known = {label_key(name) for name in names}
    for name, text in descriptions.items():
        if label_key(name) not in known:
            raise CzslError(f"There is a description for the {kind} {name!r}, which no pair has. Correct its name.")
        if not text.strip():
            raise CzslError(f"The description of the {kind} {name!r} is empty. Write one, or remove it.")
