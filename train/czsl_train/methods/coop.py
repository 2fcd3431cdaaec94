"""Context optimisation (Zhou et al., 2022): a learned prefix, and fixed words."""

from torch import Tensor

from czsl_train.methods.base import Setup
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.prompts import PREFIX, learned


class CoOp(PromptedMethod):
    states: Tensor
    objects: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.context = learned(setup.text.embed(PREFIX))
        self.register_buffer("states", setup.text.words(setup.vocabulary.states))
        self.register_buffer("objects", setup.text.words(setup.vocabulary.objects))

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        return self.encode(self.context, self.states[pairs[:, 0]], self.objects[pairs[:, 1]])
