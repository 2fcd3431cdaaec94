"""A model behind a backend, as measurements and the Predictor use it."""

from collections.abc import Sequence
from dataclasses import dataclass

from czsl_core.images.prefetch import batched, prefetch_map
from czsl_core.images.preprocess import ImageSource, Preprocessing
from czsl_core.log import track
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.backends.registry import open_backend
from czsl_runtime.backends.trt.cache import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.scorer import Scorer

DEFAULT_BATCH = 8


@dataclass(frozen=True)
class Session:
    """A run or a bundle, ready to compute."""

    preprocessing: Preprocessing
    scorer: Scorer
    backend: Backend

    @classmethod
    def of(cls, bundle: Bundle, backend: str, engine: EngineOptions | None = None, checked: bool = True) -> "Session":
        return cls(bundle.manifest.framing, bundle.scorer, open_backend(bundle, backend, engine, checked))

    def infer_all(self, images: Sequence[ImageSource], batch_size: int = DEFAULT_BATCH) -> Outputs:
        """Every image's outputs and queries. An unreadable image raises ImageError."""
        frames = prefetch_map(self.preprocessing.load, images, batch_size)
        batches = batched(track(frames, f"Running on {self.backend.name}", len(images)), batch_size)
        return Outputs.joined(self.backend.stream(batches, with_queries=True))

    def close(self) -> None:
        self.backend.close()
