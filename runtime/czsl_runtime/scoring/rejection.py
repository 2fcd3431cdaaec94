"""Rejection: lowers the confidence of an image that shows none of the pairs, such as an empty belt.

It never changes which pair ranks first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from czsl_core.types import Array


@dataclass(frozen=True)
class Gate:
    """A soft threshold: sigmoid((value - threshold) / width)."""

    threshold: float
    width: float

    def of(self, values: Array) -> Array:
        """Tell how far each of `values` [B] passes, from 0 to 1."""
        return (1 + np.tanh((values - self.threshold) / (2 * self.width))) / 2  # a sigmoid that cannot overflow


@dataclass(frozen=True)
class Background:
    """A linear classifier of relevant photos against background photos.

    Attributes:
        photos: How many background photos it was fitted on.
        direction: [D], along which the relevant photos' embeddings lie above theirs.
        gate: On the product of that with the mean of an image's queries.
    """

    photos: int
    direction: tuple[float, ...]
    gate: Gate

    @cached_property
    def vector(self) -> Array:
        """`direction` as an array."""
        return np.array(self.direction, dtype=np.float32)


@dataclass(frozen=True)
class Rejection:
    """The gates that an image must pass. Their product multiplies all of its confidences.

    Attributes:
        poor_fit: On the top score. With an image-text model, that is low for an image that no pair describes.
        background: What was learned from background photos.
    """

    poor_fit: Gate | None = None
    background: Background | None = None

    def suits(self, width: int) -> bool:
        """Tell whether it can be applied to embeddings of this width."""
        if self.poor_fit and self.poor_fit.width <= 0:
            return False
        return not self.background or (len(self.background.direction) == width and self.background.gate.width > 0)

    def relevance(self, scores: Array, queries: Array | None) -> Array:
        """Estimate the probability [B] that images show one of the pairs, from their top `scores` [B, K], best first.

        Only `background` needs the embeddings `queries` [B, Q, D].
        """
        relevance = np.ones(len(scores))
        if self.poor_fit:
            relevance *= self.poor_fit.of(scores[:, 0])
        if self.background:
            assert queries is not None
            relevance *= self.background.gate.of(queries.mean(axis=1) @ self.background.vector)
        return relevance
