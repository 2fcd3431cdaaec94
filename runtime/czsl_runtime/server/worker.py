"""Answers requests on one thread. Those that arrive during a batch make up the next, so none waits for company."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from czsl_core.errors import ImageError
from czsl_core.images.decoding import ImageFile
from czsl_core.images.prefetch import prefetch_map
from czsl_core.types import Array
from czsl_runtime.media.collecting import Collector
from czsl_runtime.media.video import Frame
from czsl_runtime.predictor import answer_scene
from czsl_runtime.results import Answer
from czsl_runtime.server.reloading import Model, Settings

# Frames that are decoded ahead of the one that is being answered.
_AHEAD = 2


@dataclass(eq=False)
class Job:
    """One request: its image, any boxes [N, 4] that it gave, and in time its answers."""

    frame: Frame
    boxes: Array | None
    answers: Future[list[Answer]] = field(default_factory=Future)


class Worker:
    """Owns the `model` in service. A request is answered wholly by one model, which is closed only when it is idle."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.rounds = 0
        self._collector = None
        if settings.collect is not None:
            self._collector = Collector(Path(settings.collect), settings.collect_mb, bit_depth=settings.bit_depth)
        self._queue: queue.SimpleQueue[Job | Model | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="czsl-worker", daemon=True)

    def submit(self, image: ImageFile, boxes: Array | None) -> Future[list[Answer]]:
        """Queue an image. The result raises `ImageError` if the image or its boxes are bad."""
        job = Job(Frame(image.name, image), boxes)  # it holds the bytes, so the name is never opened
        self._queue.put(job)
        return job.answers

    def swap(self, model: Model) -> None:
        """Put another model in service, before the next batch."""
        self._queue.put(model)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._thread.join()
        self.model.predictor.close()

    def _run(self) -> None:
        while True:
            items = [self._queue.get()]
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            for model in (item for item in items if isinstance(item, Model)):
                old, self.model = self.model, model
                old.predictor.close()
            jobs = [item for item in items if isinstance(item, Job) and item.answers.set_running_or_notify_cancel()]
            self.rounds += bool(jobs)
            self._finish(jobs)
            if any(item is None for item in items):
                return

    def _finish(self, jobs: list[Job]) -> None:
        try:
            for job, result in self._answer(jobs):
                if isinstance(result, ImageError):
                    job.answers.set_exception(result)
                    continue
                if self._collector:
                    self._collector.add(job.frame, result)
                job.answers.set_result(result)
        except Exception as error:  # the backend failed. Its requests must hear of that, and later ones may succeed
            for job in jobs:
                if not job.answers.done():
                    job.answers.set_exception(error)

    def _answer(self, jobs: list[Job]) -> Iterator[tuple[Job, list[Answer] | ImageError]]:
        predictor, locator = self.model
        settings = self.settings
        is_whole = settings.roi is None and settings.find is None
        whole = [job for job in jobs if is_whole and job.boxes is None]
        images: list[Any] = [job.frame.image for job in whole]
        results = predictor.stream(images, settings.top_k, settings.batch_size, min_confidence=settings.min_confidence)
        for job, result in zip(whole, results, strict=True):
            yield job, result if isinstance(result, ImageError) else [result]

        others = [job for job in jobs if job not in whole]
        scenes = prefetch_map(lambda job: locator.locate(job.frame, job.boxes), others, _AHEAD)
        for job, scene in zip(others, scenes, strict=True):
            yield job, answer_scene(predictor, scene, settings.top_k, settings.min_confidence)
