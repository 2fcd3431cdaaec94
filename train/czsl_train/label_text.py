"""Turns labels into the words that a text tower was trained on."""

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
    """In lower case, with spaces between its words."""
    return " ".join(_WORD_BREAK.sub(" ", label).lower().split()) or label


def phrases_of(vocabulary: Vocabulary, config: TrainConfig) -> Vocabulary:
    """What the text tower reads for each name: its description if it has one, and else the name."""

    def phrases(names: Sequence[str], descriptions: Mapping[str, str]) -> tuple[str, ...]:
        described = {label_key(name): " ".join(text.lower().split()) for name, text in descriptions.items()}
        return tuple(described.get(label_key(name)) or (tidy(name) if config.tidy_labels else name) for name in names)

    return Vocabulary(
        phrases(vocabulary.states, config.state_descriptions), phrases(vocabulary.objects, config.object_descriptions)
    )


def with_descriptions(config: TrainConfig, more: Descriptions) -> TrainConfig:
    """A name that `config` describes already may be described again only in the same words."""

    def joined(own: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
        described = {label_key(name): text for name, text in own.items()}
        for name, text in others.items():
            if label_key(described.setdefault(label_key(name), text)) != label_key(text):
                raise CzslError(f"{name!r} is already described as {described[label_key(name)]!r}. Keep that one.")
        return described

    return dataclasses.replace(
        config,
        state_descriptions=joined(config.state_descriptions, more.states),
        object_descriptions=joined(config.object_descriptions, more.objects),
    )


def descriptions_in(config: TrainConfig) -> Descriptions:
    return Descriptions(config.state_descriptions, config.object_descriptions)


def check_descriptions(vocabulary: Vocabulary, descriptions: Descriptions) -> None:
    """A misspelt name would otherwise leave its description unused."""
    kinds = (("state", vocabulary.states, descriptions.states), ("object", vocabulary.objects, descriptions.objects))
    for kind, names, described in kinds:
        known = set(map(label_key, names))
        for name, text in described.items():
            if label_key(name) not in known:
                raise CzslError(f"There is a description for the {kind} {name!r}, which no pair has. Correct its name.")
            if not text.strip():
                raise CzslError(f"The description of the {kind} {name!r} is empty. Write one, or remove it.")
