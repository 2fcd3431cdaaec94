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
    """A method that compares one image embedding with one text vector for each pair.

    A subclass need only define `pair_vectors`.

    Args:
        setup: What the method is built from.

    Attributes:
        encode: `encode(context, *slots)` turns soft prompts into unit vectors. See `PromptEncoder.forward`.
        base: Projects the pooled image vector into text space, unless it is there already.
    """

    fusion = Fusion("log", pair_queries=1, primitives=False)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.encode = PromptEncoder(setup.text, setup.width, setup.config.text_chunk)
        self.base = into_text_space(setup.pooled_width, setup.width, setup.aligned, setup.config.dropout)

    @classmethod
    def defaults(cls, aligned: bool) -> dict[str, Any]:
        """Raise the learning rate for encoders that were not trained together, which have much further to go."""
        defaults = super().defaults(aligned)
        if not aligned:
            defaults["learning_rate"] = 3e-3
        return defaults

    def queries(self, features: Features) -> Tensor:
        """Compute the one query [B, 1, D]: the unit image embedding over the temperature."""
        embedding = unit(self.base(features.pooled))
        return embedding[:, None] / self.setup.temperature

    def losses(self, features: Features, labels: Labels) -> dict[str, Tensor]:
        """Compute the cross-entropy over the seen pairs."""
        query = self.queries(features)[:, 0]
        scores = logits(query, self.pair_vectors(self.seen_pairs))
        return {"pair": functional.cross_entropy(scores, labels.pair)}
