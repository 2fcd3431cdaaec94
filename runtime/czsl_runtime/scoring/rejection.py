"""Rejection: lowers the confidence of an image that shows none of the pairs, such as an empty belt.

It never changes which pair ranks first.
"""

import base64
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
        photos: How many background photos it was fitted on, or 0 if it was fitted on drawn, empty frames.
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


def directions(queries: Array) -> Array:
    """Reduce images' `queries` [B, Q, D] to their means [B, D], at length 1."""
    means = queries.mean(axis=1)
    return means / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-12)


def squared_distances(points: Array, vectors: Array) -> Array:
    """Measure `points` [B, D] from the first of `vectors` [1 + K, D], less what lies along the others.

    This is a Mahalanobis distance, up to its scale.
    """
    offsets = points - vectors[0]
    return np.square(offsets).sum(axis=1) - np.square(offsets @ vectors[1:].T).sum(axis=1)


@dataclass(frozen=True)
class Distance:
    """How far an image's embedding is from those of the labelled photos.

    Attributes:
        width: D.
        packed: The `vectors` of `squared_distances` as little-endian float16 in base64, which keeps a manifest short.
        gate: On minus that distance.
    """

    width: int
    packed: str
    gate: Gate

    @classmethod
    def of(cls, vectors: Array, gate: Gate) -> "Distance":
        """Pack `vectors` [1 + K, D]."""
        return cls(vectors.shape[1], base64.b64encode(vectors.astype("<f2").tobytes()).decode(), gate)

    @cached_property
    def vectors(self) -> Array:
        """`packed` as an array."""
        return np.frombuffer(base64.b64decode(self.packed), "<f2").reshape(-1, self.width).astype(np.float32)

    def suits(self, width: int) -> bool:
        """Tell whether it can be applied to embeddings of this width."""
        try:
            return self.width == width and len(self.vectors) > 0 and bool(np.isfinite(self.vectors).all())
        except ValueError:
            return False


@dataclass(frozen=True)
class Rejection:
    """The gates that an image must pass. Their product multiplies all of its confidences.

    Attributes:
        poor_fit: On the top score. With an image-text model, that is low for an image that no pair describes.
        background: What was learned from background photos.
        distance: On the distance from the labelled photos.
        marks_unsure: Whether an image that more likely shows nothing relevant is unsure, with no `min_confidence`.
    """

    poor_fit: Gate | None = None
    background: Background | None = None
    distance: Distance | None = None
    marks_unsure: bool = False

    @property
    def reads_queries(self) -> bool:
        """Whether `relevance` needs the embeddings."""
        return bool(self.background or self.distance)

    def suits(self, width: int) -> bool:
        """Tell whether it can be applied to embeddings of this width."""
        gates = [self.poor_fit, *(part.gate for part in (self.background, self.distance) if part)]
        if any(gate.width <= 0 for gate in gates if gate) or (self.distance and not self.distance.suits(width)):
            return False
        return not self.background or len(self.background.direction) == width

    def relevance(self, scores: Array, queries: Array | None) -> Array:
        """Estimate the probability [B] that images show one of the pairs.

        It takes their top `scores` [B, K], best first, and their `queries` [B, Q, D] if it `reads_queries`.
        """
        relevance = np.ones(len(scores))
        if self.poor_fit:
            relevance *= self.poor_fit.of(scores[:, 0])
        if self.background:
            assert queries is not None
            relevance *= self.background.gate.of(queries.mean(axis=1) @ self.background.vector)
        if self.distance:
            assert queries is not None
            relevance *= self.distance.gate.of(-squared_distances(directions(queries), self.distance.vectors))
        return relevance
