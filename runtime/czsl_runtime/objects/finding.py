"""Finds objects by background subtraction. It keeps no state, so an image's boxes depend only on that image.

It works on a grid of about 320 cells along the longer side, held as planes [3, rows, columns].
"""

import numpy as np

from czsl_core.errors import ImageError
from czsl_core.types import Array, Box

_CELLS = 320
_LIGHT_SAMPLES = 2000
# The light may become this many times brighter or darker than in the photo of the empty scene.
_MAX_GAIN = 2.5
_LIGHT_ROUNDS = 3
# A cell is foreground if it differs by more than all of: grey levels, a share of its value, and deviations of noise.
_MIN_DIFFERENCE = 12
_MIN_CONTRAST = 0.1
_NOISE_DEVIATIONS = 4
_SATURATED = 250
# The least share of the image that an object covers.
_MIN_AREA = 0.001
# A blob whose box lies this far inside a larger one's is a part of it.
_NESTED = 0.5


class Finder:
    """Compares images with `empty` [H, W, 3], a photo of the same scene with no object in it."""

    def __init__(self, empty: Array) -> None:
        self._shape = empty.shape
        self._step = max(min(round(max(empty.shape) / _CELLS), *empty.shape[:2]), 1)
        self._empty = self._reduce(empty)
        self._is_saturated = self._empty >= _SATURATED
        _, rows, columns = self._empty.shape
        y, x = np.mgrid[-1 : 1 : rows * 1j, -1 : 1 : columns * 1j].reshape(2, -1)
        self._terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y]).astype(np.float32)
        self._sampled = np.random.RandomState(0).permutation(rows * columns)[:_LIGHT_SAMPLES]

    def boxes(self, image: Array, region: Box) -> Array:
        """Find the boxes [N, 4] of what differs within a region of an image [H, W, 3]."""
        from scipy import ndimage  # not at the top, since it is slow to import

        if image.shape != self._shape:
            sizes = [f"{shape[1]} x {shape[0]}" for shape in (image.shape, self._shape)]
            raise ImageError(f"It is {sizes[0]}, and the photo for --find is {sizes[1]}. Take both with one camera.")
        left, top, right, bottom = (edge // self._step for edge in region)
        mask = self._foreground(self._reduce(image))[top:bottom, left:right]
        if not mask.size:
            return np.empty((0, 4))
        # An opening removes specks and shaking edges. The closing that follows joins what a dull stripe divides.
        mask = ndimage.minimum_filter(ndimage.maximum_filter(ndimage.minimum_filter(mask, 3), 5), 3)
        labels, _ = ndimage.label(mask)
        areas = np.bincount(labels.ravel())[1:]
        blobs = [
            (columns.start, rows.start, columns.stop, rows.stop)
            for (rows, columns), area in zip(ndimage.find_objects(labels), areas, strict=True)
            if area >= _MIN_AREA * self._empty[0].size
        ]
        boxes = (_merge_nested(np.array(blobs).reshape(-1, 4)) + np.array([left, top] * 2)) * self._step
        return boxes[np.lexsort((boxes[:, 1], boxes[:, 0]))].clip(region[:2] * 2, region[2:] * 2)

    def _reduce(self, image: Array) -> Array:
        """Average four pixels of each cell, which halves the noise and reads little of a large frame."""
        step = self._step
        rows, columns = image.shape[0] // step, image.shape[1] // step
        planes = image[: rows * step, : columns * step].transpose(2, 0, 1)
        total = np.zeros((3, rows, columns), np.uint16)
        for channel, plane in enumerate(planes):
            for top in (step // 4, 3 * step // 4):
                for left in (step // 4, 3 * step // 4):
                    total[channel] += plane[top::step, left::step]
        return total * np.float32(0.25)

    def _foreground(self, cells: Array) -> Array:
        """Mark the cells [rows, columns] that a smooth change of the light does not explain."""
        gains, noise = self._fit_light(cells)
        expected = np.minimum(self._empty * gains.reshape(cells.shape), 255)
        difference = cells - expected
        difference[self._is_saturated & (difference > 0)] = 0  # how bright those really were is unknown
        limit = np.maximum(_MIN_CONTRAST * expected, max(_MIN_DIFFERENCE, _NOISE_DEVIATIONS * noise))
        return (np.abs(difference) > limit).any(axis=0)

    def _fit_light(self, cells: Array) -> tuple[Array, float]:
        """Fit each channel's gain [3, cells] as a quadratic surface, on the background, and measure the noise there."""
        now, empty = (planes.reshape(3, -1)[:, self._sampled] + 1 for planes in (cells, self._empty))
        ratios = now / empty
        is_background = (np.abs(np.log(ratios)) < np.log(_MAX_GAIN)).all(axis=0)
        if not is_background.any():
            return np.ones((3, cells[0].size), np.float32), 0.0
        terms = self._terms[:, self._sampled]
        weights = np.zeros((3, len(terms)), np.float32)
        weights[:, 0] = np.median(ratios[:, is_background], axis=1)
        for _ in range(_LIGHT_ROUNDS):
            errors = np.abs(now - empty * (weights @ terms)).max(axis=0)
            # The lower quartile is still the background's when objects cover most of the image.
            noise = float(np.quantile(errors, 0.25))
            is_background = errors <= max(_NOISE_DEVIATIONS * noise, _MIN_DIFFERENCE / 2)
            for channel in range(3):
                design = (terms * empty[channel])[:, is_background]
                # The ridge keeps the surface flat where no background shows.
                moments = design @ design.T
                moments[1:, 1:] += 1e-3 * moments[0, 0] * np.eye(len(terms) - 1)
                weights[channel] = np.linalg.solve(moments, design @ now[channel, is_background])
        return weights @ self._terms, noise


def overlaps(first: Array, second: Array) -> Array:
    """Compute the share [N, M] of each of the boxes `first` [N, 4] that lies in each of `second` [M, 4]."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    ends = np.minimum(first[:, None, 2:], second[:, 2:])
    return (ends - starts).clip(0).prod(axis=2) / box_areas(first).clip(1e-9)[:, None]


def box_areas(boxes: Array) -> Array:
    """Compute the areas [...] of boxes [..., 4]."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def _merge_nested(boxes: Array) -> Array:
    merged = np.empty((0, 4), dtype=int)
    for box in boxes[np.argsort(-box_areas(boxes), kind="stable")]:
        (holders,) = np.nonzero(overlaps(box[None], merged)[0] >= _NESTED)
        if len(holders):
            holder = merged[holders[0]]
            holder[:2], holder[2:] = np.minimum(holder[:2], box[:2]), np.maximum(holder[2:], box[2:])
        else:
            merged = np.vstack([merged, box])
    return merged
