"""A model that is loaded on a backend. The Predictor and all measurements work through one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from czsl_core.errors import CzslError
from czsl_core.images.decoding import ImageSource
from czsl_core.images.prefetch import batched, prefetch_map
from czsl_core.images.preprocess import Preprocessing
from czsl_core.limits import MAX_BATCH_SIZE
from czsl_core.log import track
from czsl_core.options import EngineOptions
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.backends.registry import open_backend
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.scorer import Scorer

DEFAULT_BATCH = 8


@dataclass(frozen=True)
class Session:
    """A run or a bundle, ready for inference."""

    preprocessing: Preprocessing
    scorer: Scorer
    backend: Backend

    @classmethod
    def of(cls, bundle: Bundle, backend: str, engine: EngineOptions | None = None, checked: bool = True) -> "Session":
        """Load a bundle on a backend, as `open_backend` does. The caller must close the session."""
        return cls(bundle.manifest.framing, bundle.scorer, open_backend(bundle, backend, engine, checked))

    def with_bit_depth(self, bit_depth: int | None) -> "Session":
        """Set how many bits of a 16-bit image are in use, or keep the model's if None. The backend is shared."""
        if bit_depth is None:
            return self
        return replace(self, preprocessing=replace(self.preprocessing, bit_depth=bit_depth))

    def infer_all(self, images: Sequence[ImageSource], batch_size: int = DEFAULT_BATCH) -> Outputs:
        """Preprocess and run at least one image, with a progress bar. The outputs include the embeddings."""
        check_batch_size(batch_size)
        frames = prefetch_map(self.preprocessing.load, images, batch_size)
        tracked = track(frames, f"Running on {self.backend.name}", len(images))
        outputs = self.backend.stream(batched(tracked, batch_size), with_queries=True)
        return Outputs.joined(outputs)

    def close(self) -> None:
        """Free the backend's resources."""
        self.backend.close()


def check_batch_size(batch_size: int) -> None:
    """Refuse a batch whose images alone could fill the memory."""
    if batch_size > MAX_BATCH_SIZE:
        raise CzslError(f"The batch size may be at most {MAX_BATCH_SIZE}, not {batch_size}.")
