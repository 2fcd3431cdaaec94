"""Context optimisation (CoOp; Zhou et al., 2022)."""

from typing import Any

import torch
from torch import Tensor

from czsl_train.methods.base import Setup, zero_shot_defaults
from czsl_train.methods.layers import unit
from czsl_train.methods.offsets import pair_embeddings
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.methods.prompts import PREFIX, learned


class CoOp(PromptedMethod):
    """Learns the prefix of the prompts, and keeps the words fixed.

    With offsets, a single offset that all pairs share stands for the prefix.
    """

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
        """Start from the zero-shot model, if the backbone has one."""
        return super().defaults(aligned) | zero_shot_defaults(aligned)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Encode `pairs` [C, 2] as unit vectors [C, D]."""
        if self.setup.uses_offsets:
            return unit(pair_embeddings(self.setup, pairs) + self.offset)
        return self.encode.combinations(self.context, (self.states, self.objects), pairs)
