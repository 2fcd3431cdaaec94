"""The curve of seen accuracy against unseen accuracy, as the bias on unseen pairs' scores varies."""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array

# How far the published protocol steps from a threshold, to be clearly on one side of it.
BIAS_MARGIN = 1e-4


@dataclass(frozen=True)
class OperatingPoint:
    """Top-1 accuracy at one value of the unseen bias.

    Attributes:
        bias: What is added to the scores of unseen pairs.
        seen: The accuracy on images of seen pairs, or None if there are none.
        unseen: The accuracy on images of unseen pairs, or None if there are none.
        hm: The harmonic mean of the two, or None if either is.
    """

    bias: float
    seen: float | None
    unseen: float | None
    hm: float | None


@dataclass(frozen=True, eq=False)
class Curve:
    """The exact curve, stored as the bias at which each image's prediction turns correct or wrong.

    Attributes:
        seen: Sorted thresholds of the images of seen pairs. Each is correct at biases below its threshold.
        unseen: Sorted thresholds of the images of unseen pairs. Each is correct at biases above its threshold.
    """

    seen: Array
    unseen: Array

    @classmethod
    def of(cls, is_seen: Array, thresholds: Array) -> "Curve":
        """Build the curve from each image's threshold [N], and from whether its true pair is seen [N]."""
        return cls(seen=np.sort(thresholds[is_seen]), unseen=np.sort(thresholds[~is_seen]))

    def undefined_because(self) -> str | None:
        """Say in a clause why the AUC and the harmonic mean are undefined, or return None if they are defined."""
        if not len(self.seen):
            return "there are no photos of seen pairs"
        if not len(self.unseen):
            return "there are no photos of unseen pairs"
        return None

    def accuracies(self, biases: Array) -> tuple[Array, Array]:
        """Compute the seen accuracy [B] and the unseen accuracy [B] at `biases` [B]. One that has no images is 0."""
        seen_correct = len(self.seen) - np.searchsorted(self.seen, biases, side="right")
        unseen_correct = np.searchsorted(self.unseen, biases, side="left")
        return seen_correct / max(len(self.seen), 1), unseen_correct / max(len(self.unseen), 1)

    def area(self) -> float:
        """Compute the exact area under the curve as a fraction, which needs both seen and unseen images."""
        # Unseen accuracy rises by an equal step at each unseen threshold, so the integral is a mean.
        seen_accuracy, _ = self.accuracies(self.unseen)
        return float(seen_accuracy.mean())

    def at(self, bias: float) -> OperatingPoint:
        """Read the point of the curve at one bias."""
        seen, unseen = self.accuracies(np.array([bias]))
        return OperatingPoint(
            bias=bias,
            seen=float(seen[0]) if len(self.seen) else None,
            unseen=float(unseen[0]) if len(self.unseen) else None,
            hm=None if self.undefined_because() else float(harmonic_mean(seen, unseen)[0]),
        )

    def best_bias(self, unseen_share: float | None = None) -> float:
        """Calibrate the unseen bias, by maximizing the harmonic mean or the accuracy on a known mix of images.

        `unseen_share` is the share of unseen pairs among the images that the model will meet, if it is known. The
        biases tried lie midway between thresholds, so that rounding errors flip few predictions. Among equals, the one
        nearest 0 wins, and the result is 0 if the harmonic mean is undefined.
        """
        thresholds = np.unique(np.concatenate([self.seen, self.unseen]))
        thresholds = thresholds[np.isfinite(thresholds)]
        if self.undefined_because() or not len(thresholds):
            return 0.0
        below_all = thresholds[0] - BIAS_MARGIN
        above_all = thresholds[-1] + BIAS_MARGIN
        midpoints = (thresholds[1:] + thresholds[:-1]) / 2
        biases = np.concatenate([[0.0, below_all, above_all], midpoints])
        biases = biases[np.argsort(np.abs(biases))]  # argmax takes the first of equals
        seen, unseen = self.accuracies(biases)
        if unseen_share is None:
            return float(biases[harmonic_mean(seen, unseen).argmax()])
        accuracy = (1 - unseen_share) * seen + unseen_share * unseen
        return float(biases[accuracy.argmax()])


def harmonic_mean(seen: Array, unseen: Array) -> Array:
    """Compute the harmonic mean (HM) of seen and unseen accuracy, elementwise. It is 0 where both are."""
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)
