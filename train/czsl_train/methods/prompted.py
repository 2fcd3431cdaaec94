"""What HPL, CSP, CoOp and zero-shot share: one query, and one product with the pairs' prompts."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels, Method, Setup
from czsl_train.methods.layers import into_text_space, logits, unit
from czsl_train.methods.prompts import PromptEncoder


class PromptedMethod(Method):
    """A subclass need only define `pair_vectors`, for which `self.encode` turns soft prompts into vectors."""

    fusion = Fusion("log", pair_queries=1, primitives=False)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.encode = PromptEncoder(setup.text, setup.width, setup.config.text_chunk)
        self.base = into_text_space(setup.pooled_width, setup.width, setup.aligned, setup.config.dropout)

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        # Towers that were not trained together have much further to go.
        return super().defaults(aligned) | ({} if aligned else {"learning_rate": 3e-3})

    def queries(self, features: Features) -> Tensor:
        return unit(self.base(features.pooled))[:, None] / self.setup.temperature

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        scores = logits(self.queries(features)[:, 0], self.pair_vectors(self.seen_pairs))
        return {"pair": functional.cross_entropy(scores, labels.pair)}
