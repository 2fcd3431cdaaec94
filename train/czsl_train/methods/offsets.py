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


class WordOffsets(nn.Module):
    """One row for each name. A model that is given new names leaves their rows at zero."""

    def __init__(self, setup: Setup, names: Sequence[str], *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(names), *shape, setup.width))


def pair_embeddings(setup: Setup, pairs: Tensor, template: str = PAIR_PROMPT) -> Tensor:
    """Unit vectors [C, D] of the written prompts of `pairs` [C, 2]."""
    names = map(setup.phrases.name, pairs.tolist())
    return setup.embeddings([template.format(state=state, object=obj) for state, obj in names])


class PairOffsets(nn.Module):
    """A pair's vector is its prompt's embedding plus an offset for each word that `template` names."""

    def __init__(self, setup: Setup, template: str = PAIR_PROMPT) -> None:
        super().__init__()
        self.setup, self.template = setup, template
        self.states = WordOffsets(setup, setup.phrases.states) if "{state}" in template else None
        self.objects = WordOffsets(setup, setup.phrases.objects) if "{object}" in template else None

    def forward(self, pairs: Tensor) -> Tensor:
        """[C, 2] to unit vectors [C, D]."""
        vectors = pair_embeddings(self.setup, pairs, self.template)
        for offsets, words in zip((self.states, self.objects), pairs.T, strict=True):
            if offsets is not None:
                vectors = vectors + lookup(offsets.weight, words)
        return unit(vectors)


class GroupOffsets(nn.Module):
    """A word's vectors are its prompt's embedding, plus an offset for the word and one for each of its groups."""

    def __init__(self, setup: Setup, template: str, names: Sequence[str], groups: int) -> None:
        super().__init__()
        self.embeddings = setup.embeddings
        self.prompts = [template.format(name) for name in names]
        self.words = WordOffsets(setup, names, 1)
        self.groups = WordOffsets(setup, names, groups) if groups > 1 else None

    def forward(self) -> Tensor:
        """Unit vectors [N, G, D]. A word's groups start alike, and part as the router sends them different photos."""
        vectors = self.embeddings(self.prompts)[:, None] + self.words.weight
        return unit(vectors if self.groups is None else vectors + self.groups.weight)
