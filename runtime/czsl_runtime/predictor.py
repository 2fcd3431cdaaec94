"""The `Predictor`, which takes images and returns their predicted pairs."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.decoding import ImageSource
from czsl_core.images.prefetch import batched, prefetch_map
from czsl_core.limits import MAX_BATCH_SIZE
from czsl_core.options import EngineOptions
from czsl_core.options.deployment import check_decide
from czsl_core.types import Array, Decide, NamedPair, StrPath
from czsl_runtime.backends.base import Outputs
from czsl_runtime.backends.device_arrays import is_array
from czsl_runtime.backends.registry import GPU_BACKENDS
from czsl_runtime.bundle import Bundle
from czsl_runtime.drift import DriftWatch
from czsl_runtime.inputs import InputReader, Pixels, Taken
from czsl_runtime.media.sources import FrameGroups, check_sources, frame_groups, limited
from czsl_runtime.media.video import Frame
from czsl_runtime.objects.counting import ObjectCounter
from czsl_runtime.objects.locator import Detector, Locator, Scene
from czsl_runtime.results import Answer, FrameResult, build_answers, check_min_confidence
from czsl_runtime.scoring.restriction import Restriction, count_allowed
from czsl_runtime.session import DEFAULT_BATCH, Session, check_batch_size

T = TypeVar("T")

# A GPU answers faster than its images could be downloaded and watched for drift, so only one in this time is.
_GPU_WATCH_SECONDS = 0.01


@dataclass(frozen=True)
class _Request:
    """One call's validated arguments.

    `with_queries` is set if the rejection reads them, or if `top_k` exceeds the scorer graph's fixed K, so that the
    pairs are ranked in numpy. `copies_arrays` is set if the source may overwrite an array while it waits to be resized.
    """

    top_k: int
    batch_size: int
    bgr: bool
    min_confidence: float
    with_queries: bool
    copies_arrays: bool


@dataclass(slots=True)
class _Input(Generic[T]):
    """A preprocessed input, with the restriction that was in force at that time."""

    item: T
    pixels: Pixels | ImageError
    restriction: Restriction


class _Source(Generic[T]):
    """Iterates over the caller's items, each with its image, which is taken before the next is asked for.

    If the caller's iterator raises, this one ends and keeps the exception in `failure`. The images that were taken
    before it can then still be answered.
    """

    def __init__(self, items: Iterable[T], take: Callable[[T], Taken]) -> None:
        self._items = items
        self._take = take
        self.failure: Exception | None = None

    def __iter__(self) -> Iterator[tuple[T, Taken]]:
        try:
            for item in self._items:
                yield item, self._take(item)
        except Exception as error:
            self.failure = error


class Predictor:
    """Predicts the state and the object in images. It is thread-safe.

    An image is a path, a file's bytes, a PIL image, or a uint8 array: RGB [height, width, 3] or grey [height, width].
    A fourth channel, as in a camera's RGBA, is ignored. A colour array may be on the GPU, if it offers DLPack or
    `__cuda_array_interface__`. It then stays there.

    Args:
        bundle: The bundle's folder.
        backend: A backend's name, or `auto` for the fastest that can run here.
        engine: Options for the backends.
        threads: The CPU threads of `onnx-cpu`. The default respects affinity, a container's quota and OMP_NUM_THREADS.
        bit_depth: How many bits of a 16-bit image are in use, if that differs from the photos that were trained on.
        decide: Whether `unsure` is about the "pair", the "state" or the "object". By default, as it was exported.

    Raises:
        CzslError: The bundle is damaged, or the backend cannot run it.
        CheckFailed: A GPU backend does not reproduce the bundle's expected outputs.
    """

    def __init__(
        self,
        bundle: StrPath,
        backend: str = "auto",
        *,
        engine: EngineOptions | None = None,
        threads: int | None = None,
        bit_depth: int | None = None,
        decide: Decide | None = None,
    ) -> None:
        check_decide(decide)
        if threads is not None:
            engine = replace(engine or EngineOptions(), threads=threads)
        session = Session.of(Bundle.open(bundle), backend, engine)
        self._attach(session.with_bit_depth(bit_depth).deciding(decide))

    @classmethod
    def from_session(cls, session: Session) -> "Predictor":
        """Wrap a model that is already loaded, such as a run on the torch backend.

        Args:
            session: The loaded model.

        Returns:
            A predictor that closes the session when it is closed itself.
        """
        predictor = cls.__new__(cls)  # __init__ takes only a bundle's path
        predictor._attach(session)
        return predictor

    @property
    def backend(self) -> str:
        """The name of the backend in use, which tells what `auto` chose."""
        return self._session.backend.name

    @property
    def model(self) -> str | None:
        """The id of the bundle, which each answer has too."""
        return self._session.model

    @property
    def drift(self) -> dict[str, str] | None:
        """How recent images are unlike the model's photos, by kind, or None if it keeps no summary of them."""
        return None if self._watch is None else dict(self._watch.changes)

    def predict(
        self,
        images: Iterable[ImageSource],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        bgr: bool = False,
        min_confidence: float = 0.0,
    ) -> list[Answer]:
        """Predict the best pairs for each image.

        Args:
            images: The images. Even a single one goes in a list.
            top_k: How many pairs to return for each.
            batch_size: How many images the backend gets at once.
            bgr: Whether arrays are in OpenCV's channel order. Files and PIL images are not affected.
            min_confidence: An answer is also marked `unsure` if the confidence of its `decision` is below this.

        Returns:
            One answer for each image, in order.

        Raises:
            ImageError: An image cannot be read.
            CzslError: An argument is invalid, or the backend fails.
        """
        if isinstance(images, (list, tuple)):  # its arrays all exist already, so none is a reused buffer
            request = self._request(top_k, batch_size, bgr, min_confidence, copies_arrays=False)
            results: Iterator[Answer | ImageError] = self._results_of_images(images, request)
        else:
            results = self.stream(images, top_k, batch_size, bgr=bgr, min_confidence=min_confidence)
        return _without_errors(results)

    def predict_boxes(
        self,
        image: ImageSource,
        boxes: ArrayLike,
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        bgr: bool = False,
        min_confidence: float = 0.0,
    ) -> list[Answer]:
        """Predict the best pairs for regions of one image, which is decoded once.

        Args:
            image: The whole image.
            boxes: [N, 4]: left, top, right and bottom, in pixels. Or anything that has those as `xyxy`.
            top_k: As in `predict`.
            batch_size: As in `predict`.
            bgr: As in `predict`.
            min_confidence: As in `predict`.

        Returns:
            One answer for each box, in order.

        Raises:
            ImageError: The image cannot be read.
            CzslError: A box or another argument is invalid, or the backend fails.
        """
        request = self._request(top_k, batch_size, bgr, min_confidence, copies_arrays=False)
        answers = []
        for crops, edges in self._reader.crops(image, boxes, bgr):
            results = _without_errors(self._results_of_images(crops, request))
            for answer, (left, top, right, bottom) in zip(results, edges, strict=True):
                answer.box = (left, top, right, bottom)
            answers += results
        return answers

    def stream(
        self,
        images: Iterable[ImageSource],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        bgr: bool = False,
        min_confidence: float = 0.0,
    ) -> Iterator[Answer | ImageError]:
        """Predict lazily and in constant memory, continuing past unreadable images.

        An image that is read ahead is copied, so a source may reuse its buffer. If the source raises, the images before
        that are answered first. With a batch size of 1, an iterator's image is answered before the next is taken.

        Args:
            images: The images, which may be endless.
            top_k: As in `predict`.
            batch_size: As in `predict`.
            bgr: As in `predict`.
            min_confidence: As in `predict`.

        Returns:
            An iterator over each image's answer, or its error if it cannot be read, in order.

        Raises:
            CzslError: An argument is invalid.
        """
        is_one_array = getattr(images, "ndim", 0) in (2, 3)
        if is_one_array or isinstance(images, (str, bytes)) or not isinstance(images, Iterable):
            raise CzslError("Pass a list of images, even for one: predict([image]).")
        request = self._request(top_k, batch_size, bgr, min_confidence, copies_arrays=True)
        groups: Iterable[Iterable[ImageSource]] = [images]
        if batch_size == 1 and not isinstance(images, Sized):  # its next image may take any time to arrive
            groups = ([image] for image in images)
        return (result for group in groups for result in self._results_of_images(group, request))

    def scan(
        self,
        sources: Iterable[StrPath],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        every: int = 1,
        min_confidence: float = 0.0,
        **objects: Any,
    ) -> Generator[tuple[Frame, Answer | ImageError], None, None]:
        """Predict for every frame, or every object, of some files, folders, globs, videos or a camera.

        A camera gives its newest frame each time that the caller asks for another result.

        Args:
            sources: Their names. `-` reads a list of files from standard input. A camera must come last.
            top_k: As in `predict`.
            batch_size: As in `predict`.
            every: Use one in this many frames of a video file.
            min_confidence: As in `predict`.
            objects: `roi`, `find`, `boxes`, `count` and `limit`, as in `scan_frames`.

        Returns:
            A generator of each answer or error with its frame. Closing it releases the camera.

        Raises:
            CzslError: An argument is invalid.
        """
        frames = self.scan_frames(sources, top_k, batch_size, every=every, min_confidence=min_confidence, **objects)
        return _one_by_one(frames)

    def scan_frames(
        self,
        sources: Iterable[StrPath],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        every: int = 1,
        min_confidence: float = 0.0,
        roi: Sequence[float] | None = None,
        find: ImageSource | None = None,
        boxes: StrPath | Detector | None = None,
        count: bool = False,
        limit: int | None = None,
    ) -> Generator[FrameResult, None, None]:
        """Do what `scan` does, and give each frame's answers as one list, which is empty if it has no object.

        Args:
            sources: As in `scan`.
            top_k: As in `predict`.
            batch_size: As in `predict`. A frame's objects are always one batch.
            every: As in `scan`.
            min_confidence: As in `predict`.
            roi: Look only here: left, top, right and bottom, in pixels.
            find: An image of the empty scene. What differs from it is an object.
            boxes: A detector's file or folder, or a function from an RGB array to what `predict_boxes` takes.
            count: Follow the objects, and answer once for each, with the frame of its last view.
            limit: Stop after this many frames.

        Returns:
            A generator of each frame with its answers or its error. Closing it releases the camera.

        Raises:
            CzslError: An argument is invalid, or `find` or `boxes` cannot be read.
        """
        if isinstance(sources, (str, os.PathLike)):
            raise CzslError("Pass a list of sources, even for one: scan([source]).")
        names = [os.fspath(source) for source in sources]
        check_sources(names, every)
        request = self._request(top_k, batch_size, bgr=False, min_confidence=min_confidence, copies_arrays=False)
        has_objects = find is not None or boxes is not None
        if count and not has_objects:
            raise CzslError("--count follows objects, so it needs --find or --boxes to say where they are.")
        groups = limited(frame_groups(names, every), limit)
        if has_objects or roi is not None:
            return self._scan_objects(groups, Locator(self._session.preprocessing, roi, find, boxes), count, request)
        return self._scan(groups, request)

    def restrict(
        self,
        *,
        pairs: Iterable[NamedPair] | None = None,
        states: Iterable[str] | None = None,
        objects: Iterable[str] | None = None,
    ) -> None:
        """Predict only the pairs that pass every filter given. With no filter, allow all pairs again.

        This replaces any earlier restriction. It applies to each answer given after it returns, in all threads and
        running streams. The scores of the allowed pairs do not change.

        Args:
            pairs: The allowed pairs, as (state, object).
            states: The allowed states.
            objects: The allowed objects.

        Raises:
            CzslError: A name is unknown, or no pair is left. The earlier restriction then stays.
        """
        self._require_usable()
        restriction = Restriction.of(self._session.scorer, pairs, states, objects)
        with self._restriction_lock:
            self._session.backend.set_offsets(restriction.offsets)
            self._restriction = restriction

    def close(self) -> None:
        """Free the backend's resources. Closing twice is harmless."""
        if not self._is_inherited_gpu():
            self._session.close()

    def __reduce__(self) -> NoReturn:
        raise CzslError("A Predictor cannot be pickled or copied. Send the bundle's path, and open it in each process.")

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach(self, session: Session) -> None:
        self._session = session
        self._reader = InputReader(session)
        self._process_id = os.getpid()
        self._restriction = Restriction.of(session.scorer)
        self._restriction_lock: threading.Lock = threading.Lock()
        self._watch = DriftWatch(session.appearance, session.scorer) if session.appearance else None
        self._next_watch = 0.0

    def _is_inherited_gpu(self) -> bool:
        """Tell whether this process was forked after a GPU backend opened. CUDA does not survive that."""
        return os.getpid() != self._process_id and self.backend in GPU_BACKENDS

    def _require_usable(self) -> None:
        if self._is_inherited_gpu():
            raise CzslError(f"{self.backend} cannot be used in a forked process. Open the Predictor after forking.")

    def _request(self, top_k: int, batch_size: int, bgr: bool, min_confidence: float, copies_arrays: bool) -> _Request:
        self._require_usable()
        if top_k < 1 or batch_size < 1:
            raise CzslError(f"top_k and batch_size must be at least 1, not {top_k} and {batch_size}.")
        check_batch_size(batch_size)
        scorer = self._session.scorer
        check_min_confidence(scorer, min_confidence)
        top_k = min(top_k, len(scorer.pairs))
        rejects_by_queries = scorer.rejection is not None and scorer.rejection.reads_queries
        with_queries = rejects_by_queries or top_k > self._session.backend.top_k
        return _Request(top_k, batch_size, bgr, min_confidence, with_queries, copies_arrays)

    def _scan(self, groups: FrameGroups, request: _Request) -> Generator[FrameResult, None, None]:
        with closing(groups):
            for frames in groups:
                for frame, result in self._results(frames, lambda frame: frame.image, request):
                    yield frame, result if isinstance(result, ImageError) else [result]

    def _scan_objects(
        self, groups: FrameGroups, locator: Locator, count: bool, request: _Request
    ) -> Generator[FrameResult, None, None]:
        with closing(groups):
            scenes = ((frame, locator.locate(frame)) for frames in groups for frame in frames)
            if count:
                yield from ObjectCounter(lambda views: self._answer_views(views, request)).count(scenes)
            else:
                for frame, scene in scenes:
                    yield frame, answer_scene(self, scene, request.top_k, request.min_confidence)
        locator.warn_if_unused()

    def _results_of_images(self, images: Iterable[ImageSource], request: _Request) -> Iterator[Answer | ImageError]:
        return (result for _, result in self._results(images, lambda image: image, request))

    def _results(
        self, items: Iterable[T], image_of: Callable[[T], ImageSource | ImageError], request: _Request
    ) -> Iterator[tuple[T, Answer | ImageError]]:
        """Yield each item with its answer or its error, in input order. If `items` raises, that comes last."""
        if isinstance(items, Sized) and len(items) == 1:  # then there is nothing to overlap, or to copy
            for item in items:
                yield item, self._single_result(image_of(item), request)
            return

        def preprocess(taken: tuple[T, Taken]) -> _Input[T]:
            item, image = taken
            is_bgr = request.bgr and is_array(item)
            return _Input(item, self._reader.preprocess(image, is_bgr), self._restriction)

        source = _Source(items, lambda item: self._reader.snapshot(image_of(item), request.bgr, request.copies_arrays))
        batches = batched(prefetch_map(preprocess, source, request.batch_size), request.batch_size)

        # A backend may hold a result until it gets the next batch, so its stream ends wherever there is nothing to run.
        for has_pixels, group in itertools.groupby(batches, lambda batch: bool(_readable_pixels(batch))):
            if has_pixels:
                yield from self._run_batches(group, request)
                continue
            for unreadable in itertools.chain.from_iterable(group):
                assert isinstance(unreadable.pixels, ImageError)
                yield unreadable.item, unreadable.pixels

        if source.failure is not None:
            raise source.failure

    def _single_result(self, source: ImageSource | ImageError, request: _Request) -> Answer | ImageError:
        pixels = self._reader.preprocess(
            self._reader.take(source, request.bgr), is_bgr=request.bgr and is_array(source)
        )
        return pixels if isinstance(pixels, ImageError) else self._answer_alone(pixels, request)

    def _run_batches(
        self, batches: Iterable[list[_Input[T]]], request: _Request
    ) -> Iterator[tuple[T, Answer | ImageError]]:
        """Send each batch's readable images to the backend, which may work ahead, and put the errors back in place."""
        submitted: deque[list[_Input[T]]] = deque()

        def submit(batch: list[_Input[T]]) -> list[Pixels]:
            submitted.append(batch)
            return _readable_pixels(batch)

        for outputs in self._session.backend.stream(map(submit, batches), request.with_queries):
            batch = submitted.popleft()
            answers = self._answers(outputs, _readable_pixels(batch), request)
            for image in batch:
                if isinstance(image.pixels, ImageError):
                    yield image.item, image.pixels
                    continue
                answer = next(answers)
                if image.restriction is not self._restriction:  # `restrict` was called after the image was read
                    answer = self._answer_alone(image.pixels, request)
                yield image.item, answer

    def _answers(self, outputs: Outputs, images: Sequence[Pixels], request: _Request) -> Iterator[Answer]:
        """Turn the outputs for one batch of `images` into an answer for each."""
        session = self._session
        scorer = session.scorer
        if request.top_k <= self._session.backend.top_k:
            scores = outputs.scores
            columns = outputs.columns
        else:
            scores, columns = scorer.rank(outputs.require_queries(), request.top_k, self._restriction.offsets)
        if not np.isfinite(scores).all():
            raise CzslError(f"{self.backend} gave scores that are not finite. Use an fp32 bundle, and run verify.")
        allowed = count_allowed(scores)
        allowed_outputs = Outputs(scores[:, :allowed], columns[:, :allowed], outputs.queries)
        self._watch_for_drift(images, allowed_outputs)
        return build_answers(
            scorer, allowed_outputs, request.top_k, request.min_confidence, session.decide, session.model
        )

    def _watch_for_drift(self, images: Sequence[Pixels], outputs: Outputs) -> None:
        if self._watch is None:
            return
        if self.backend in GPU_BACKENDS:
            if time.monotonic() < self._next_watch:
                return
            self._next_watch = time.monotonic() + _GPU_WATCH_SECONDS
            images = images[:1]
        for row, (pixels, column) in enumerate(zip(images, outputs.columns[:, 0].tolist(), strict=False)):
            queries = None if outputs.queries is None else outputs.queries[row]
            self._watch.add(self._reader.on_host(pixels), column, queries)

    def _answer_views(self, views: Sequence[Array], request: _Request) -> Answer:
        """Answer for one object from the mean of its views' embeddings."""
        session = self._session
        pixels = _without_errors(self._reader.preprocess(self._reader.take(view, False), False) for view in views)
        queries = session.backend.infer(pixels, with_queries=True).require_queries().mean(axis=0, keepdims=True)
        scores, columns = session.scorer.rank(queries, session.backend.top_k, self._restriction.offsets)
        (answer,) = self._answers(Outputs(scores, columns, queries), pixels[:1], request)
        return answer

    def _answer_alone(self, pixels: Pixels, request: _Request) -> Answer:
        """Run one image, and run it again if `restrict` is called meanwhile."""
        while True:
            restriction = self._restriction
            outputs = self._session.backend.infer([pixels], request.with_queries)
            (answer,) = self._answers(outputs, [pixels], request)
            if restriction is self._restriction:
                return answer


def answer_scene(
    predictor: Predictor, scene: Scene | ImageError, top_k: int, min_confidence: float
) -> list[Answer] | ImageError:
    """Answer for all of a frame's objects in one batch."""
    if isinstance(scene, ImageError):
        return scene
    batch_size = min(max(len(scene.boxes), 1), MAX_BATCH_SIZE)
    return predictor.predict_boxes(scene.image, scene.boxes, top_k, batch_size, min_confidence=min_confidence)


def _one_by_one(
    frames: Generator[FrameResult, None, None],
) -> Generator[tuple[Frame, Answer | ImageError], None, None]:
    with closing(frames):
        for frame, results in frames:
            yield from [(frame, results)] if isinstance(results, ImageError) else ((frame, each) for each in results)


def _without_errors(results: Iterable[T | ImageError]) -> list[T]:
    answers = []
    for result in results:
        if isinstance(result, ImageError):
            raise result
        answers.append(result)
    return answers


def _readable_pixels(batch: list[_Input[T]]) -> list[Pixels]:
    return [image.pixels for image in batch if not isinstance(image.pixels, ImageError)]
