"""Compositional soft prompting (CSP; Nayak, Yu and Bach, 2023)."""

from typing import Any

from torch import Tensor, nn

from czsl_train.methods.base import Setup, zero_shot_defaults
from czsl_train.methods.offsets import PairOffsets
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.methods.prompts import PREFIX, learned


class CSP(PromptedMethod):
    """Learns one vector for each state and each object, and keeps the prefix of the prompts fixed."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.uses_offsets:
            self.offsets = PairOffsets(setup)
        else:
            self.states = learned(setup.text.words(setup.phrases.states))
            self.objects = learned(setup.text.words(setup.phrases.objects))
            self.word_dropout = nn.Dropout(setup.config.word_dropout or 0.0)

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        """Start from the zero-shot model if the backbone has one, and use dropout on the words."""
        return super().defaults(aligned) | zero_shot_defaults(aligned) | {"word_dropout": 0.3}

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Encode `pairs` [C, 2] as unit vectors [C, D]."""
        if self.setup.uses_offsets:
            return self.offsets(pairs)
        # As in CSP's reference code, a word has one dropout mask in all the prompts of a step.
        words = (self.word_dropout(self.states), self.word_dropout(self.objects))
        return self.encode.combinations(self.setup.text.embed(PREFIX), words, pairs)
