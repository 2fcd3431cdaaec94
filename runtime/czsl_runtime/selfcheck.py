"""Holds a backend to the outputs that the bundle expects."""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.scorer import Scorer

# The error of a query, relative to its length. 0.05 is a cosine of 0.9987.
QUERY_TOLERANCE = {"fp32": 2e-3, "fp16": 5e-2, "int8": 0.25}
_SCORE_TOLERANCE, _ROUNDED_SCORE_TOLERANCE = 1e-3, 2e-2


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str

    @classmethod
    def at_most(cls, name: str, error: float, limit: float) -> "Check":
        detail = f"error {error:.1e}, limit {limit:.2g}" if np.isfinite(error) else "the result is not finite"
        return cls(name, bool(error <= limit), detail)


def query_errors(actual: Array, expected: Array) -> Array:
    """For each image, the largest relative error among its queries: [N, Q, D] to [N]."""
    return (np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2).clip(1e-12)).max(axis=1)


def check_backend(bundle: Bundle, backend: Backend) -> list[Check]:
    pixels = bundle.expected().pixels
    # An engine may use other kernels for one image than for several.
    return check_outputs(bundle, [backend.infer(batch, with_queries=True) for batch in (pixels, pixels[:1])])


def check_outputs(bundle: Bundle, runs: list[Outputs]) -> list[Check]:
    """Each of `runs` is for the bundle's synthetic pictures, or for the first few."""
    expected, scorer = bundle.expected(), bundle.scorer
    encoder = [query_errors(run.require_queries(), expected.queries[: len(run.scores)]).max() for run in runs]
    text = _score_error(scorer.scores(expected.queries) + scorer.offsets(), expected.scores)
    score_limit = _ROUNDED_SCORE_TOLERANCE if scorer.form in ("fp16", "int8") else _SCORE_TOLERANCE
    return [
        Check.at_most("encoder", np.max(encoder), QUERY_TOLERANCE[bundle.manifest.precision]),
        Check.at_most("scorer", np.max([_ranking_error(run, scorer) for run in runs]), score_limit),
        Check.at_most("matrices", text, score_limit),
    ]


def _ranking_error(outputs: Outputs, scorer: Scorer) -> float:
    """Against numpy on the same queries: the scores must be the best ones, and those of the columns given."""
    if outputs.columns.min() < 0 or outputs.columns.max() >= len(scorer.pairs):
        return np.inf
    with np.errstate(invalid="ignore"):
        scores = scorer.scores(outputs.require_queries()) + scorer.offsets()
        named = np.take_along_axis(scores, outputs.columns, axis=1)
        if scorer.shortlist is None:
            return _score_error(outputs.scores, np.stack([-np.sort(-scores, axis=1)[:, : named.shape[1]], named]))
        # Rounding decides who is last on a shortlist, so only its first half must have been scored.
        rough = scorer.scores(outputs.require_queries(), rough=True) + scorer.offsets()
        surely = np.take_along_axis(scores, np.argsort(-rough, axis=1)[:, : max(scorer.shortlist // 2, 1)], axis=1)
    best = np.maximum(surely.max(axis=1), named[:, 0])
    return max(_score_error(outputs.scores, named), _score_error(outputs.scores[:, 0], best))


def _score_error(actual: Array, expected: Array) -> float:
    return float((np.abs(actual - expected) / np.maximum(np.abs(expected), 1)).max())
