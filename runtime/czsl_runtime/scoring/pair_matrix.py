"""The pairs' text embeddings [C, D], in each of the forms that a bundle can store.

Most of a pair's embedding is a part for its state plus a part for its object. The compressed forms keep those as
`state_part` [S, D] and `object_part` [O, D] in fp32. They quantize or truncate only the residual `rest`, whose norm
is small.

| Form | Matrices |
| dense | `pairs` [C, D] alone |
| fp16 | The parts, and `rest` [D, C] |
| int8 | The parts, `rest` [D, C] and `rest_scales` [C] |
| shortlist | The parts, `rest` [r, C], `rest_basis` [r, D], and `pairs` to score the shortlist exactly |
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from czsl_core.types import Array

ScorerForm = Literal["dense", "fp16", "int8", "shortlist"]
Matrices = Mapping[str, Array]

# Image embeddings are quantized to 7 bits, so that two products with int8 weights cannot saturate a CPU's 16-bit sum.
QUERY_LIMIT = 63
LEAST_QUERY_SCALE = 1e-12
_CHUNK_COLUMNS = 8192
# The axis that runs over the candidates, in each matrix that has one.
_CANDIDATE_AXES = {"pairs": 0, "rest_scales": 0, "rest": 1}


def form_of(matrices: Matrices) -> ScorerForm:
    """Tell from their names which form a scorer's matrices are in."""
    if "rest" not in matrices:
        return "dense"
    if "rest_basis" in matrices:
        return "shortlist"
    if "rest_scales" in matrices:
        return "int8"
    return "fp16"


def products(matrices: Matrices, pairs: Array, queries: Array) -> Array:
    """Multiply image embeddings [N, D] by the text embeddings of the candidates `pairs` [C, 2], giving [N, C]."""
    if "pairs" in matrices:
        return queries @ matrices["pairs"].T

    total = _part_products(matrices, pairs, queries)
    is_int8 = "rest_scales" in matrices
    if is_int8:  # quantize the embeddings as the scorer graph does
        peak = np.abs(queries).max(axis=1, keepdims=True)
        scale = np.maximum(peak / QUERY_LIMIT, LEAST_QUERY_SCALE)
        queries = np.rint(queries / scale) * scale
    for start in range(0, len(pairs), _CHUNK_COLUMNS):
        chunk = slice(start, start + _CHUNK_COLUMNS)
        residual = queries @ matrices["rest"][:, chunk].astype(np.float32)
        if is_int8:
            residual = residual * matrices["rest_scales"][chunk]
        total[:, chunk] += residual
    return total


def rough_products(matrices: Matrices, pairs: Array, queries: Array) -> Array:
    """Approximate `products` [N, C] with the low-rank residual, which is how the shortlist form picks its shortlist."""
    projected = queries @ matrices["rest_basis"].T
    return _part_products(matrices, pairs, queries) + projected @ matrices["rest"]


def vectors(matrices: Matrices, pairs: Array, columns: Array) -> Array:
    """Decompress to fp32 the text embeddings [n, D] of some `columns` [n] of the candidates `pairs` [C, 2]."""
    if "pairs" in matrices:
        return matrices["pairs"][columns]
    residuals = matrices["rest"][:, columns]
    if "rest_scales" in matrices:
        residuals = residuals * matrices["rest_scales"][columns]
    state_parts = matrices["state_part"][pairs[columns, 0]]
    object_parts = matrices["object_part"][pairs[columns, 1]]
    return state_parts + object_parts + residuals.T


def select(matrices: Matrices, columns: Array) -> dict[str, Array]:
    """Keep only the candidates in `columns`, in that order. The matrices keep their form."""
    selected = dict(matrices)
    for name, axis in _CANDIDATE_AXES.items():
        if name in matrices:
            selected[name] = matrices[name].take(columns, axis=axis)
    return selected


def _part_products(matrices: Matrices, pairs: Array, queries: Array) -> Array:
    states = queries @ matrices["state_part"].T
    objects = queries @ matrices["object_part"].T
    return states[:, pairs[:, 0]] + objects[:, pairs[:, 1]]
