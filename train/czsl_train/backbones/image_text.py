"""What all image-text models share, whichever library they come from."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError
from czsl_train.backbones.base import TextEncoder, choose_layers, kept_depth, spread_layers
from czsl_train.backbones.prefix_tree import PrefixTree
from czsl_train.config import TrainConfig

# Attention is quadratic in the length of a sequence, which with more prompts would outweigh what they share.
_PROMPTS_PER_SEQUENCE = 128


@dataclass(frozen=True)
class PromptLayout:
    """The special tokens that a tokenizer puts around a prompt.

    Attributes:
        before: The ids that go before a prompt: the start token, if there is one.
        after: The ids that go after an empty prompt: the end token and the padding.
    """

    before: list[int]
    after: list[int]

    @classmethod
    def from_tokenizer(cls, padded_ids: Callable[[str], list[int]]) -> "PromptLayout":
        """Find the layout by trying the tokenizer, since some have no start token and each pads with another id.

        `padded_ids` tokenizes a text with its special tokens, and pads it to the full context length.
        """
        empty = padded_ids("")
        one_word = padded_ids("photo")
        differs = [left != right for left, right in zip(empty, one_word, strict=True)]
        start = differs.index(True)
        return cls(before=empty[:start], after=empty[start:])


class AlignedTextEncoder(TextEncoder):
    """The text encoder of an image-text model. A subclass defines `token_embeddings`, `tokenize` and `run`.

    A causal encoder that pools the end token never computes the padding, which cannot reach it.
    Any other was trained with its padding unmasked, and needs all of it.

    Args:
        network: The library's own model.
        layout: Its tokenizer's special tokens.
        is_causal: Whether each position attends only to itself and to earlier ones.
        pools_end_token: Whether the embedding is taken at the end token, or else at the padding's last position.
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
        """The embedding table, [vocabulary, W]."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Convert a text to token ids.

        Args:
            text: A word or a whole prompt.

        Returns:
            Its ids, without the start and end tokens.
        """

    @abstractmethod
    def run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, pooled: Tensor | int) -> Tensor:
        """Run the transformer, and project some of its outputs.

        Args:
            tokens: [N, L, W] token embeddings, with the special tokens.
            positions: [L] each token's position in its prompt.
            mask: [L, L] to add to the attention scores, or None.
            pooled: The index along L to pool, or K of them.

        Returns:
            [N, width] or [N, K, width] text embeddings, not normalised.
        """

    def embed(self, text: str) -> Tensor:
        """Look up the token embeddings [L, W] of `text`."""
        return self.token_embeddings[self.tokenize(text)]

    def encode(self, prompts: Tensor) -> Tensor:
        """Add the special tokens to prompts of equal length, and encode them.

        Args:
            prompts: [N, L, W] token embeddings.

        Returns:
            [N, width] text embeddings, not normalised.

        Raises:
            CzslError: If the prompts do not fit the context length.
        """
        count, length, _ = prompts.shape
        layout = self._layout
        self._check_length(length)

        end_ids = layout.after[: len(layout.after) - length if self.padded_length else 1]
        start = self.token_embeddings[layout.before].expand(count, -1, -1)
        end = self.token_embeddings[end_ids].expand(count, -1, -1)
        tokens = torch.cat([start, prompts, end], dim=1)

        mask = None
        if self._is_causal:
            mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.run(tokens, positions, mask, len(layout.before) + length if self._pools_end_token else -1)

    def encode_shared(self, tokens: Tensor, prompts: Tensor) -> Tensor:
        """Compute each beginning that prompts have in common only once, if the encoder is causal."""
        if self.padded_length:
            return super().encode_shared(tokens, prompts)
        self._check_length(prompts.shape[1])

        start_length = len(self._layout.before)
        special = self.token_embeddings[self._layout.before + self._layout.after[:1]]
        special_rows = torch.arange(len(special), device=prompts.device).expand(len(prompts), -1) + len(tokens)
        prompts = torch.cat([special_rows[:, :start_length], prompts, special_rows[:, start_length:]], dim=1)
        tokens = torch.cat([tokens, special])

        embeddings = []
        for group in prompts.split(_PROMPTS_PER_SEQUENCE):
            tree = PrefixTree.of(group)
            sequence = functional.embedding(tree.tokens, tokens)[None]
            embeddings.append(self.run(sequence, tree.positions, tree.mask, tree.ends)[0])
        return torch.cat(embeddings)

    def _check_length(self, length: int) -> None:
        max_length = len(self._layout.after) - 1  # the end token needs a position too
        if length > max_length:
            raise CzslError(
                f"A prompt has {length} tokens, and the text encoder reads at most {max_length}. "
                "Shorten the labels or their descriptions."
            )


def image_text_layers(config: TrainConfig, full_depth: int, has_stages: bool = False) -> tuple[int, ...]:
    """Resolve the setting `layers` for an image-text model that has `full_depth` blocks before any truncation.

    The default is two early layers, which hold what the embedding lacks. A truncated encoder is read where it ends.
    """
    depth = kept_depth(config.blocks, full_depth)
    default = spread_layers(depth, has_stages)[:2] if depth == full_depth else [-1]
    return choose_layers(config.layers, default, depth)


def check_no_text_settings(config: TrainConfig) -> None:
    """Refuse the settings that would change an image-text backbone's text encoder."""
    for setting in ("text_tower", "text_layers"):
        if getattr(config, setting) is not None:
            raise CzslError(
                f"An image-text backbone uses the whole of its own text encoder. Remove the setting {setting}."
            )


def unsupported_model(name: str, reason: str) -> CzslError:
    """Build the error for an unsupported image-text model. `reason` is a clause that follows "because"."""
    return CzslError(
        f"{name} is not supported, because {reason}. Choose a SigLIP, CLIP, MobileCLIP, PE-Core or ConvNeXt model, "
        f"such as {TrainConfig.backbone}."
    )
