"""From images to named pairs."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.boxes import crop_boxes
from czsl_core.images.prefetch import batched, prefetch_map
from czsl_core.images.preprocess import ImageSource
from czsl_core.types import Array, NamedPair, StrPath
from czsl_runtime.backends.base import Outputs
from czsl_runtime.backends.trt.cache import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.media.sources import bursts, check_sources
from czsl_runtime.media.video import Frame
from czsl_runtime.results import Answer, check_min_confidence, name_answers
from czsl_runtime.scoring.restriction import Restriction, count_allowed
from czsl_runtime.session import DEFAULT_BATCH, Session

T = TypeVar("T")


@dataclass(frozen=True)
class _Request:
    top_k: int
    batch_size: int
    bgr: bool
    min_confidence: float


class Predictor:
    """Names the state and the object in images. Several threads may share one.

    An image is a path, a file's bytes, a PIL image, or a uint8 RGB array [height, width, 3].
    """

    def __init__(self, bundle: StrPath, backend: str = "auto", *, engine: EngineOptions | None = None) -> None:
        self._adopt(Session.of(Bundle.open(bundle), backend, engine))

    @classmethod
    def from_session(cls, session: Session) -> "Predictor":
        """Wrap a model that is already loaded, such as a run on the torch backend."""
        predictor = cls.__new__(cls)  # __init__ takes only a bundle's path
        predictor._adopt(session)
        return predictor

    @property
    def backend(self) -> str:
        """The backend that runs, which tells what `auto` chose."""
        return self._model.backend.name

    def predict(
        self,
        images: Iterable[ImageSource],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        bgr: bool = False,
        min_confidence: float = 0.0,
    ) -> list[Answer]:
        """Each image's `top_k` pairs, best first. An unreadable image raises ImageError.

        `bgr` says that arrays are in OpenCV's order of channels. Files and PIL images know their own.
        """
        results = []
        for result in self.stream(images, top_k, batch_size, bgr=bgr, min_confidence=min_confidence):
            if isinstance(result, ImageError):
                raise result
            results.append(result)
        return results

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
        """An answer for each of `boxes` [N, 4]: left, top, right and bottom, in pixels. The image is decoded once."""
        return self.predict(crop_boxes(image, boxes), top_k, batch_size, bgr=bgr, min_confidence=min_confidence)

    def stream(
        self,
        images: Iterable[ImageSource],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        bgr: bool = False,
        min_confidence: float = 0.0,
    ) -> Iterator[Answer | ImageError]:
        """As `predict`, lazily and in constant memory. An unreadable image yields its error."""
        if isinstance(images, (str, bytes)) or not isinstance(images, Iterable) or getattr(images, "ndim", 0) == 3:
            raise CzslError("Pass a list of images, even for one: predict([image]).")
        request = self._request(top_k, batch_size, bgr, min_confidence)
        return (result for _, result in self._results(images, lambda image: image, request))

    def scan(
        self,
        sources: Iterable[StrPath],
        top_k: int = 5,
        batch_size: int = DEFAULT_BATCH,
        *,
        every: int = 1,
        min_confidence: float = 0.0,
    ) -> Generator[tuple[Frame, Answer | ImageError], None, None]:
        """Each frame of files, folders, globs, videos and cameras, with its answer. Closing this frees the camera.

        A video gives one frame in `every`. A camera gives its newest, whenever the last one has been dealt with.
        """
        if isinstance(sources, (str, os.PathLike)):
            raise CzslError("Pass a list of sources, even for one: scan([source]).")
        names = [os.fspath(source) for source in sources]
        check_sources(names, every)
        return self._scan(names, every, self._request(top_k, batch_size, False, min_confidence))

    def restrict(
        self,
        *,
        pairs: Iterable[NamedPair] | None = None,
        states: Iterable[str] | None = None,
        objects: Iterable[str] | None = None,
    ) -> None:
        """Name only the pairs within all the limits given, in place of any earlier ones. With none, name every pair.

        It holds for each answer given after it returns, in all threads and running streams. Scores do not change.
        """
        restriction = Restriction.of(self._model.scorer, pairs, states, objects)
        with self._switching:
            self._model.backend.set_offsets(restriction.offsets)
            self._restriction = restriction

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adopt(self, model: Session) -> None:
        self._model, self._restriction = model, Restriction.of(model.scorer)
        self._switching: threading.Lock = threading.Lock()

    def _request(self, top_k: int, batch_size: int, bgr: bool, min_confidence: float) -> _Request:
        if top_k < 1 or batch_size < 1:
            raise CzslError(f"top_k and batch_size must be at least 1, not {top_k} and {batch_size}.")
        check_min_confidence(self._model.scorer, min_confidence)
        return _Request(min(top_k, len(self._model.scorer.pairs)), batch_size, bgr, min_confidence)

    def _scan(
        self, names: list[str], every: int, request: _Request
    ) -> Generator[tuple[Frame, Answer | ImageError], None, None]:
        with closing(bursts(names, every)) as found:
            for frames in found:
                yield from self._results(frames, lambda frame: frame.image, request)

    def _load(self, image: ImageSource | ImageError, bgr: bool) -> Array | ImageError:
        if isinstance(image, ImageError):
            return image
        try:
            pixels = self._model.preprocessing.load(image)
        except ImageError as error:
            return error
        # After resizing, when there is least to copy.
        return np.ascontiguousarray(pixels[..., ::-1]) if bgr and isinstance(image, np.ndarray) else pixels

    def _results(
        self, items: Iterable[T], image_of: Callable[[T], ImageSource | ImageError], request: _Request
    ) -> Iterator[tuple[T, Answer | ImageError]]:
        waiting: deque[tuple[T, Array | ImageError, Restriction]] = deque()  # in input order

        def load(item: T) -> tuple[T, Array | ImageError]:
            return item, self._load(image_of(item), request.bgr)

        def readable() -> Iterator[Array]:
            is_single = isinstance(items, Sized) and len(items) == 1  # then there is nothing to overlap
            for item, pixels in map(load, items) if is_single else prefetch_map(load, items, request.batch_size):
                waiting.append((item, pixels, self._restriction))
                if not isinstance(pixels, ImageError):
                    yield pixels

        backend = self._model.backend
        with_queries = request.top_k > backend.top_k
        outputs = backend.stream(batched(readable(), request.batch_size), with_queries)
        for answer in itertools.chain.from_iterable(self._named(batch, request) for batch in outputs):
            item, pixels, restriction = waiting.popleft()
            while isinstance(pixels, ImageError):
                yield item, pixels
                item, pixels, restriction = waiting.popleft()
            while restriction is not self._restriction:  # it was switched after this image had set out
                restriction = self._restriction
                (answer,) = self._named(backend.infer([pixels], with_queries), request)
            yield item, answer
        yield from ((item, error) for item, error, _ in waiting if isinstance(error, ImageError))

    def _named(self, outputs: Outputs, request: _Request) -> Iterator[Answer]:
        scorer, scores, columns = self._model.scorer, outputs.scores, outputs.columns
        if outputs.queries is not None:  # the graph's K is fixed, so longer lists are ranked here
            scores, columns = scorer.rank(outputs.queries, request.top_k, self._restriction.offsets)
        if not np.isfinite(scores).all():
            raise CzslError(f"{self.backend} gave scores that are not finite. Use an fp32 bundle, and run verify.")
        count = count_allowed(scores)
        return name_answers(scorer, scores[:, :count], columns[:, :count], request.top_k, request.min_confidence)


predictor_for = Predictor.from_session
