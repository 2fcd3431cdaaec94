"""The small networks that methods put on top of the image encoder. Each exports with static shapes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_core.errors import CzslError

_CORRECTION_GAIN = 0.05


def unit(vectors: Tensor) -> Tensor:
    """Apply L2 normalisation along the last axis.

    Args:
        vectors: [..., D] of any floating type.

    Returns:
        [..., D] unit vectors, in fp32.
    """
    return functional.normalize(vectors.float(), dim=-1)


def logits(queries: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `queries` [B, D] by text `vectors` [N, D] to give [B, N], in fp32 since half precision is too coarse."""
    with torch.autocast(queries.device.type, enabled=False):
        return queries.float() @ vectors.float().T


class AttentionPool(nn.Module):
    """Multi-head attention with one query and H heads.

    With one query the key projection can be applied to it, and the value projection after pooling,
    so no token is ever projected. The key's bias is left out, since the softmax would cancel it.
    """

    def __init__(self, query_width: int, token_width: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise CzslError(f"attention_heads ({heads}) must divide the width ({width}).")
        self.heads = heads
        self.head_width = width // heads
        self.query = nn.Linear(query_width, width)
        self.key = _uniform_parameter(heads, self.head_width, token_width, fan_in=token_width)
        self.value = _uniform_parameter(heads, token_width, self.head_width, fan_in=token_width)
        self.value_bias = nn.Parameter(torch.zeros(width))
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        """Pool `tokens` [B, N, C] to [B, D], with `pooled` [B, P] as the query."""
        attended = self.dropout(self.weights(pooled, tokens) @ tokens)  # [B, H, C]
        values = attended.transpose(0, 1) @ self.value  # [H, B, D / H]
        return self.out(values.transpose(0, 1).flatten(1) + self.value_bias)

    def weights(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        """Compute each head's attention [B, H, N] from `pooled` [B, P] to `tokens` [B, N, C]. It sums to 1 over N."""
        query = self.query(self.dropout(pooled)).unflatten(1, (self.heads, self.head_width))
        probes = (query.transpose(0, 1) @ self.key).transpose(0, 1)  # [B, H, C]
        scores = probes @ tokens.transpose(1, 2) / math.sqrt(self.head_width)
        return scores.softmax(dim=-1)


class Experts(nn.Module):
    """G two-layer experts, of which each image uses the `top_k` likeliest (HGRL's Eq. 2).

    All of them run as one batched product and the others are zeroed.
    """

    def __init__(self, count: int, top_k: int, width: int, dropout: float) -> None:
        super().__init__()
        self.top_k = min(top_k, count)
        hidden_width = width // 2
        self.first = _uniform_parameter(count, width, hidden_width, fan_in=width)
        self.first_bias = _uniform_parameter(count, 1, hidden_width, fan_in=width)
        self.second = _uniform_parameter(count, hidden_width, width, fan_in=hidden_width)
        self.second_bias = _uniform_parameter(count, 1, width, fan_in=hidden_width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor, confidence: Tensor) -> Tensor:
        """Run the experts on `features` [B, D], and add up the chosen ones' outputs as [B, D].

        The router's probabilities `confidence` [B, G] choose the experts and weight them, and are not renormalised.
        """
        hidden = (features[None] @ self.first + self.first_bias).relu()
        outputs = self.dropout(hidden) @ self.second + self.second_bias  # [G, B, D]

        chosen = confidence.topk(self.top_k, dim=1).indices  # [B, K]
        experts = torch.arange(confidence.shape[1], device=chosen.device)
        one_hot = (chosen[:, :, None] == experts).to(confidence.dtype)  # [B, K, G]
        weights = confidence * one_hot.sum(dim=1)
        return (weights.T[:, :, None] * outputs).sum(dim=0)


class Correction(nn.Module):
    """A linear layer whose output is added to a unit vector. It starts at zero, and is scaled to move slowly."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, in_width))
        self.scale = _CORRECTION_GAIN / in_width

    def forward(self, features: Tensor) -> Tensor:
        """Project `features` [B, in_width] to [B, D]."""
        return functional.linear(self.scale * features, self.weight)


def two_layers(in_width: int, width: int, dropout: float) -> nn.Sequential:
    """Build an MLP with one hidden layer, which is as wide as its output."""
    return nn.Sequential(nn.Linear(in_width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width))


def into_text_space(pooled_width: int, width: int, aligned: bool, dropout: float) -> nn.Module:
    """Build the projection of the pooled image vector into text space, or the identity if it is there already."""
    if aligned:
        return nn.Identity()
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(pooled_width, width))


def _uniform_parameter(*shape: int, fan_in: int) -> nn.Parameter:
    """Initialise a parameter as nn.Linear does."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in))
