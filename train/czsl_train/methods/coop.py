"""Context optimisation (Zhou et al., 2022): a learned prefix, and fixed words."""

from typing import Any

import torch
from torch import Tensor

from czsl_train.methods.base import Setup, zero_shot_defaults
from czsl_train.methods.layers import unit
from czsl_train.methods.offsets import pair_embeddings
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.methods.prompts import PREFIX, learned


class CoOp(PromptedMethod):
    """With offsets, one that all pairs share stands for the prefix."""

    states: Tensor
    objects: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.uses_offsets:
            self.offset = learned(torch.zeros(setup.width))
        else:
            self.context = learned(setup.text.embed(PREFIX))
            self.register_buffer("states", setup.text.words(setup.phrases.states))
            self.register_buffer("objects", setup.text.words(setup.phrases.objects))

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        return super().defaults(aligned) | zero_shot_defaults(aligned)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        if self.setup.uses_offsets:
            return unit(pair_embeddings(self.setup, pairs) + self.offset)
        return self.encode(self.context, self.states[pairs[:, 0]], self.objects[pairs[:, 1]])
