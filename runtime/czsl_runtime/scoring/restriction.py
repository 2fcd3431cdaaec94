"""Limits a scorer to some of its candidates, by offsets alone, so that no graph changes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array, Kind, NamedPair
from czsl_core.vocabulary import checked_pair
from czsl_runtime.scoring.scorer import Scorer

# Far below any score, and finite, so that no kernel meets an infinity.
_RULED_OUT = -1e30


@dataclass(frozen=True, eq=False)
class Restriction:
    """What each candidate's score gains [C]: the bias, or enough of a loss to rule it out."""

    offsets: Array

    @classmethod
    def of(
        cls,
        scorer: Scorer,
        pairs: Iterable[NamedPair] | None = None,
        states: Iterable[str] | None = None,
        objects: Iterable[str] | None = None,
    ) -> "Restriction":
        """A candidate stays if it meets every limit that is given."""
        allowed = np.ones(len(scorer.pairs), dtype=bool)
        if pairs is not None:
            allowed[:] = False
            allowed[scorer.columns(scorer.vocabulary.index(map(checked_pair, pairs)))] = True
        limits: dict[Kind, Iterable[str] | None] = {"state": states, "object": objects}
        for column, (kind, names) in enumerate(limits.items()):
            if names is not None:
                found = [scorer.vocabulary.find(kind, name) for name in ([names] if isinstance(names, str) else names)]
                allowed &= np.isin(scorer.pairs[:, column], found)
        if not allowed.any():
            raise CzslError("None of the model's pairs is within these limits. Allow more.")
        return cls(np.where(allowed, scorer.offsets(), _RULED_OUT))


def count_allowed(scores: Array) -> int:
    """How many of the best `scores` [B, K] are not ruled out, in every row."""
    return int((scores > _RULED_OUT / 2).sum(axis=1).min())
