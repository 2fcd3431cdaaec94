"""The pairs' text vectors [C, D], in the forms that a bundle can hold them in.

Most of a pair's vector is a part for its state plus a part for its object. The compact forms keep those two small
matrices in fp32, and so round or cut only the `rest`, which is short.

| Form | Holds, besides `state_part` [S, D] and `object_part` [O, D] |
| dense | `pairs` [C, D] and nothing else |
| fp16 | `rest` [D, C] |
| int8 | `rest` [D, C], `rest_scales` [C] |
| shortlist | `rest` [r, C], `rest_basis` [r, D], and `pairs` to score the shortlist exactly |
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from czsl_core.types import Array

ScorerForm = Literal["dense", "fp16", "int8", "shortlist"]
Matrices = Mapping[str, Array]
# Seven bits, so that two products with int8 weights cannot saturate a CPU's 16-bit sum.
QUERY_LIMIT, LEAST_QUERY_SCALE = 63, 1e-12
_COLUMNS = 8192


def form_of(matrices: Matrices) -> ScorerForm:
    if "rest" not in matrices:
        return "dense"
    return "shortlist" if "rest_basis" in matrices else "int8" if "rest_scales" in matrices else "fp16"


def products(matrices: Matrices, pairs: Array, queries: Array) -> Array:
    """[N, D] to [N, C]."""
    if "pairs" in matrices:
        return queries @ matrices["pairs"].T
    rest, total = matrices["rest"], _parts(matrices, pairs, queries)
    if "rest_scales" in matrices:
        scale = np.maximum(np.abs(queries).max(axis=1, keepdims=True) / QUERY_LIMIT, LEAST_QUERY_SCALE)
        queries = np.rint(queries / scale) * scale
    for start in range(0, len(pairs), _COLUMNS):
        span = slice(start, start + _COLUMNS)
        found = queries @ rest[:, span].astype(np.float32)
        total[:, span] += found * matrices["rest_scales"][span] if "rest_scales" in matrices else found
    return total


def rough_products(matrices: Matrices, pairs: Array, queries: Array) -> Array:
    """What a shortlist is drawn up by: [N, D] to [N, C]."""
    return _parts(matrices, pairs, queries) + (queries @ matrices["rest_basis"].T) @ matrices["rest"]


def vectors(matrices: Matrices, pairs: Array, columns: Array) -> Array:
    """The fp32 vectors [n, D] of the candidates `columns` [n]."""
    if "pairs" in matrices:
        return matrices["pairs"][columns]
    rest = matrices["rest"][:, columns] * (matrices["rest_scales"][columns] if "rest_scales" in matrices else 1)
    return matrices["state_part"][pairs[columns, 0]] + matrices["object_part"][pairs[columns, 1]] + rest.T


def select(matrices: Matrices, columns: Array) -> dict[str, Array]:
    """The matrices of the candidates `columns` alone."""
    axes = {"pairs": 0, "rest_scales": 0, "rest": 1}
    return {name: m.take(columns, axis=axes[name]) if name in axes else m for name, m in matrices.items()}


def _parts(matrices: Matrices, pairs: Array, queries: Array) -> Array:
    states, objects = queries @ matrices["state_part"].T, queries @ matrices["object_part"].T
    return states[:, pairs[:, 0]] + objects[:, pairs[:, 1]]
