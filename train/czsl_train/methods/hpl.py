"""Hierarchical Prompt Learning (HPL; Wang, Yang, Wei and Deng). Equation numbers are the paper's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels, Setup, choose_best, zero_shot_defaults
from czsl_train.methods.layers import logits
from czsl_train.methods.offsets import PAIR_PROMPT, PairOffsets
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.methods.prompts import PREFIX, learned, lookup

# The values of `alpha` that validation chooses among.
_ALPHAS = tuple(step / 10 for step in range(11))


class HPL(PromptedMethod):
    """Learns a state prompt, an object prompt and a pair prompt, and blends their scores by `alpha`.

    Each prompt is the fixed prefix, a state's word and an object's word (Eq. 3). The state prompt has one shared word
    in the object's place ("thing"), and the object prompt has one in the state's ("the").
    """

    alpha: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = setup.config
        self.prompt_names = tuple(dict.fromkeys(config.prompts))
        if setup.uses_offsets:
            self.offsets = _build_offsets(setup)
        else:
            self.words = _build_soft_words(setup)
        alpha = 0.5 if config.alpha is None else config.alpha
        self.register_buffer("alpha", torch.tensor(alpha))

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        """Start from the zero-shot model, if the backbone has one."""
        return super().defaults(aligned) | zero_shot_defaults(aligned)

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Compute each prompt's loss (Eq. 6 and 7). Even the state and object losses are a softmax over seen pairs."""
        query = self.queries(features)[:, 0]
        losses: dict[str, Tensor] = {}
        for name in self.prompt_names:
            scores = logits(query, self._prompt_vectors(name, self.seen_pairs))
            losses[name] = functional.cross_entropy(scores, labels.pair)
        return losses

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Blend the prompts. Eq. 8 is linear in the text, so it folds into one vector a pair, not renormalised."""
        weights = {"state": self.alpha, "object": self.alpha, "pair": 1 - self.alpha}
        terms = []
        for name in self.prompt_names:
            weight = weights[name] if self._uses_alpha() else 1
            terms.append(weight * self._prompt_vectors(name, pairs))
        return torch.stack(terms).sum(dim=0)

    def tune(self, merit: Callable[[], float]) -> None:
        """Choose `alpha` on validation, unless the user set it."""
        if self.setup.config.alpha is None and self._uses_alpha():
            choose_best(self.alpha, _ALPHAS, merit)

    def _uses_alpha(self) -> bool:
        """Alpha weighs the pair prompt against the others, so it needs both kinds."""
        return "pair" in self.prompt_names and len(self.prompt_names) > 1

    def _prompt_vectors(self, name: str, pairs: Tensor) -> Tensor:
        """Encode one kind of prompt for `pairs` [C, 2] as unit vectors [C, D] (Eq. 4)."""
        if self.setup.uses_offsets:
            return self.offsets[name](pairs)

        # A shared word has only the index 0. Many pairs then have the same prompt, which is encoded once.
        names_word = torch.tensor([name != "object", name != "state"], device=pairs.device)
        word_indices = torch.where(names_word, pairs, 0)
        distinct, rows = word_indices.unique(dim=0, return_inverse=True)

        words = list(self.words[name].parameters())
        vectors = self.encode.combinations(self.setup.text.embed(PREFIX), words, distinct)
        return lookup(vectors, rows)


def _build_soft_words(setup: Setup) -> nn.ModuleDict:
    """Make, for each prompt, the learned words in the state's place and those in the object's."""
    config = setup.config
    states = setup.text.words(setup.phrases.states)
    objects = setup.text.words(setup.phrases.objects)

    def shared_word(word: str) -> Tensor:
        if word == "random":
            return torch.randn_like(states[:1]) * states.std()
        return setup.text.words([word])

    initial_words = {
        "state": (states, shared_word(config.thing_word)),
        "object": (shared_word(config.the_word), objects),
        "pair": (states, objects),
    }
    words = nn.ModuleDict()
    for name in config.prompts:
        words[name] = nn.ParameterList([learned(initial) for initial in initial_words[name]])
    return words


def _build_offsets(setup: Setup) -> nn.ModuleDict:
    """Make, for each prompt, the offsets on its written form."""
    config = setup.config
    if "random" in (config.thing_word, config.the_word):
        raise CzslError("A random word exists only in a soft prompt. Set text_tuning to soft.")
    templates = {
        "state": PREFIX + " {state} " + _escape_braces(config.thing_word),
        "object": PREFIX + " " + _escape_braces(config.the_word) + " {object}",
        "pair": PAIR_PROMPT,
    }
    return nn.ModuleDict({name: PairOffsets(setup, templates[name]) for name in config.prompts})


def _escape_braces(word: str) -> str:
    return word.replace("{", "{{").replace("}", "}}")
