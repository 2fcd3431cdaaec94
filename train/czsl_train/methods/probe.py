"""The linear probe, a baseline that uses no text."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels, Method, Setup
from czsl_train.methods.layers import logits


class Probe(Method):
    """Two linear classifiers on the pooled vector, one for states and one for objects.

    The query ends in a 1, so the matrices' last column is the classifiers' bias.
    """

    fusion = Fusion("log", pair_queries=0, primitives=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.dropout = nn.Dropout(setup.config.dropout)
        self.states = nn.Parameter(torch.zeros(len(setup.vocabulary.states), setup.pooled_width + 1))
        self.objects = nn.Parameter(torch.zeros(len(setup.vocabulary.objects), setup.pooled_width + 1))

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        """Use a higher learning rate than the other methods."""
        min_epoch_steps = 40 if aligned else 0
        return super().defaults(aligned) | {"learning_rate": 5e-3, "min_epoch_steps": min_epoch_steps}

    def queries(self, features: Features) -> Tensor:
        """Give both classifiers the same query, as [B, 2, P + 1]."""
        pooled = self.dropout(features.pooled)
        ones = torch.ones_like(features.pooled[:, :1])
        query = torch.cat([pooled, ones], dim=1)
        return torch.stack([query, query], dim=1)

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Compute each classifier's cross-entropy."""
        query = self.queries(features)[:, 0]
        return {
            "state": functional.cross_entropy(logits(query, self.states), labels.state),
            "object": functional.cross_entropy(logits(query, self.objects), labels.object),
        }

    def primitive_vectors(self) -> tuple[Tensor, Tensor]:
        """Return the classifiers' weights, as one group for each word."""
        return self.states[:, None], self.objects[:, None]
