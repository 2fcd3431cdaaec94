"""Residual text tuning: learned offsets on text embeddings that are encoded once.

Every offset starts at zero. So training starts from the zero-shot model, and an untrained word keeps its meaning.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from czsl_train.methods.base import Setup
from czsl_train.methods.layers import unit
from czsl_train.methods.prompts import PREFIX, lookup

PAIR_PROMPT = PREFIX + " {state} {object}"


def pair_embeddings(setup: Setup, pairs: Tensor, template: str = PAIR_PROMPT) -> Tensor:
    """Encode `pairs` [C, 2] as unit vectors [C, D], from a written `template` with `{state}`, `{object}` or both."""
    prompts = []
    for pair in pairs.tolist():
        state, obj = setup.phrases.name(pair)
        prompts.append(template.format(state=state, object=obj))
    return setup.embeddings(prompts)


class WordOffsets(nn.Module):
    """Holds a parameter `weight` [N, *shape, D] for N names. A model that is given new names leaves theirs at zero."""

    def __init__(self, setup: Setup, names: Sequence[str], *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(names), *shape, setup.width))


class PairOffsets(nn.Module):
    """A pair's vector is its prompt's embedding, plus an offset for each word that `template` names."""

    def __init__(self, setup: Setup, template: str = PAIR_PROMPT) -> None:
        super().__init__()
        self.setup = setup
        self.template = template
        self.states = WordOffsets(setup, setup.phrases.states) if "{state}" in template else None
        self.objects = WordOffsets(setup, setup.phrases.objects) if "{object}" in template else None

    def forward(self, pairs: Tensor) -> Tensor:
        """Encode `pairs` [C, 2] as unit vectors [C, D]."""
        vectors = pair_embeddings(self.setup, pairs, self.template)
        if self.states is not None:
            vectors = vectors + lookup(self.states.weight, pairs[:, 0])
        if self.objects is not None:
            vectors = vectors + lookup(self.objects.weight, pairs[:, 1])
        return unit(vectors)


class GroupOffsets(nn.Module):
    """A word's vectors are its prompt's embedding, plus an offset for the word and one for each of its G groups.

    `template` has `{}` for the word. A word's groups start alike, and diverge as they are routed different photos.
    """

    def __init__(self, setup: Setup, template: str, names: Sequence[str], groups: int) -> None:
        super().__init__()
        self.embeddings = setup.embeddings
        self.prompts = [template.format(name) for name in names]
        self.words = WordOffsets(setup, names, 1)
        self.groups = WordOffsets(setup, names, groups) if groups > 1 else None

    def forward(self) -> Tensor:
        """Compute the unit vectors [N, G, D] of all words."""
        vectors = self.embeddings(self.prompts)[:, None] + self.words.weight
        if self.groups is not None:
            vectors = vectors + self.groups.weight
        return unit(vectors)
