"""CLIP as it is, prompted with "a photo of [state] [object]". Nothing is trained."""

from collections import defaultdict

import torch
from torch import Tensor

from czsl_core.errors import CzslError
from czsl_train.layers import unit
from czsl_train.methods.base import Setup
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.prompts import PREFIX


class ZeroShot(PromptedMethod):
    trains = False

    def __init__(self, setup: Setup) -> None:
        if not setup.aligned and not setup.distilled:
            raise CzslError(
                f"zero-shot needs towers that were trained together, and those of {setup.config.backbone} were not. "
                "Use a CLIP backbone, or a method that trains."
            )
        super().__init__(setup)

    def pair_vectors(self, pairs: Tensor) -> Tensor:
        text, names = self.setup.text, map(self.setup.vocabulary.name, pairs.tolist())
        prompts = [text.embed(f"{PREFIX} {state} {obj}") for state, obj in names]
        by_length = defaultdict(list)  # so that nothing is padded
        for row, prompt in enumerate(prompts):
            by_length[len(prompt)].append(row)
        vectors = torch.empty(len(prompts), text.width, device=pairs.device)
        for rows in by_length.values():
            vectors[rows] = unit(text.encode(torch.stack([prompts[row] for row in rows])))
        return vectors
