"""Fits the gate that rejects an image whose embedding is far from those of the labelled photos."""

import numpy as np

from czsl_core.types import Array
from czsl_runtime.calibration.held_out import HeldOut
from czsl_runtime.calibration.rejection import MIN_PHOTOS
from czsl_runtime.scoring.rejection import Distance, Gate, directions, squared_distances

_MAX_AXES = 64
_PHOTOS_PER_AXIS = 4
_MAX_PHOTOS = 2000
_FOLDS = 5
# The shares of held-out photos that pass. Holding out a fifth of the pairs at once is harder than use will be.
_PASSING_OF_UNSEEN_PAIRS = 0.95
_PASSING_OF_SEEN_PAIRS = 0.98
# The gate's width, in standard deviations of the held-out photos' distances.
_WIDTH = 0.1


def fit_distance(held_out: HeldOut) -> Distance | None:
    """Fit a Gaussian to the photos' embeddings, and set its threshold on photos and pairs that it was not fitted on.

    With too few photos, there is none.
    """
    if held_out.photo_count < MIN_PHOTOS:
        return None
    _, rows = np.unique(held_out.photos, return_index=True)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_PHOTOS)).astype(int)]
    points = directions(held_out.queries[rows]).astype(np.float64)
    pairs, pair_of_row = np.unique(held_out.labels[rows], axis=0, return_inverse=True)

    distances = _cross_validated(points, np.arange(len(points)) % _FOLDS)
    threshold = np.quantile(distances, _PASSING_OF_SEEN_PAIRS)
    # Shuffled, or a fold could hold out all pairs of one word.
    fold_of_row = (np.random.RandomState(0).permutation(len(pairs)) % _FOLDS)[pair_of_row.ravel()]
    if np.bincount(fold_of_row).max() < len(points) - 1:
        threshold = max(threshold, np.quantile(_cross_validated(points, fold_of_row), _PASSING_OF_UNSEEN_PAIRS))
    if held_out.folds:  # then the model trained on these photos, which drew their embeddings together
        threshold *= held_out.folds.distance_slack
    gate = Gate(-float(threshold), max(_WIDTH * float(distances.std()), 1e-6))
    return Distance.of(_fit(points), gate)


def relative_distances(trained: HeldOut, queries: Array) -> Array:
    """Measure a fold's held-out `queries` [N, Q, D] in multiples [N] of the threshold of the photos it `trained` on."""
    distance = fit_distance(trained)
    if distance is None:
        return np.zeros(len(queries))
    return squared_distances(directions(queries), distance.vectors) / max(-distance.gate.threshold, 1e-12)


def distance_slack(distances: Array, is_seen: Array) -> Array:
    """Find the factor [] on the threshold that lets enough pass, from all folds' `relative_distances` [M]."""
    groups = ((distances[is_seen], _PASSING_OF_SEEN_PAIRS), (distances[~is_seen], _PASSING_OF_UNSEEN_PAIRS))
    return np.array(max([1.0, *(np.quantile(values, share) for values, share in groups if len(values))]))


def _cross_validated(points: Array, fold_of_row: Array) -> Array:
    folds = [fold_of_row == fold for fold in np.unique(fold_of_row)]
    return np.concatenate([squared_distances(points[is_out], _fit(points[~is_out])) for is_out in folds])


def _fit(points: Array) -> Array:
    """Find the `vectors` of `squared_distances` by probabilistic PCA (Tipping and Bishop, 1999)."""
    centre = points.mean(axis=0)
    variances, axes = np.linalg.eigh((points - centre).T @ (points - centre) / len(points))
    count = min(_MAX_AXES, len(points) // _PHOTOS_PER_AXIS, len(centre) // 2)
    first = len(centre) - count
    rest = max(variances[:first].mean(), 1e-12)
    forgiven = 1 - rest / variances[first:].clip(rest)
    return np.vstack([centre, (axes[:, first:] * np.sqrt(forgiven)).T])
