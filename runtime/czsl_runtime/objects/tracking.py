"""Follows boxes from frame to frame as SORT does: it predicts each at constant velocity, and assigns the nearest.

Time is the frame's number, so frames that were skipped or dropped are allowed for.
"""

from dataclasses import dataclass

import numpy as np

from czsl_core.types import Array, Box
from czsl_runtime.objects.finding import box_areas, overlaps

# How far a box may be from its prediction, in its own lengths: once the speed is known, and before.
_MAX_ERROR = 0.6
_MAX_FIRST_STEP = 1.5
_MAX_MISSES = 10
# An edge within this share of the region's border may be cut off by it.
_BORDER = 0.01
_VELOCITY_GAIN = 0.5
_HIDDEN = 0.6


@dataclass(eq=False)
class Track:
    """One object, as it was last seen.

    Attributes:
        box: [4], its box.
        is_cut: [4], which of those edges lie on the region's border.
        velocity: [2], in pixels a frame, if it has been measured.
        misses: The frames since then in which it should have shown.
    """

    box: Array
    is_cut: Array
    time: int
    velocity: Array | None = None
    sightings: int = 1
    misses: int = 0

    def move(self, box: Array, is_cut: Array, time: int) -> None:
        """Take the next sighting. A cut edge stands still while the object moves, so only the others tell its speed."""
        is_free = ~(self.is_cut | is_cut).reshape(2, 2)
        steps = ((box - self.box).reshape(2, 2) * is_free).sum(axis=0) / is_free.sum(axis=0).clip(1)
        measured = steps / max(time - self.time, 1)
        before = measured if self.velocity is None else self.velocity
        self.velocity = before + _VELOCITY_GAIN * (measured - before)
        self.box, self.is_cut, self.time = box, is_cut, time
        self.sightings += 1
        self.misses = 0


class Tracker:
    """Keeps the `tracks` of one video or camera."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        # What a new object is expected to do: on a belt, the same as the others.
        self._flow: Array | None = None

    def update(self, boxes: Array, region: Box, time: int) -> list[Track]:
        """Match a frame's `boxes` [N, 4] to the tracks, start a track for each other one, and return those that end."""
        bounds = np.array(region)
        is_cut = ((boxes - bounds) * [1, 1, -1, -1]) <= np.tile(_BORDER * (bounds[2:] - bounds[:2]), 2)
        predicted = np.array([self._predict(track, bounds, time) for track in self.tracks]).reshape(-1, 4)
        matches = self._match(predicted, boxes)
        has_left = box_areas(predicted) == 0
        # Objects that touch share a box, and must keep their tracks for when they part.
        is_hidden = overlaps(predicted, boxes).max(axis=1, initial=0) >= _HIDDEN

        ended = []
        for row, track in enumerate(self.tracks):
            if row in matches:
                track.move(boxes[matches[row]], is_cut[matches[row]], time)
                continue
            track.misses += not is_hidden[row]
            if has_left[row] or track.misses > _MAX_MISSES:
                ended.append(track)
        self.tracks = [track for track in self.tracks if track not in ended]
        if velocities := [track.velocity for track in self.tracks if track.velocity is not None]:
            self._flow = np.median(velocities, axis=0)
        new = sorted(set(range(len(boxes))) - set(matches.values()))
        self.tracks += [Track(boxes[column], is_cut[column], time) for column in new]
        return ended

    def _predict(self, track: Track, bounds: Array, time: int) -> Array:
        velocity = self._flow if track.velocity is None else track.velocity
        if velocity is None:
            return track.box
        return (track.box + np.tile(velocity * (time - track.time), 2)).clip(
            np.tile(bounds[:2], 2), np.tile(bounds[2:], 2)
        )

    def _match(self, predicted: Array, boxes: Array) -> dict[int, int]:
        """Assign boxes to tracks, by their rows."""
        from scipy.optimize import linear_sum_assignment  # not at the top, since it is slow to import

        offsets = (predicted[:, None] - boxes).reshape(len(predicted), len(boxes), 2, 2)
        sides = [(each[:, 2:] - each[:, :2]).max(axis=1, initial=1) for each in (predicted, boxes)]
        lengths = np.maximum(sides[0][:, None], sides[1])
        errors = np.linalg.norm(offsets.mean(axis=2), axis=2) / lengths
        limits = np.array([_MAX_FIRST_STEP if track.velocity is None else _MAX_ERROR for track in self.tracks])
        # Squares prefer a common step for all objects to swapping neighbours. An old track yields to a fresh one.
        costs = np.square(errors) + 0.01 * np.array([track.misses for track in self.tracks])[:, None]
        is_near = errors <= limits[:, None]
        rows, columns = linear_sum_assignment(np.where(is_near, costs - _MAX_FIRST_STEP**2, 0))
        is_match = is_near[rows, columns]
        return dict(zip(rows[is_match].tolist(), columns[is_match].tolist(), strict=True))
