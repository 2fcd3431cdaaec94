"""Compresses a scorer's pair matrix, and measures how often that changes the top pair.

Each pair's embedding is split into a part for its state, a part for its object, and a residual. Only the residual,
stored as `rest`, is quantized or reduced in rank. `czsl_runtime.scoring.pair_matrix` lists each form's matrices.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import get_args

import numpy as np

from czsl_core.errors import CheckFailed, CzslError
from czsl_core.types import Array
from czsl_runtime.manifest import Compression
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Scorer

_MIN_TOP1_AGREEMENT = 0.995
_LEAST_SQUARES_ROUNDS = 3
# The rank of a shortlist's residual, and how many pairs at most its basis is fitted on.
_RANK = 24
_BASIS_ROWS = 16384
# TensorRT's TopK ends at 3,840.
_SHORTLIST_SIZES = (256, 512, 1024, 2048, 3840)
# A shortlist is this many times as long as the validation photos need.
_SHORTLIST_MARGIN = 2
_CHUNK_ROWS = 8192
_QUERY_BATCH = 32

# Computes the residuals [n, D] of a slice of the pairs, so that all of them are never held in fp32 at once.
_Residuals = Callable[[slice], Array]


def compress(scorer: Scorer, form: ScorerForm, queries: Array) -> tuple[Scorer, Compression | None]:
    """Compress a dense scorer, and raise `CheckFailed` if too many photos get another top pair.

    The validation `queries` [N, Q, D] also decide a shortlist's size. The form `dense` gives the same scorer and None.
    """
    _check_form(scorer, form)
    if form == "dense":
        return scorer, None
    compressed = factorised(scorer, form)
    _, top_columns = scorer.rank(queries, 1)

    if form == "shortlist":
        ranks = _approximate_ranks(compressed, queries, top_columns)
        size = _shortlist_size(ranks, len(scorer.pairs))
        compressed = dataclasses.replace(compressed, shortlist=size)
        changed = sum(rank >= size for rank in ranks)
    else:
        _, new_top_columns = compressed.rank(queries, 1)
        changed = int((new_top_columns != top_columns).sum())

    photo_count = len(queries)
    allowed = max((1 - _MIN_TOP1_AGREEMENT) * photo_count, 1)  # any set may hold one near tie
    if changed > allowed:
        raise CheckFailed(
            f"The {form} scorer changes the top pair of {changed} of {photo_count} validation photos, "
            "so no bundle was written. Use a more exact --scorer."
        )
    agreement = 1 - changed / photo_count if photo_count else None
    return compressed, Compression(form, compressed.shortlist, agreement)


def factorised(scorer: Scorer, form: ScorerForm) -> Scorer:
    """Split a dense pair matrix into state parts, object parts and a compressed residual, without any check.

    `form` is `fp16`, `int8` or `shortlist`. A shortlist's size is not set yet.
    """
    dense = scorer.matrices["pairs"]
    pairs = scorer.pairs
    state_part, object_part = _fit_parts(scorer)

    def residuals(rows: slice) -> Array:
        return dense[rows] - state_part[pairs[rows, 0]] - object_part[pairs[rows, 1]]

    matrices = {**scorer.matrices, "state_part": state_part, "object_part": object_part}
    if form == "shortlist":  # which keeps the dense matrix, to score the shortlist exactly
        matrices |= _low_rank_residual(residuals, len(pairs))
    else:
        del matrices["pairs"]
        if form == "fp16":
            matrices |= _fp16_residual(residuals, len(pairs))
        else:
            matrices |= _int8_residual(residuals, len(pairs), width=dense.shape[1])
    return dataclasses.replace(scorer, matrices=matrices)


def _check_form(scorer: Scorer, form: ScorerForm) -> None:
    forms = get_args(ScorerForm)
    if form not in forms:
        raise CzslError(f"The scorer must be one of {', '.join(forms)}, not '{form}'.")
    if form != "dense" and not scorer.fusion.pair_queries:
        raise CzslError("This method has no matrix of pairs to compress. Use --scorer dense.")
    if form == "shortlist" and scorer.fusion.space != "log":
        raise CzslError("Probabilities need every pair's score. Use --scorer int8, or train with fusion = log.")


def _fit_parts(scorer: Scorer) -> tuple[Array, Array]:
    """Fit the state parts [S, D] and the object parts [O, D] by alternating least squares."""
    dense = scorer.matrices["pairs"]
    state_of_pair = scorer.pairs[:, 0]
    object_of_pair = scorer.pairs[:, 1]
    state_part = np.zeros((len(scorer.vocabulary.states), scorer.width), np.float32)
    object_part = np.zeros((len(scorer.vocabulary.objects), scorer.width), np.float32)

    # One round is exact if every state comes with every object.
    has_all_pairs = len(scorer.pairs) == len(state_part) * len(object_part)
    rounds = 1 if has_all_pairs else _LEAST_SQUARES_ROUNDS
    for _ in range(rounds):
        for state in np.unique(state_of_pair):
            rows = np.flatnonzero(state_of_pair == state)
            state_part[state] = (dense[rows] - object_part[object_of_pair[rows]]).mean(axis=0)
        for obj in np.unique(object_of_pair):
            rows = np.flatnonzero(object_of_pair == obj)
            object_part[obj] = (dense[rows] - state_part[state_of_pair[rows]]).mean(axis=0)
    return state_part, object_part


def _low_rank_residual(residuals: _Residuals, pair_count: int) -> dict[str, Array]:
    """Project the residuals onto their principal components."""
    stride = math.ceil(pair_count / _BASIS_ROWS)
    sample = residuals(slice(None, None, stride))
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)
    largest_first = eigenvectors.T[::-1]
    basis = largest_first[:_RANK].copy()
    chunks = [basis @ residuals(rows).T for rows in _slices(pair_count, _CHUNK_ROWS)]
    return {"rest_basis": basis, "rest": np.concatenate(chunks, axis=1)}


def _fp16_residual(residuals: _Residuals, pair_count: int) -> dict[str, Array]:
    chunks = [residuals(rows).astype(np.float16).T.copy() for rows in _slices(pair_count, _CHUNK_ROWS)]
    return {"rest": np.concatenate(chunks, axis=1)}


def _int8_residual(residuals: _Residuals, pair_count: int, width: int) -> dict[str, Array]:
    """Quantize the residuals symmetrically, with a scale for each pair."""
    quantized = np.empty((width, pair_count), dtype=np.int8)
    scales = np.empty(pair_count, dtype=np.float32)
    for rows in _slices(pair_count, _CHUNK_ROWS):
        values = residuals(rows)
        scales[rows] = np.abs(values).max(axis=1).clip(1e-12) / 127
        quantized[:, rows] = np.rint(values / scales[rows, None]).astype(np.int8).T
    return {"rest": quantized, "rest_scales": scales}


def _approximate_ranks(scorer: Scorer, queries: Array, columns: Array) -> list[int]:
    """Count, for each photo, the candidates that the low-rank scores put ahead of its entry in `columns` [N, 1]."""
    ranks: list[int] = []
    for rows in _slices(len(queries), _QUERY_BATCH):
        scores = scorer.scores(queries[rows], rough=True) + scorer.offsets().astype(np.float32)
        is_ahead = scores > np.take_along_axis(scores, columns[rows], axis=1)
        ranks.extend(is_ahead.sum(axis=1).tolist())
    return ranks


def _shortlist_size(ranks: list[int], pair_count: int) -> int:
    """Choose the smallest size that holds every rank with a margin. Failing that, or with no photos, the largest."""
    size = _SHORTLIST_SIZES[-1]
    if ranks:
        needed = _SHORTLIST_MARGIN * (max(ranks) + 1)
        size = min((option for option in _SHORTLIST_SIZES if option >= needed), default=size)
    return min(size, pair_count)


def _slices(length: int, step: int) -> Iterator[slice]:
    for start in range(0, length, step):
        yield slice(start, start + step)
