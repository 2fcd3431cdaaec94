"""Small networks that read a tower's features. Each exports with static shapes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError

_CORRECTION_GAIN = 0.05


def unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.float(), dim=-1)


def logits(queries: Tensor, vectors: Tensor) -> Tensor:
    """[B, D] and [N, D] to [B, N], in fp32 even under mixed precision, which is too coarse for them."""
    with torch.autocast(queries.device.type, enabled=False):
        return queries.float() @ vectors.float().T


def _uniform(*shape: int, fan_in: int) -> nn.Parameter:
    """As nn.Linear starts."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in))


class AttentionPool(nn.Module):
    """Multi-head attention with one query.

    With one query the key projection can be applied to it, and the value projection after pooling,
    so no token is ever projected. The key's bias is left out, since the softmax would cancel it.
    """

    def __init__(self, query_width: int, token_width: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise CzslError(f"attention_heads ({heads}) must divide the width ({width}).")
        self.heads, self.head_width = heads, width // heads
        self.query = nn.Linear(query_width, width)
        self.key = _uniform(heads, self.head_width, token_width, fan_in=token_width)
        self.value = _uniform(heads, token_width, self.head_width, fan_in=token_width)
        self.value_bias = nn.Parameter(torch.zeros(width))
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        """[B, P] and [B, N, C] to [B, D]."""
        values = self.dropout(self.weights(pooled, tokens) @ tokens).transpose(0, 1) @ self.value  # [H, B, D / H]
        return self.out(values.transpose(0, 1).flatten(1) + self.value_bias)

    def weights(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        """Each head's attention to each token [B, H, N]."""
        query = self.query(self.dropout(pooled)).unflatten(1, (self.heads, self.head_width))
        probes = (query.transpose(0, 1) @ self.key).transpose(0, 1)  # [B, H, C]
        return (probes @ tokens.transpose(1, 2) / math.sqrt(self.head_width)).softmax(dim=-1)


class Experts(nn.Module):
    """Two-layer experts, of which each image uses the `top_k` likeliest (HGRL's Eq. 2).

    All of them run as one batched product and the others are zeroed.
    """

    def __init__(self, count: int, top_k: int, width: int, dropout: float) -> None:
        super().__init__()
        self.top_k = min(top_k, count)
        hidden = width // 2
        self.first = _uniform(count, width, hidden, fan_in=width)
        self.first_bias = _uniform(count, 1, hidden, fan_in=width)
        self.second = _uniform(count, hidden, width, fan_in=hidden)
        self.second_bias = _uniform(count, 1, width, fan_in=hidden)
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor, confidence: Tensor) -> Tensor:
        """[B, D] and the router's probabilities [B, G] to [B, D]."""
        hidden = self.dropout((features[None] @ self.first + self.first_bias).relu())
        outputs = hidden @ self.second + self.second_bias  # [G, B, D]
        chosen = confidence.topk(self.top_k, dim=1).indices
        groups = torch.arange(confidence.shape[1], device=chosen.device)
        weights = confidence * (chosen[:, :, None] == groups).to(confidence.dtype).sum(dim=1)
        return (weights.T[:, :, None] * outputs).sum(dim=0)


class Correction(nn.Module):
    """A linear layer whose output is added to a unit vector. It starts at zero, and is scaled to move slowly."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, in_width))
        self.scale = _CORRECTION_GAIN / in_width

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(self.scale * features, self.weight)


def two_layers(in_width: int, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width))


def into_text_space(pooled_width: int, width: int, aligned: bool, dropout: float) -> nn.Module:
    """An aligned embedding is there already. Any other tower is joined to the text by a trained projection."""
    return nn.Identity() if aligned else nn.Sequential(nn.Dropout(dropout), nn.Linear(pooled_width, width))
