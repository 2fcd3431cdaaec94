"""Restricts a scorer to some of its candidates. Only the score offsets change, so no graph is rebuilt."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array, Kind, NamedPair
from czsl_core.vocabulary import checked_pair
from czsl_runtime.scoring.scorer import Scorer

# Far below any score, and finite, so that no kernel meets an infinity.
_MASKED = -1e30


@dataclass(frozen=True, eq=False)
class Restriction:
    """The `offsets` [C] to add to the scores: the usual biases, or a huge negative number for a masked candidate."""

    offsets: Array

    @classmethod
    def of(
        cls,
        scorer: Scorer,
        pairs: Iterable[NamedPair] | None = None,
        states: Iterable[str] | None = None,
        objects: Iterable[str] | None = None,
    ) -> "Restriction":
        """Mask every candidate that fails one of the filters. A filter that is None allows all."""
        allowed = np.ones(len(scorer.pairs), dtype=bool)
        if pairs is not None:
            pair_indices = scorer.vocabulary.index(map(checked_pair, pairs))
            allowed[:] = False
            allowed[scorer.columns(pair_indices)] = True
        if states is not None:
            allowed &= np.isin(scorer.pairs[:, 0], _word_indices(scorer, "state", states))
        if objects is not None:
            allowed &= np.isin(scorer.pairs[:, 1], _word_indices(scorer, "object", objects))
        if not allowed.any():
            raise CzslError("None of the model's pairs meets this restriction. Allow more.")
        return cls(np.where(allowed, scorer.offsets(), _MASKED))


def count_allowed(scores: Array) -> int:
    """Count the leading columns of `scores` [B, K], best first, in which no row has a masked candidate."""
    is_allowed = scores > _MASKED / 2
    return int(is_allowed.sum(axis=1).min())


def _word_indices(scorer: Scorer, kind: Kind, names: Iterable[str]) -> list[int]:
    if isinstance(names, str):
        names = [names]
    return [scorer.vocabulary.find(kind, name) for name in names]
