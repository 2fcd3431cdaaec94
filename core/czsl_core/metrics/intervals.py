"""95% intervals for a figure that would come out otherwise on other photos, and on other unseen pairs."""

import math

import numpy as np

from czsl_core.types import Array

Interval = tuple[float, float]

_Z_95 = 1.96
# Student's t at 97.5% is close to this polynomial in 1 / degrees of freedom (its Cornish-Fisher expansion).
_T_95_COEFFICIENTS = (_Z_95, 2.37, 2.82, 2.56, 1.59)
_T_95_EXACT = {1: 12.706, 2: 4.303}  # where it is not


def wilson_interval(share: float, count: float, z: float = _Z_95) -> Interval:
    """Give a share of `count` independent photos its interval, which unlike a bootstrap's is not empty at 100%.

    `z` is the interval's half-width in standard errors.
    """
    prior = z**2 / count
    centre = (share + prior / 2) / (1 + prior)
    half_width = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)


def interval_over_pairs(value: float, samples: Array, photos: int, pairs: int) -> Interval:
    """Predict the range of a figure from 0 to 1 on as many other unseen pairs. One pair alone gives the whole range.

    `value` was measured on `photos` photos of `pairs` unseen pairs, and `samples` are its bootstrap over both. The
    percentiles of a bootstrap over a few pairs are far too narrow. So its variance gives an effective number of photos
    for Wilson's interval, and Student's t allows for that variance being a guess itself.
    """
    if pairs < 2:
        return 0.0, 1.0
    variance = float(np.var(samples)) * pairs / (pairs - 1)
    effective_photos = float(photos)
    if 0 < value < 1 and variance > 0:
        effective_photos = min(value * (1 - value) / variance, photos)
    # The figure on other pairs is as noisy as this one, which doubles the variance of their difference.
    return wilson_interval(value, effective_photos / 2, student_t(pairs - 1))


def student_t(degrees: int) -> float:
    """Give the half-width of a 95% interval in standard errors, where those have `degrees` degrees of freedom."""
    return _T_95_EXACT.get(degrees) or float(np.polynomial.polynomial.polyval(1 / degrees, _T_95_COEFFICIENTS))


def widening(pairs: int) -> float:
    """Give the factor by which a bootstrap over so many unseen pairs is too narrow. One pair counts as two."""
    if not pairs:
        return 1.0
    degrees = max(pairs - 1, 1)
    return math.sqrt(1 + 1 / degrees) * student_t(degrees) / _Z_95


def sign_test(losses: int, gains: int) -> float:
    """Compute the p-value that a model is worse than another on the same photos (McNemar's exact test, one-sided).

    `losses` counts the photos that only the other model gets right, and `gains` those that only this one does.
    """
    changed = losses + gains
    return float(sum(math.comb(changed, count) for count in range(gains + 1)) / 2**changed)
