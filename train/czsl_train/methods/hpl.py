"""Hierarchical Prompt Learning (Wang, Yang, Wei and Deng)."""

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


class HPL(PromptedMethod):
    """Each prompt is the fixed prefix, a state's word and an object's word (Eq. 3).

    The state prompt has one shared word in the object's place, and the object prompt one in the state's.
    """

    alpha: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = setup.config
        self.names = tuple(dict.fromkeys(config.prompts))
        if setup.uses_offsets:
            self.offsets = _offsets(setup)
        else:
            self.words = _soft_words(setup)
        self.register_buffer("alpha", torch.tensor(0.5 if config.alpha is None else config.alpha))

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        return super().defaults(aligned) | zero_shot_defaults(aligned)

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Eq. 6 and 7. Even the state and object losses are a softmax over the seen pairs."""
        query = self.queries(features)[:, 0]
        return {
            name: functional.cross_entropy(logits(query, self._vectors(name, self.seen_pairs)), labels.pair)
            for name in self.names
        }

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Eq. 8 is linear in the text, so it folds into one vector a pair, which is not renormalised."""
        weights = {"state": self.alpha, "object": self.alpha, "pair": 1 - self.alpha}
        terms = [(weights[name] if self._blends() else 1) * self._vectors(name, pairs) for name in self.names]
        return torch.stack(terms).sum(dim=0)

    def tune(self, merit: Callable[[], float]) -> None:
        if self.setup.config.alpha is None and self._blends():
            choose_best(self.alpha, (step / 10 for step in range(11)), merit)

    def _blends(self) -> bool:
        return "pair" in self.names and len(self.names) > 1

    def _vectors(self, name: str, pairs: Tensor) -> Tensor:
        """Eq. 4: [C, 2] to unit vectors [C, D], encoding each distinct prompt once."""
        if self.setup.uses_offsets:
            return self.offsets[name](pairs)
        states, objects = self.words[name].parameters()
        used = torch.tensor([name != "object", name != "state"], device=pairs.device)
        distinct, rows = (pairs * used).unique(dim=0, return_inverse=True)
        prefix = self.setup.text.embed(PREFIX)
        return lookup(self.encode(prefix, lookup(states, distinct[:, 0]), lookup(objects, distinct[:, 1])), rows)


def _soft_words(setup: Setup) -> nn.ModuleDict:
    """For each prompt, the learned words in the state's place and those in the object's."""
    config, text = setup.config, setup.text
    states, objects = text.words(setup.phrases.states), text.words(setup.phrases.objects)

    def shared(word: str) -> Tensor:
        return torch.randn_like(states[:1]) * states.std() if word == "random" else text.words([word])

    starts = {
        "state": (states, shared(config.thing_word)),
        "object": (shared(config.the_word), objects),
        "pair": (states, objects),
    }
    return nn.ModuleDict({name: nn.ParameterList(map(learned, starts[name])) for name in config.prompts})


def _offsets(setup: Setup) -> nn.ModuleDict:
    config = setup.config
    if "random" in (config.thing_word, config.the_word):
        raise CzslError("A random word exists only in a soft prompt. Set text_tuning to soft.")
    thing, the = (word.replace("{", "{{").replace("}", "}}") for word in (config.thing_word, config.the_word))
    templates = {"state": f"{PREFIX} {{state}} {thing}", "object": f"{PREFIX} {the} {{object}}", "pair": PAIR_PROMPT}
    return nn.ModuleDict({name: PairOffsets(setup, templates[name]) for name in config.prompts})
