"""What all image-text models share, whichever library they come from."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from czsl_core.errors import CzslError
from czsl_train.backbones.base import TextEncoder, choose_layers, kept_depth, spread_layers
from czsl_train.config import TrainConfig


@dataclass(frozen=True)
class PromptLayout:
    """The token ids that go `before` a prompt, and those `after` an empty one: the end token and the padding."""

    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, padded_ids: Callable[[str], list[int]]) -> "PromptLayout":
        """Read off a tokenizer, since some have no start token and each pads with another id."""
        empty, word = padded_ids(""), padded_ids("photo")
        start = next(index for index, (left, right) in enumerate(zip(empty, word, strict=True)) if left != right)
        return cls(empty[:start], empty[start:])


class AlignedTextEncoder(TextEncoder):
    """The text tower of an image-text model. It pools either the end token or the last position of the padding.

    A causal tower that pools the end token never computes the padding, which cannot reach it.
    Any other was trained with its padding unmasked, and needs all of it.
    """

    def __init__(self, network: nn.Module, layout: PromptLayout, is_causal: bool, pools_end_token: bool) -> None:
        super().__init__(network)
        self._layout = layout
        self._is_causal = is_causal
        self._pools_end_token = pools_end_token
        if not (is_causal and pools_end_token):
            self.padded_length = len(layout.before) + len(layout.after)

    @property
    @abstractmethod
    def token_embeddings(self) -> Tensor:
        """[vocabulary, W]."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Without the start and end tokens."""

    @abstractmethod
    def run(self, tokens: Tensor, mask: Tensor | None, position: int) -> Tensor:
        """Token embeddings [N, L, W] to the projected output at `position`. `mask` [L, L] is added to attention."""

    def embed(self, text: str) -> Tensor:
        return self.token_embeddings[self.tokenize(text)]

    def encode(self, prompts: Tensor) -> Tensor:
        count, length, _ = prompts.shape
        before, after = self._layout.before, self._layout.after
        if length >= len(after):
            raise CzslError(
                f"A prompt has {length} tokens, and the text tower reads {len(after) - 1}. "
                "Shorten the labels or their descriptions."
            )
        after = after[: len(after) - length] if self.padded_length else after[:1]
        start, end = (self.token_embeddings[ids].expand(count, -1, -1) for ids in (before, after))
        tokens = torch.cat([start, prompts, end], dim=1)
        mask = None
        if self._is_causal:
            mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        return self.run(tokens, mask, len(before) + length if self._pools_end_token else -1)


def image_text_layers(config: TrainConfig, whole_depth: int, has_stages: bool = False) -> tuple[int, ...]:
    """By default two early depths, which hold what the embedding lacks. A shortened tower is read where it ends."""
    depth = kept_depth(config.blocks, whole_depth)
    return choose_layers(config.layers, spread_layers(depth, has_stages)[:2] if depth == whole_depth else [-1], depth)


def refuse_other_text(config: TrainConfig) -> None:
    for setting in ("text_tower", "text_layers"):
        if getattr(config, setting) is not None:
            raise CzslError(
                f"An image-text backbone uses the whole of its own text tower. Remove the setting {setting}."
            )


def unsupported(name: str, reason: str) -> CzslError:
    return CzslError(
        f"{name} is not supported, because {reason}. Choose a SigLIP, CLIP, MobileCLIP, PE-Core or ConvNeXt model, "
        f"such as {TrainConfig.backbone}."
    )
