"""Packs prompts into one sequence in which each beginning that they share stands once."""

from typing import NamedTuple

import torch
from torch import Tensor


class PrefixTree(NamedTuple):
    """A sequence of M nodes, on which a causal transformer computes what it would for each of N prompts alone.

    Attributes:
        tokens: [M] each node's token.
        positions: [M] its position in its prompts.
        mask: [M, M] to add to the attention scores, so that a node sees only itself and its ancestors.
        ends: [N] the node of each prompt's last token.
    """

    tokens: Tensor
    positions: Tensor
    mask: Tensor
    ends: Tensor

    @classmethod
    def of(cls, prompts: Tensor) -> "PrefixTree":
        """Build the tree of `prompts` [N, L], whose tokens are integers."""
        device = prompts.device
        nodes: dict[tuple[int, ...], int] = {}
        paths = []
        for prompt in prompts.tolist():
            prefixes = [tuple(prompt[: position + 1]) for position in range(len(prompt))]
            paths.append([nodes.setdefault(prefix, len(nodes)) for prefix in prefixes])

        path_nodes = torch.tensor(paths, device=device)  # [N, L]
        later, earlier = torch.tril_indices(prompts.shape[1], prompts.shape[1], device=device)
        mask = torch.full((len(nodes), len(nodes)), -torch.inf, device=device)
        mask[path_nodes[:, later], path_nodes[:, earlier]] = 0
        return cls(
            tokens=torch.tensor([prefix[-1] for prefix in nodes], device=device),
            positions=torch.tensor([len(prefix) - 1 for prefix in nodes], device=device),
            mask=mask,
            ends=path_nodes[:, -1],
        )
