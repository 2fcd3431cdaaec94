"""Gives one answer for each object that passes through a video, from a few views of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from czsl_core.errors import ImageError
from czsl_core.log import log
from czsl_core.types import Array
from czsl_runtime.media.video import Frame
from czsl_runtime.objects.finding import box_areas
from czsl_runtime.objects.locator import Scene
from czsl_runtime.objects.tracking import Track, Tracker
from czsl_runtime.results import Answer, FrameResult

_VIEWS = 3
# The next view is taken once the object has moved by its own length, or after this many sightings.
_VIEW_SIGHTINGS = 10
# What shows in one frame only is a flicker. More of them than this share of the objects deserve a warning.
_MAX_FLICKER_SHARE = 0.1


@dataclass
class _Views:
    """An object's crops, with the frame, the box and the sighting of the last. If `is_cut`, it has not shown whole."""

    frame: Frame
    box: Array
    sighting: int
    is_cut: bool
    crops: list[Array] = field(default_factory=list)


class ObjectCounter:
    """Follows objects, and has `combine` answer for each once it has enough views or has left.

    In a still photo, every box is an object.
    """

    def __init__(self, combine: Callable[[Sequence[Array]], Answer]) -> None:
        self._combine = combine
        self._numbers = itertools.count(1)
        self._tracker = Tracker()
        # None once the object has been answered.
        self._views: dict[Track, _Views | None] = {}
        self._flickers = 0

    def count(self, scenes: Iterable[tuple[Frame, Scene | ImageError]]) -> Iterator[FrameResult]:
        """Yield each object's answer with the frame of its last view, and each frame that failed with its error."""
        previous: Frame | None = None
        try:
            for frame, scene in scenes:
                if isinstance(scene, ImageError):
                    yield frame, scene
                    continue
                if previous and (frame.source != previous.source or (frame.index or 0) <= (previous.index or 0)):
                    yield from self._end_of_source()
                previous = frame
                if frame.index is None:
                    views = zip(scene.boxes, scene.crops(), strict=True)
                    yield frame, [self._answer([crop], box) for box, crop in views]
                else:
                    yield from self._follow(frame, scene, frame.index)
        except KeyboardInterrupt:  # which is how a camera's count ends
            yield from self._end_of_source()
            raise
        yield from self._end_of_source()
        if self._flickers > _MAX_FLICKER_SHARE * (next(self._numbers) - 1):
            message = "%d boxes showed in one frame only, and were not counted. If they are objects, use more frames."
            log.warning(message, self._flickers)

    def _follow(self, frame: Frame, scene: Scene, time: int) -> Iterator[FrameResult]:
        yield from self._finish(self._tracker.update(scene.boxes, scene.region, time))
        for track in self._tracker.tracks:
            if track.time == time and (views := self._with_view(track, frame, scene)):
                is_complete = len(views.crops) == _VIEWS
                self._views[track] = None if is_complete else views
                if is_complete:
                    yield frame, [self._answer(views.crops, views.box)]

    def _with_view(self, track: Track, frame: Frame, scene: Scene) -> _Views | None:
        """Add this sighting to an object's views, or return None if it would add nothing."""
        is_cut = bool(track.is_cut.any())
        earlier = []
        if track in self._views:
            views = self._views[track]
            if views is None or (is_cut and not (views.is_cut and box_areas(track.box) > box_areas(views.box))):
                return None
            if not views.is_cut:
                has_moved = np.abs(track.box - views.box).max() >= (views.box[2:] - views.box[:2]).max()
                if not has_moved and track.sightings - views.sighting < _VIEW_SIGHTINGS:
                    return None
                earlier = views.crops
        (crop,) = scene._replace(boxes=track.box[None]).crops()
        return _Views(frame, track.box, track.sightings, is_cut, [*earlier, crop.copy()])

    def _finish(self, tracks: Iterable[Track]) -> Iterator[FrameResult]:
        for track in tracks:
            views = self._views.pop(track, None)
            if track.sightings == 1:
                self._flickers += 1
            elif views:
                yield views.frame, [self._answer(views.crops, views.box)]

    def _end_of_source(self) -> Iterator[FrameResult]:
        tracks, self._tracker = self._tracker.tracks, Tracker()
        return self._finish(tracks)

    def _answer(self, crops: Sequence[Array], box: Array) -> Answer:
        answer = self._combine(crops)
        answer.box = tuple(box.tolist())
        answer.track = next(self._numbers)
        return answer
