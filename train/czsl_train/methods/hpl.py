"""Hierarchical Prompt Learning (Wang, Yang, Wei and Deng)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_train.layers import logits
from czsl_train.methods.base import Labels, Setup
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.prompts import PREFIX, learned, lookup
from czsl_train.towers.base import Features


class HPL(PromptedMethod):
    """Each prompt is the fixed prefix, a state's word and an object's word (Eq. 3).

    The state prompt has one shared word in the object's place, and the object prompt one in the state's.
    """

    alpha: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config, text = setup.config, setup.text
        states, objects = text.words(setup.vocabulary.states), text.words(setup.vocabulary.objects)

        def shared(word: str) -> Tensor:
            return torch.randn_like(states[:1]) * states.std() if word == "random" else text.words([word])

        starts = {
            "state": (states, shared(config.thing_word)),
            "object": (shared(config.the_word), objects),
            "pair": (states, objects),
        }
        self.words = nn.ModuleDict({name: nn.ParameterList(map(learned, starts[name])) for name in config.prompts})
        self.register_buffer("alpha", torch.tensor(0.5 if config.alpha is None else config.alpha))

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Eq. 6 and 7. Even the state and object losses are a softmax over the seen pairs."""
        query = self.queries(features)[:, 0]
        return {
            name: functional.cross_entropy(logits(query, self._vectors(name, self.seen_pairs)), labels.pair)
            for name in self.words
        }

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Eq. 8 is linear in the text, so it folds into one vector a pair, which is not renormalised."""
        weights = {"state": self.alpha, "object": self.alpha, "pair": 1 - self.alpha}
        terms = [(weights[name] if self._blends() else 1) * self._vectors(name, pairs) for name in self.words]
        return torch.stack(terms).sum(dim=0)

    def tune(self, merit: Callable[[], float]) -> None:
        if self.setup.config.alpha is not None or not self._blends():
            return

        def merit_at(alpha: float) -> float:
            self.alpha.fill_(alpha)
            return merit()

        self.alpha.fill_(max((step / 10 for step in range(11)), key=merit_at))

    def _blends(self) -> bool:
        return "pair" in self.words and len(self.words) > 1

    def _vectors(self, name: str, pairs: Tensor) -> Tensor:
        """Eq. 4: [C, 2] to unit vectors [C, D], encoding each distinct prompt once."""
        states, objects = self.words[name].parameters()
        used = torch.tensor([name != "object", name != "state"], device=pairs.device)
        distinct, rows = (pairs * used).unique(dim=0, return_inverse=True)
        prefix = self.setup.text.embed(PREFIX)
        return lookup(self.encode(prefix, lookup(states, distinct[:, 0]), lookup(objects, distinct[:, 1])), rows)
