"""HGRL's heads, rearranged for export so that a GPU runs them in few kernels.

Each product serves the state branch and the object branch at once, and consecutive linear layers are multiplied out.
The queries equal those of `HGRL.queries`, which is the form to read first. Export's parity check compares the two.

Shapes: B images, C channels of a token, H attention heads in each branch, D the heads' width, G groups, E an expert's
hidden width, and W the width of the text.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from czsl_train.backbones.base import Features
from czsl_train.methods.hgrl.branch import Branch
from czsl_train.methods.layers import Correction

if TYPE_CHECKING:
    from czsl_train.methods.hgrl.method import HGRL

# Stands for minus infinity, which would give NaN in a product with 0.
_LOWEST = -1e30
_LEAST_SQUARED_NORM = 1e-24
# TensorRT pads a product whose sides are not multiples of this, with a kernel of its own.
_ALIGNMENT = 8


class _Affine(NamedTuple):
    """The map `x @ weight + bias`."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, layer: nn.Module) -> "_Affine":
        assert isinstance(layer, nn.Linear)
        return cls(layer.weight.T, layer.bias)

    def then(self, other: "_Affine") -> "_Affine":
        return _Affine(self.weight @ other.weight, self.bias @ other.weight + other.bias)

    def after_standardiser(self, scale: Tensor, shift: Tensor) -> "_Affine":
        return _Affine(scale[:, None] * self.weight, shift @ self.weight + self.bias)


class _Linear(nn.Module):
    """One affine map, or one for each entry of the input's first axis."""

    def __init__(self, *maps: _Affine) -> None:
        super().__init__()
        weights = torch.stack([affine.weight for affine in maps])
        biases = torch.stack([affine.bias for affine in maps])[:, None]
        self.weight = _constant(weights.squeeze(0))
        self.bias = _constant(biases.squeeze(0))

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight + self.bias


class FusedHeads(nn.Module):
    """Maps features that are not yet standardised to queries. It holds copies of the trained weights.

    The heads of `method` must be in use. `scales` and `shifts` are the standardisers', as in `Method.fused_heads`.
    """

    @torch.no_grad()
    def __init__(self, method: "HGRL", scales: Features, shifts: Features) -> None:
        super().__init__()
        config = method.setup.config
        branches = (method.state, method.object)
        self.attention = _Attention(branches, scales, shifts)
        outputs = [_attention_output(branch, scales, shifts) for branch in branches]
        self.branches = _Experts(branches, outputs) if config.gavr else _Linear(*outputs)

        self.base: nn.Module = nn.Identity()  # an aligned backbone's pooled vector is not standardised
        if isinstance(method.base, nn.Sequential):
            self.base = _Linear(_Affine.of(method.base[-1]).after_standardiser(scales.pooled, shifts.pooled))

        self.pair_hidden = None if method.pair is None else _Linear(_Affine.of(method.pair[0]))
        self.pair_output = None
        self.corrections = None
        if config.zero_shot_start:
            self.corrections = _Linear(*_corrections(method))
        elif method.pair is not None:
            self.pair_output = _Linear(_Affine.of(method.pair[-1]))

        self.temperature = method.setup.temperature
        self.adds_base_to_pair = method.pair is not None and method.fusion.pair_queries == 1

    def forward(self, features: Features) -> Tensor:
        """Compute the queries [B, Q, W]."""
        embedding = self.base(features.pooled)
        heads = self.branches(self.attention(features))  # [2, B, D]
        if self.pair_hidden is not None:
            pair = self.pair_hidden(heads.transpose(0, 1).flatten(1)).relu()
            if self.pair_output is not None:
                pair = self.pair_output(pair)
            heads = torch.cat([pair[None], heads])

        embedding = embedding[None]
        if self.corrections is not None:
            heads = _unit(embedding) + self.corrections(heads)
        vectors = _unit(torch.cat([embedding, heads]))
        if self.adds_base_to_pair:
            share = 1.0 if self.corrections is None else 0.5
            vectors = torch.cat([share * (vectors[:1] + vectors[1:2]), vectors[2:]])
        return vectors.transpose(0, 1) / self.temperature


class _Attention(nn.Module):
    """Both branches' `AttentionPool` as one with twice the heads, up to its value projection.

    With `residual_attention`, the pooled vector follows the values, for the output layer to add.
    """

    def __init__(self, branches: tuple[Branch, Branch], scales: Features, shifts: Features) -> None:
        super().__init__()
        pools = [branch.attention for branch in branches]
        self.heads = pools[0].heads
        self.is_residual = branches[0].config.residual_attention
        weight = torch.cat([pool.query.weight for pool in pools]).T
        bias = torch.cat([pool.query.bias for pool in pools])
        self.query = _Linear(_Affine(weight, bias).after_standardiser(scales.pooled, shifts.pooled))
        # The tokens' shift adds the same to every score, which the softmax cancels.
        keys = torch.cat([pool.key for pool in pools])
        self.key = _constant(keys * scales.tokens / math.sqrt(pools[0].head_width))
        self.value = _constant(scales.tokens[:, None] * torch.cat([pool.value for pool in pools]))

    def forward(self, features: Features) -> Tensor:
        pooled, tokens = features
        query = self.query(pooled).unflatten(1, (2 * self.heads, -1))
        probes = (query.transpose(0, 1) @ self.key).transpose(0, 1)  # [B, 2H, C]
        weights = (probes @ tokens.transpose(1, 2)).softmax(dim=-1)
        values = (weights @ tokens).transpose(0, 1) @ self.value  # [2H, B, D / H]
        values = values.unflatten(0, (2, self.heads)).transpose(1, 2).flatten(2)  # [2, B, D]
        return torch.cat([values, pooled.expand(2, -1, -1)], dim=2) if self.is_residual else values


class _Experts(nn.Module):
    """Both branches' routers and experts (Eq. 1 to 3), as two products with a gate between them.

    The first product gives G logits, D features that pass through, and for each expert its hidden layer and a 1 that
    carries the bias of its second layer. A branch with fewer groups is padded with experts that are never chosen.
    """

    def __init__(self, branches: tuple[Branch, Branch], attention_outputs: list[_Affine]) -> None:
        super().__init__()
        self.groups = max(branch.groups for branch in branches)
        self.top_k = branches[0].config.experts_per_image
        _, width, hidden_width = branches[0].experts.first.shape
        firsts = [self._first_layer(branch) for branch in branches]
        self.first = _Linear(*(output.then(first) for output, first in zip(attention_outputs, firsts, strict=True)))
        self.second = _constant(torch.stack([self._second_layer(branch) for branch in branches]))

        # Which expert each column of the first product belongs to: [G, columns].
        owners = torch.eye(self.groups).repeat_interleave(hidden_width + 1, dim=1)
        owners = _align(functional.pad(owners, (self.groups + width, 0)))
        self.owners = _constant(owners)
        self.is_ungated = _constant(1 - owners.sum(dim=0))
        self.floor = _constant(_LOWEST * self.is_ungated)  # ReLU for the experts alone
        # Whether the column's group comes before the row's, and so wins a tie with it: [G, G].
        self.is_earlier = _constant(torch.ones(self.groups, self.groups).tril(-1))

    def forward(self, values: Tensor) -> Tensor:
        first = self.first(values)
        gates = self._gates(first[..., : self.groups])
        column_gates = (gates[..., None] * self.owners).sum(dim=-2) + self.is_ungated
        return (column_gates * first.maximum(self.floor)) @ self.second

    def _gates(self, logits: Tensor) -> Tensor:
        """Keep the probabilities [2, B, G] of the likeliest experts. Counting each one's rivals needs no TopK."""
        mine = logits[..., :, None]
        others = logits[..., None, :]
        is_ahead = (others > mine).float() + (others >= mine).float() * self.is_earlier
        is_chosen = is_ahead.clamp(max=1).sum(dim=-1) < self.top_k
        return logits.softmax(dim=-1) * is_chosen.float()

    def _first_layer(self, branch: Branch) -> _Affine:
        missing = self.groups - branch.groups
        width = branch.router.in_features
        weights = [
            functional.pad(branch.router.weight.T, (0, missing)),
            torch.eye(width),
            functional.pad(branch.experts.first.transpose(0, 1), (0, 1, 0, missing)).flatten(1),
        ]
        biases = [
            functional.pad(branch.router.bias, (0, missing), value=_LOWEST),
            torch.zeros(width),
            functional.pad(branch.experts.first_bias[:, 0], (0, 1, 0, missing), value=1).flatten(),
        ]
        return _Affine(_align(torch.cat(weights, dim=1)), _align(torch.cat(biases)))

    def _second_layer(self, branch: Branch) -> Tensor:
        missing = self.groups - branch.groups
        width = branch.router.in_features
        experts = torch.cat([branch.experts.second, branch.experts.second_bias], dim=1)  # [G, E + 1, D]
        experts = functional.pad(experts, (0, 0, 0, 0, 0, missing)).flatten(0, 1)
        rows = [torch.zeros(self.groups, width), torch.eye(width), branch.beta * experts]
        return _align(torch.cat(rows).T).T


def _attention_output(branch: Branch, scales: Features, shifts: Features) -> _Affine:
    """Take the attention's output layer, with the value bias and the tokens' shift, which passes through a mean."""
    pool = branch.attention
    bias = (shifts.tokens @ pool.value).flatten() + pool.value_bias
    output = _Affine(pool.out.weight.T, pool.out(bias))
    if not branch.config.residual_attention:
        return output
    weight = torch.cat([output.weight, branch.shortcut(scales.pooled.diag())])
    return _Affine(weight, output.bias + branch.shortcut(shifts.pooled))


def _corrections(method: "HGRL") -> list[_Affine]:
    """Map the pair head's hidden layer, if there is one, and both branches to what they add to the embedding."""

    def correction(name: str) -> _Affine:
        layer = method.corrections[name]
        assert isinstance(layer, Correction)
        weight = method.correction_weight() * layer.scale * layer.weight.T
        return _Affine(weight, torch.zeros(weight.shape[1]))

    pair = [] if method.pair is None else [_Affine.of(method.pair[-1]).then(correction("pair"))]
    return [*pair, correction("state"), correction("object")]


def _unit(vectors: Tensor) -> Tensor:
    """Normalise, in a form that TensorRT fuses into one kernel."""
    squared_norms = (vectors * vectors).sum(dim=-1, keepdim=True)
    return vectors / squared_norms.clamp(min=_LEAST_SQUARED_NORM).sqrt()


def _align(tensor: Tensor) -> Tensor:
    return functional.pad(tensor, (0, -tensor.shape[-1] % _ALIGNMENT))


def _constant(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)
