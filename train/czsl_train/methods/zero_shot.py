"""An image-text model as it is, prompted with "a photo of [state] [object]". Nothing is trained."""

from torch import Tensor

from czsl_core.errors import CzslError
from czsl_train.methods.base import Setup
from czsl_train.methods.offsets import pair_embeddings
from czsl_train.methods.prompted import PromptedMethod


class ZeroShot(PromptedMethod):
    trains = False

    def __init__(self, setup: Setup) -> None:
        if not setup.aligned and not setup.distilled:
            raise CzslError(
                f"zero-shot needs towers that were trained together, and those of {setup.config.backbone} were not. "
                "Use an image-text backbone, such as the default, or photos and a method that trains."
            )
        super().__init__(setup)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        return pair_embeddings(self.setup, pairs)
