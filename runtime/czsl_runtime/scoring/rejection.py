"""Rejection: lowers the confidence of an image that shows none of the pairs, such as an empty belt.

It never changes which pair ranks first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array

# The share of relevant photos that a gate may put below its threshold.
_SHARE_LOST = 0.02
# How far the background's threshold moves from those photos towards the background's mean. Unseen pairs lie between.
_TOWARDS_BACKGROUND = 1 / 3
# A gate's width, in standard deviations of the relevant photos. A wider one would lower their confidence too.
_WIDTH = 0.1
_FOLDS = 5


@dataclass(frozen=True)
class Gate:
    """A soft threshold: sigmoid((value - threshold) / width)."""

    threshold: float
    width: float

    @classmethod
    def below(cls, values: Array) -> "Gate":
        """Place a gate that nearly all relevant photos pass, given their `values` [N]."""
        # A new photo falls below the n-th lowest of N with probability n / (N + 1).
        threshold = float(np.sort(values)[max(int(_SHARE_LOST * (len(values) + 1)) - 1, 0)])
        width = max(_WIDTH * float(values.std()), 1e-6)
        return cls(threshold, width)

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

    @classmethod
    def fit(cls, relevant: Array, background: Array) -> "Background":
        """Fit Fisher's discriminant to the embeddings of `relevant` [N, Q, D] and `background` [M, Q, D] photos.

        It uses only the background's mean, so it needs few of those photos.
        """
        # A photo that two folds held out comes twice.
        relevant = np.unique(relevant.mean(axis=1, dtype=np.float64), axis=0)
        background = background.mean(axis=1, dtype=np.float64)
        direction = _discriminant(relevant, background)
        # In so many dimensions, any photos can be told apart once they are fitted on. So the gate is placed on others.
        relevant_values, background_values = _cross_validated_values(relevant, background)
        centre = float(relevant.mean(axis=0) @ direction)
        gate = Gate.below(centre + relevant_values)
        gap = gate.threshold - (centre + float(background_values.mean()))
        if gap <= 0:
            raise CzslError(
                "The model cannot tell the background photos from those of the pairs. "
                "Give --background only photos that show none of the objects."
            )
        gate = Gate(gate.threshold - _TOWARDS_BACKGROUND * gap, gate.width)
        return cls(len(background), tuple(direction.tolist()), gate)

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


def _discriminant(relevant: Array, background: Array) -> Array:
    """Find Fisher's direction [D], of length 1, from embeddings [N, D] and [M, D]."""
    centred = relevant - relevant.mean(axis=0)
    covariance = centred.T @ centred / len(centred)
    # Adding the mean variance keeps it from trusting directions that a few photos happen not to vary in.
    ridge = max(float(np.diag(covariance).mean()), 1e-12) * np.eye(len(covariance))
    direction: Array = np.linalg.solve(covariance + ridge, relevant.mean(axis=0) - background.mean(axis=0))
    return direction / max(float(np.linalg.norm(direction)), 1e-12)


def _cross_validated_values(relevant: Array, background: Array) -> tuple[Array, Array]:
    """Project each embedding on a direction that was fitted without it, measuring from the relevant photos' mean."""
    relevant_values = []
    background_values = []
    for fold in range(_FOLDS):
        fitted_relevant, other_relevant = _hold_out(relevant, fold)
        fitted_background, other_background = _hold_out(background, fold)
        direction = _discriminant(fitted_relevant, fitted_background)
        centre = fitted_relevant.mean(axis=0)
        relevant_values.append((other_relevant - centre) @ direction)
        background_values.append((other_background - centre) @ direction)
    return np.concatenate(relevant_values), np.concatenate(background_values)


def _hold_out(embeddings: Array, fold: int) -> tuple[Array, Array]:
    """Give the embeddings to fit on, and a fold's others. A single one has to be both."""
    if len(embeddings) == 1:
        return embeddings, embeddings
    is_held_out = np.arange(len(embeddings)) % _FOLDS == fold
    return embeddings[~is_held_out], embeddings[is_held_out]
