"""The zero-shot baseline, which trains nothing."""

from torch import Tensor

from czsl_core.errors import CzslError
from czsl_train.methods.base import Setup
from czsl_train.methods.offsets import pair_embeddings
from czsl_train.methods.prompted import PromptedMethod


class ZeroShot(PromptedMethod):
    """An image-text model as it is, prompted with "a photo of [state] [object]"."""

    trains = False

    def __init__(self, setup: Setup) -> None:
        if not setup.aligned and not setup.distilled:
            raise CzslError(
                "zero-shot needs an image encoder and a text encoder that were trained together, "
                f"and those of {setup.config.backbone} were not. "
                "Use an image-text backbone, such as the default, or photos and a method that trains."
            )
        super().__init__(setup)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        """Encode the written prompts of `pairs` [C, 2] as unit vectors [C, D]."""
        return pair_embeddings(self.setup, pairs)
