"""Makes a scorer's pair matrix cheaper to read, and measures what that changes."""

import dataclasses
from collections.abc import Iterator
from typing import get_args

import numpy as np

from czsl_core.errors import CheckFailed, CzslError
from czsl_core.types import Array
from czsl_runtime.bundle import Compression
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Scorer

LEAST_AGREEMENT = 0.995
_RANK, _BASIS_ROWS, _CHUNK_ROWS, _FITTING_ROUNDS = 24, 16384, 8192, 3
# TensorRT's TopK ends at 3,840.
_SHORTLISTS, _MARGIN = (256, 512, 1024, 2048, 3840), 2
_QUERY_BATCH = 32


def check_form(scorer: Scorer, form: ScorerForm) -> None:
    if form not in get_args(ScorerForm):
        raise CzslError(f"The scorer must be one of {', '.join(get_args(ScorerForm))}, not '{form}'.")
    if form != "dense" and not scorer.fusion.pair_queries:
        raise CzslError("This method has no matrix of pairs to make smaller. Use --scorer dense.")
    if form == "shortlist" and scorer.fusion.space != "log":
        raise CzslError("Probabilities need every pair's score. Use --scorer int8, or train with fusion = log.")


def compress(scorer: Scorer, form: ScorerForm, queries: Array) -> tuple[Scorer, Compression | None]:
    """`queries` [N, Q, D] of real photos size the shortlist, and must keep their top pair."""
    check_form(scorer, form)
    if form == "dense":
        return scorer, None
    compact = factorised(scorer, form)
    best = scorer.rank(queries, 1)[1]
    if form == "shortlist":
        places = [_places(compact, *batch) for batch in zip(_batches(queries), _batches(best), strict=True)]
        needed = _MARGIN * max((int(place.max()) + 1 for place in places), default=_SHORTLISTS[-1])
        size = min(next((size for size in _SHORTLISTS if size >= needed), _SHORTLISTS[-1]), len(scorer.pairs))
        compact, agreeing = dataclasses.replace(compact, shortlist=size), [place < size for place in places]
    else:
        agreeing = [compact.rank(queries, 1)[1] == best]
    differing = sum(int((~part).sum()) for part in agreeing)
    if differing > max((1 - LEAST_AGREEMENT) * len(queries), 1):  # any set may hold one near tie
        raise CheckFailed(
            f"The {form} scorer changes the top pair of {differing} of {len(queries)} validation photos, "
            "so no bundle was written. Use a more exact --scorer."
        )
    return compact, Compression(form, compact.shortlist, 1 - differing / len(queries) if len(queries) else None)


def factorised(scorer: Scorer, form: ScorerForm) -> Scorer:
    dense, pairs = scorer.matrices["pairs"], scorer.pairs
    states, objects = _fit_parts(scorer)
    matrices = {name: m for name, m in scorer.matrices.items() if name != "pairs" or form == "shortlist"}
    matrices |= {"state_part": states, "object_part": objects}

    def rest(rows: slice) -> Array:
        return dense[rows] - states[pairs[rows, 0]] - objects[pairs[rows, 1]]

    if form == "shortlist":
        sample = rest(slice(None, None, -(-len(pairs) // _BASIS_ROWS)))
        basis = np.linalg.eigh(sample.T @ sample)[1].T[::-1][:_RANK].copy()
        matrices |= {"rest_basis": basis, "rest": np.concatenate([basis @ rest(r).T for r in _chunks(pairs)], axis=1)}
    elif form == "fp16":
        matrices["rest"] = np.concatenate([rest(rows).astype(np.float16).T.copy() for rows in _chunks(pairs)], axis=1)
    else:
        integers, scales = np.empty(dense.shape[::-1], dtype=np.int8), np.empty(len(pairs), dtype=np.float32)
        for rows in _chunks(pairs):
            values = rest(rows)
            scales[rows] = np.abs(values).max(axis=1).clip(1e-12) / 127
            integers[:, rows] = np.rint(values / scales[rows, None]).astype(np.int8).T
        matrices |= {"rest": integers, "rest_scales": scales}
    return dataclasses.replace(scorer, matrices=matrices)


def _fit_parts(scorer: Scorer) -> list[Array]:
    """Least squares by turns, which is exact after one round if every state comes with every object."""
    dense, pairs, vocabulary = scorer.matrices["pairs"], scorer.pairs, scorer.vocabulary
    parts = [np.zeros((len(names), scorer.width), np.float32) for names in (vocabulary.states, vocabulary.objects)]
    for _ in range(1 if len(pairs) == len(parts[0]) * len(parts[1]) else _FITTING_ROUNDS):
        for own, other in ((0, 1), (1, 0)):
            for name in np.unique(pairs[:, own]):
                rows = np.flatnonzero(pairs[:, own] == name)
                parts[own][name] = (dense[rows] - parts[other][pairs[rows, other]]).mean(axis=0)
    return parts


def _places(scorer: Scorer, queries: Array, columns: Array) -> Array:
    """How many candidates the rough scores put before each of `columns` [B, 1]."""
    rough = scorer.scores(queries, rough=True) + scorer.offsets().astype(np.float32)
    return (rough > np.take_along_axis(rough, columns, axis=1)).sum(axis=1)


def _chunks(pairs: Array) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_ROWS) for start in range(0, len(pairs), _CHUNK_ROWS))


def _batches(queries: Array) -> Iterator[Array]:
    return (queries[start : start + _QUERY_BATCH] for start in range(0, len(queries), _QUERY_BATCH))
