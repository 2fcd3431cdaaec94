"""What a method may expect of a vision tower and a text tower."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError
from czsl_core.images.preprocess import Preprocessing
from czsl_train.run import WeightsSource


class Features(NamedTuple):
    """`pooled` [B, P] and `tokens` [B, N, C]. Tokens from several depths are joined along C."""

    pooled: Tensor
    tokens: Tensor


class ImageEncoder(nn.Module, ABC):
    """Turns uint8 pixels [B, H, W, 3] into Features, reading the depths in `layers`."""

    mean: Tensor
    inverse_std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], layers: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self.layers = layers
        self.token_grid: int | None = None
        self.merge_before: tuple[int, ...] = ()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("inverse_std", 1 / (255 * torch.tensor(std).view(1, 3, 1, 1)), persistent=False)

    @abstractmethod
    def read(self, images: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        """The tower's own embedding, if it has one, and each depth as [B, C, H, W] or [B, N, C]."""

    @abstractmethod
    def bare(self, images: Tensor) -> Tensor:
        """The pretrained network as it is usually run, which speed is compared with."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The module behind each depth, up to the last one that the output depends on."""

    def fold_branches(self) -> None:
        """Fold the parallel branches that only training needs, as MobileOne's and FastViT's, into one layer each."""

    def normalise(self, pixels: Tensor) -> Tensor:
        # TensorRT cannot transpose uint8, so the cast comes first.
        images = pixels.to(self.mean.dtype).permute(0, 3, 1, 2)
        # As whole rows, since ONNX Runtime broadcasts three channels-last values a pixel at a time.
        mean, inverse_std = (values.repeat(1, 1, 1, images.shape[3]) for values in (self.mean, self.inverse_std))
        return (images - mean) * inverse_std

    def depth_widths(self, size: int) -> list[int]:
        """How many of the tokens' channels each depth gives."""
        depths = self.read(torch.zeros(1, 3, size, size, device=self.mean.device))[1]
        return [depth.shape[1 if depth.ndim == 4 else 2] for depth in depths]

    def forward(self, pixels: Tensor) -> Features:
        embedding, depths = self.read(self.normalise(pixels))
        grid = min(self.token_grid or _side(depths[-1]), *map(_side, depths))
        summaries, tokens = zip(*(_summary_and_tokens(depth, grid) for depth in depths), strict=True)
        pooled = torch.cat(summaries, dim=1) if embedding is None else embedding
        return Features(pooled, torch.cat(tokens, dim=2))


class TextEncoder(ABC):
    """A frozen text encoder. It is no Module, so that a method's weights never include it.

    `padded_length` is how many positions it computes for any prompt, or None if it computes only the prompt's.
    """

    width: int
    padded_length: int | None = None

    def __init__(self, network: nn.Module) -> None:
        self.network = network.eval().requires_grad_(False)

    @abstractmethod
    def embed(self, text: str) -> Tensor:
        """Token embeddings [L, W], without the start and end tokens."""

    @abstractmethod
    def encode(self, prompts: Tensor) -> Tensor:
        """Token embeddings [N, L, W] to vectors [N, width], not normalised."""

    def words(self, names: Sequence[str]) -> Tensor:
        """One vector [W] for each name: the mean of its tokens."""
        tokens = [self.embed(name) for name in names]
        for name, found in zip(names, tokens, strict=True):
            if not len(found):
                raise CzslError(f"The text tower finds no word in the label {name!r}. Rename it.")
        return torch.stack([found.mean(dim=0) for found in tokens])


@dataclass(frozen=True)
class Backbone:
    """`aligned` towers were trained together, so that their vectors can be compared as they are."""

    vision: ImageEncoder
    text: TextEncoder
    preprocessing: Preprocessing
    aligned: bool
    temperature: float
    sources: tuple[WeightsSource, ...]


def kept_depth(blocks: int | None, depth: int) -> int:
    if blocks is not None and blocks > depth:
        raise CzslError(f"blocks is {blocks}, but the tower has only {depth}.")
    return blocks or depth


def choose_layers(asked: tuple[int, ...] | None, default: Sequence[int], depth: int) -> tuple[int, ...]:
    layers = default if asked is None else asked
    if not layers or not all(-depth <= layer < depth for layer in layers):
        raise CzslError(f"layers must list depths from 0 to {depth - 1} for this tower, not {list(layers)}.")
    return tuple(sorted({layer % depth for layer in layers}))


def spread_layers(depth: int, has_stages: bool) -> list[int]:
    """Four depths, because states such as colour live in early layers."""
    if has_stages or depth < 4:
        return list(range(depth))[-4:]
    return [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]


def between(start: Tensor, prompts: Tensor, end: Tensor) -> Tensor:
    """Put the start and end tokens, each [W], around prompts [N, L, W]."""
    count = len(prompts)
    return torch.cat([start.expand(count, 1, -1), prompts, end.expand(count, 1, -1)], dim=1)


def _side(depth: Tensor) -> int:
    return int(depth.shape[2]) if depth.ndim == 4 else math.isqrt(depth.shape[1])


def _summary_and_tokens(depth: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """The class token or else the mean [B, C], and the map averaged down to [B, grid * grid, C]."""
    side, class_token = _side(depth), None
    if depth.ndim == 3:
        prefix = depth.shape[1] - side * side
        class_token, depth = depth[:, 0] if prefix else None, depth[:, prefix:]
        if side != grid:
            depth = depth.transpose(1, 2).unflatten(2, (side, side))
    if side != grid:
        # ONNX has no adaptive pooling. These windows cover the map all the same.
        stride = side // grid
        depth = functional.avg_pool2d(depth, side - (grid - 1) * stride, stride)
    tokens = depth.flatten(2).transpose(1, 2) if depth.ndim == 4 else depth
    return tokens.mean(dim=1) if class_token is None else class_token, tokens
