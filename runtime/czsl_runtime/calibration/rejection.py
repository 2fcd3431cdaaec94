"""Places the gates that reject irrelevant images, on held-out photos and any background photos."""

import numpy as np

from czsl_core.types import Array
from czsl_runtime.scoring.rejection import Background, Gate

# The share of relevant photos that a gate may put below its threshold.
SHARE_LOST = 0.02
# How far the background's threshold moves from those photos towards the background's mean. Unseen pairs lie between.
_TOWARDS_BACKGROUND = 1 / 3
# A gate's width, in standard deviations of the relevant photos. A wider one would lower their confidence too.
_WIDTH = 0.1
_FOLDS = 5
# With fewer photos, a threshold that they all pass would reject too many others.
MIN_PHOTOS = 20
INDISTINCT_BACKGROUND = "The model cannot tell the background photos from those of the pairs."


def gate_below(values: Array, share_lost: float = SHARE_LOST) -> Gate:
    """Place a gate that nearly all relevant photos pass, given their `values` [N]."""
    # A new photo falls below the n-th lowest of N with probability n / (N + 1).
    threshold = float(np.sort(values)[max(int(share_lost * (len(values) + 1)) - 1, 0)])
    width = max(_WIDTH * float(values.std()), 1e-6)
    return Gate(threshold, width)


def fit_background(relevant: Array, background: Array) -> Background | None:
    """Fit Fisher's discriminant to the embeddings of `relevant` [N, Q, D] and `background` [M, Q, D] photos.

    It uses only the background's mean, so it needs few of those photos. It gives None if they cannot be told apart.
    """
    # A photo that two folds held out comes twice.
    relevant = np.unique(relevant.mean(axis=1, dtype=np.float64), axis=0)
    background = background.mean(axis=1, dtype=np.float64)
    direction = _discriminant(relevant, background)
    # In so many dimensions, any photos can be told apart once they are fitted on. So the gate is placed on others.
    relevant_values, background_values = _cross_validated_values(relevant, background)
    centre = float(relevant.mean(axis=0) @ direction)
    gate = gate_below(centre + relevant_values)
    gap = gate.threshold - (centre + float(background_values.mean()))
    if gap <= 0:
        return None
    gate = Gate(gate.threshold - _TOWARDS_BACKGROUND * gap, gate.width)
    return Background(len(background), tuple(direction.tolist()), gate)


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
