"""The interfaces of an image encoder and a text encoder, which every family of backbones implements.

Shapes use B for the batch, N for tokens or prompts, C for channels, P for the pooled vector's width, L for a prompt's
length, and W for the width of a token embedding.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError
from czsl_core.images.preprocess import Preprocessing
from czsl_train.run import WeightsSource


class Features(NamedTuple):
    """An image encoder's output for a batch.

    Attributes:
        pooled: [B, P] the model's own image embedding. If it has none, each chosen layer's class token or mean token,
            concatenated.
        tokens: [B, N, C] a square grid of patch tokens. Those of several layers are concatenated along C.
    """

    pooled: Tensor
    tokens: Tensor


class ImageEncoder(nn.Module, ABC):
    """A pretrained vision network, frozen, that turns pixels into `Features`.

    A subclass defines `read`, `bare` and `blocks`. Normalising the pixels and pooling the tokens are done here.

    Args:
        network: The library's own model.
        mean: What it subtracts from each RGB channel, for pixels from 0 to 1.
        std: What it then divides by.
        layers: The blocks, or a CNN's stages, whose outputs give the tokens. They are ascending and count from 0.

    Attributes:
        token_grid: The largest side of the grid of tokens. None keeps that of the coarsest chosen layer.
        merge_before: The blocks before which tokens are merged.
        grid: The rows and columns of patches that `nearest_positions` gave it, if any.
        takes_any_aspect_ratio: Whether its loader applies the setting `aspect_ratio`.
        changed_weights: The frozen weights that differ from the pretrained ones, and that a run therefore stores.
        pretrained_mlp_channels: How many hidden channels its MLPs had in all, if they are pruned.
    """

    mean: Tensor
    inverse_std: Tensor
    takes_any_aspect_ratio: ClassVar[bool] = False

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], layers: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self.layers = layers
        self.token_grid: int | None = None
        self.merge_before: tuple[int, ...] = ()
        self.grid: tuple[int, int] | None = None
        self.changed_weights: set[str] = set()
        self.pretrained_mlp_channels = 0
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("inverse_std", 1 / (255 * torch.tensor(std).view(1, 3, 1, 1)), persistent=False)

    @abstractmethod
    def read(self, images: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        """Run the network and collect the outputs of `layers`.

        Args:
            images: [B, 3, height, width] normalised images.

        Returns:
            The model's own image embedding [B, P], or None if it has none, and the output of each of `layers`. That is
            a square feature map [B, C, side, side], or a sequence [B, N, C] with any class token first.
        """

    @abstractmethod
    def bare(self, images: Tensor) -> Tensor:
        """Run the pretrained network as its library would, as the baseline for latency.

        Args:
            images: [B, 3, height, width] normalised images.

        Returns:
            The network's usual output.
        """

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """List the blocks that can be fine-tuned, or have tokens merged before them.

        Returns:
            The module behind each layer, up to the last one that the output depends on.
        """

    def fold_branches(self) -> None:
        """Fold the parallel branches that only training needs, as MobileOne's and FastViT's, into one layer each."""

    def normalise(self, pixels: Tensor) -> Tensor:
        """Convert uint8 `pixels` [B, height, width, 3] to the network's input [B, 3, height, width]."""
        # TensorRT cannot transpose uint8, so the cast comes first.
        images = pixels.to(self.mean.dtype).permute(0, 3, 1, 2)
        # As whole rows, since ONNX Runtime broadcasts three channels-last values a pixel at a time.
        row_length = images.shape[3]
        mean = self.mean.repeat(1, 1, 1, row_length)
        inverse_std = self.inverse_std.repeat(1, 1, 1, row_length)
        return (images - mean) * inverse_std

    def depth_widths(self, shape: tuple[int, int]) -> list[int]:
        """Count the channels that each of `layers` adds to the tokens, by running a blank image of that `shape`."""
        _, outputs = self.read(torch.zeros(1, 3, *shape, device=self.mean.device))
        return [output.shape[1] if output.ndim == 4 else output.shape[2] for output in outputs]

    def forward(self, pixels: Tensor) -> Features:
        """Encode preprocessed uint8 `pixels` [B, height, width, 3], with every layer's tokens pooled to one grid."""
        embedding, outputs = self.read(self.normalise(pixels))
        # A square grid is read off each output, since merging tokens shrinks it.
        oblong = self.grid if self.grid and self.grid[0] != self.grid[1] else None
        grids = [oblong or _square_grid(output) for output in outputs]
        side = min(min(grid) for grid in grids)
        if self.token_grid:
            side = min(side, self.token_grid)

        summaries = []
        tokens = []
        for output, grid in zip(outputs, grids, strict=True):
            summary, layer_tokens = _summary_and_tokens(output, grid, side)
            summaries.append(summary)
            tokens.append(layer_tokens)
        pooled = torch.cat(summaries, dim=1) if embedding is None else embedding
        return Features(pooled, torch.cat(tokens, dim=2))


class TextEncoder(ABC):
    """A pretrained text network, frozen, that takes token embeddings so that prompts can be learned.

    It is not a Module, so that a method's weights never include it. A subclass defines `embed` and `encode`, and sets
    `width`. For an image-text model, subclass `image_text.AlignedTextEncoder`, which pads prompts.

    Args:
        network: The library's own model.

    Attributes:
        width: The width of the vectors that `encode` returns.
        padded_length: How many positions it computes for any prompt, or None if it computes only the prompt's.
        space_before_words: Whether `words` tokenizes a name after a space, as it stands in a prompt. SigLIP 2 has
            other tokens for a word at the start of a text.
    """

    width: int
    padded_length: int | None = None
    space_before_words = True

    def __init__(self, network: nn.Module) -> None:
        self.network = network.eval().requires_grad_(False)

    @abstractmethod
    def embed(self, text: str) -> Tensor:
        """Tokenize a text and look up its token embeddings.

        Args:
            text: A word or a whole prompt.

        Returns:
            [L, W] token embeddings, without the start and end tokens.
        """

    @abstractmethod
    def encode(self, prompts: Tensor) -> Tensor:
        """Run the network on prompts of equal length. Gradients flow back to them.

        Args:
            prompts: [N, L, W] token embeddings, without the start and end tokens.

        Returns:
            [N, width] text embeddings, not normalised.
        """

    def encode_shared(self, tokens: Tensor, prompts: Tensor) -> Tensor:
        """Encode prompts that share tokens, which a causal encoder can do with less work.

        Args:
            tokens: [T, W] token embeddings.
            prompts: [N, L] each prompt's rows of `tokens`.

        Returns:
            What `encode` returns.
        """
        return self.encode(functional.embedding(prompts, tokens))

    def words(self, names: Sequence[str]) -> Tensor:
        """Represent each name by one token embedding, the mean of its tokens.

        Args:
            names: States or objects, each of one word or several.

        Returns:
            [N, W] token embeddings.

        Raises:
            CzslError: If a name has no tokens.
        """
        means = []
        for name in names:
            tokens = self.embed(" " + name if self.space_before_words else name)
            if not len(tokens):
                raise CzslError(f"The text encoder finds no word in the label {name!r}. Rename it.")
            means.append(tokens.mean(dim=0))
        return torch.stack(means)


@dataclass(frozen=True)
class Backbone:
    """A pretrained image encoder and text encoder.

    Attributes:
        aligned: Whether the two were trained together, so that their embeddings can be compared as they are.
        temperature: The default divisor of cosine similarities.
        sources: Where the weights came from. The text encoder's are the last.
    """

    vision: ImageEncoder
    text: TextEncoder
    preprocessing: Preprocessing
    aligned: bool
    temperature: float
    sources: tuple[WeightsSource, ...]


def kept_depth(blocks: int | None, depth: int) -> int:
    """Resolve the setting `blocks` to how many of the image encoder's `depth` blocks are kept. None keeps all."""
    if blocks is not None and blocks > depth:
        raise CzslError(f"blocks is {blocks}, but the image encoder has only {depth}.")
    return blocks or depth


def choose_layers(requested: tuple[int, ...] | None, default: Sequence[int], depth: int) -> tuple[int, ...]:
    """Resolve the setting `layers` to distinct, ascending indices from 0. Negative ones count back from `depth`."""
    layers = default if requested is None else requested
    if not layers or not all(-depth <= layer < depth for layer in layers):
        raise CzslError(f"layers must list indices from 0 to {depth - 1} for this image encoder, not {list(layers)}.")
    return tuple(sorted({layer % depth for layer in layers}))


def spread_layers(depth: int, has_stages: bool) -> list[int]:
    """Pick up to four default layers from all through the network, because states such as colour show in early ones.

    They are the last block of each quarter, or the last stages of a network whose resolution falls, such as a CNN.
    """
    if has_stages or depth < 4:
        return list(range(depth))[-4:]
    return [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]


def _square_grid(output: Tensor) -> tuple[int, int]:
    """Find a layer's rows and columns of patches. A few prefix tokens do not change the integer square root."""
    side = int(output.shape[2]) if output.ndim == 4 else math.isqrt(output.shape[1])
    return side, side


def _summary_and_tokens(output: Tensor, grid: tuple[int, int], side: int) -> tuple[Tensor, Tensor]:
    """Split a layer's output into its class token or else its mean [B, C], and its patches pooled to [B, side², C]."""
    is_pooled = grid != (side, side)
    class_token = None
    patches = output
    if output.ndim == 3:
        prefix_length = output.shape[1] - math.prod(grid)
        if prefix_length:
            class_token = output[:, 0]
        patches = output[:, prefix_length:]
        if is_pooled:
            patches = patches.transpose(1, 2).unflatten(2, grid)

    if is_pooled:
        # ONNX has no adaptive pooling. These windows cover the map all the same.
        strides = [length // side for length in grid]
        window = [length - (side - 1) * stride for length, stride in zip(grid, strides, strict=True)]
        patches = functional.avg_pool2d(patches, window, strides)

    tokens = patches.flatten(2).transpose(1, 2) if patches.ndim == 4 else patches
    summary = tokens.mean(dim=1) if class_token is None else class_token
    return summary, tokens
