"""Compositional soft prompting (Nayak, Yu and Bach, 2023): a fixed prefix, and learned words."""

from torch import Tensor

from czsl_train.methods.base import Setup
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.prompts import PREFIX, learned, lookup


class CSP(PromptedMethod):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.states = learned(setup.text.words(setup.vocabulary.states))
        self.objects = learned(setup.text.words(setup.vocabulary.objects))

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        prefix = self.setup.text.embed(PREFIX)
        return self.encode(prefix, lookup(self.states, pairs[:, 0]), lookup(self.objects, pairs[:, 1]))
