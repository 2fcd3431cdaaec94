"""From images to named pairs."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial

import numpy as np

from czsl_core.errors import CzslError, ImageError
from czsl_core.files import StrPath
from czsl_core.images import Framing, ImageSource
from czsl_core.loading import batched, map_ahead
from czsl_core.progress import track
from czsl_core.vocabulary import Array
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.backends.choice import open_backend
from czsl_runtime.bundle import Bundle
from czsl_runtime.engines.cache import EngineOptions
from czsl_runtime.scoring import Scorer

DEFAULT_BATCH = 8


@dataclass(frozen=True)
class Prediction:
    """`score` ranks pairs, and includes the bias where the pair was not `seen` in training."""

    state: str
    object: str
    score: float
    seen: bool


@dataclass(frozen=True)
class LoadedModel:
    """A run or a bundle, ready to compute."""

    framing: Framing
    scorer: Scorer
    backend: Backend

    @classmethod
    def of(
        cls, bundle: Bundle, backend: str, engine: EngineOptions | None = None, checked: bool = True
    ) -> "LoadedModel":
        return cls(bundle.manifest.framing, bundle.scorer, open_backend(bundle, backend, engine, checked))

    def infer_all(self, images: Sequence[ImageSource], batch_size: int = DEFAULT_BATCH) -> Outputs:
        """Every image's outputs and queries. An unreadable image raises ImageError."""
        frames = map_ahead(self.framing.load, images, batch_size)
        batches = batched(track(frames, f"Running on {self.backend.name}", len(images)), batch_size)
        return Outputs.joined(self.backend.stream(batches, with_queries=True))

    def close(self) -> None:
        self.backend.close()


class Predictor:
    """Names the state and the object in images. Several threads may share one.

    An image is a path, a file's bytes, a PIL image, or a uint8 RGB array [height, width, 3].
    """

    def __init__(self, bundle: StrPath, backend: str = "auto", *, engine: EngineOptions | None = None) -> None:
        self._model = LoadedModel.of(Bundle.open(bundle), backend, engine)

    @property
    def backend(self) -> str:
        """The backend that runs, which tells what `auto` chose."""
        return self._model.backend.name

    def predict(
        self, images: Iterable[ImageSource], top_k: int = 5, batch_size: int = DEFAULT_BATCH, *, bgr: bool = False
    ) -> list[list[Prediction]]:
        """Each image's `top_k` pairs, best first. An unreadable image raises ImageError.

        `bgr` says that arrays are in OpenCV's order of channels. Files and PIL images know their own.
        """
        results = []
        for result in self.stream(images, top_k, batch_size, bgr=bgr):
            if isinstance(result, ImageError):
                raise result
            results.append(result)
        return results

    def stream(
        self, images: Iterable[ImageSource], top_k: int = 5, batch_size: int = DEFAULT_BATCH, *, bgr: bool = False
    ) -> Iterator[list[Prediction] | ImageError]:
        """As `predict`, lazily and in constant memory. An unreadable image yields its error."""
        if isinstance(images, (str, bytes)) or not isinstance(images, Iterable) or getattr(images, "ndim", 0) == 3:
            raise CzslError("Pass a list of images, even for one: predict([image]).")
        if top_k < 1 or batch_size < 1:
            raise CzslError(f"top_k and batch_size must be at least 1, not {top_k} and {batch_size}.")
        is_single = isinstance(images, Sized) and len(images) == 1  # then there is nothing to overlap
        decode = partial(self._decode, bgr=bgr)
        decoded = map(decode, images) if is_single else map_ahead(decode, images, batch_size)
        return self._results(decoded, min(top_k, len(self._model.scorer.pairs)), batch_size)

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode(self, image: ImageSource, bgr: bool) -> Array | ImageError:
        try:
            pixels = self._model.framing.load(image)
        except ImageError as error:
            return error
        # After resizing, when there is least to copy.
        return np.ascontiguousarray(pixels[..., ::-1]) if bgr and isinstance(image, np.ndarray) else pixels

    def _results(
        self, decoded: Iterable[Array | ImageError], top_k: int, batch_size: int
    ) -> Iterator[list[Prediction] | ImageError]:
        waiting: deque[ImageError | None] = deque()  # in input order, with None for an image being computed

        def readable() -> Iterator[Array]:
            for item in decoded:
                waiting.append(item if isinstance(item, ImageError) else None)
                if not isinstance(item, ImageError):
                    yield item

        backend = self._model.backend
        outputs = backend.stream(batched(readable(), batch_size), with_queries=top_k > backend.top_k)
        for predictions in itertools.chain.from_iterable(self._named(batch, top_k) for batch in outputs):
            yield from iter(waiting.popleft, None)
            yield predictions
        yield from filter(None, waiting)

    def _named(self, outputs: Outputs, top_k: int) -> Iterator[list[Prediction]]:
        scorer, scores, columns = self._model.scorer, outputs.scores[:, :top_k], outputs.columns[:, :top_k]
        if outputs.queries is not None:  # the graph's K is fixed, so longer lists are ranked here
            scores, columns = scorer.rank(outputs.queries, top_k)
        if not np.isfinite(scores).all():
            raise CzslError(f"{self.backend} gave scores that are not finite. Use an fp32 bundle, and run verify.")
        states, objects = scorer.vocabulary.states, scorer.vocabulary.objects
        for row in zip(scorer.pairs[columns].tolist(), scores.tolist(), scorer.seen[columns].tolist(), strict=True):
            yield [Prediction(states[s], objects[o], score, seen) for (s, o), score, seen in zip(*row, strict=True)]


def predictor_for(model: LoadedModel) -> Predictor:
    """A Predictor over a model that is already loaded, such as a run."""
    predictor = Predictor.__new__(Predictor)
    predictor._model = model
    return predictor
