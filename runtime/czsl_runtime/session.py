"""A model that is loaded on a backend. The Predictor and all measurements work through one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from czsl_core.errors import CzslError
from czsl_core.images.decoding import ImageSource
from czsl_core.images.prefetch import batched, prefetch_map
from czsl_core.images.preprocess import Preprocessing
from czsl_core.limits import MAX_BATCH_SIZE
from czsl_core.log import track
from czsl_core.options import EngineOptions
from czsl_core.options.deployment import check_decide
from czsl_core.types import Array, Decide
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.backends.registry import open_backend
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration.appearance import Appearance
from czsl_runtime.scoring.scorer import Scorer

DEFAULT_BATCH = 8


@dataclass(frozen=True)
class Session:
    """A run or a bundle, ready for inference.

    Attributes:
        model: The id of the run or the bundle.
        appearance: How its held-out photos look, if it keeps that.
    """

    preprocessing: Preprocessing
    scorer: Scorer
    backend: Backend
    model: str | None = None
    decide: Decide = "pair"
    appearance: Appearance | None = None

    @classmethod
    def of(cls, bundle: Bundle, backend: str, engine: EngineOptions | None = None, checked: bool = True) -> "Session":
        """Load a bundle on a backend, as `open_backend` does. The caller must close the session."""
        manifest = bundle.manifest
        opened = open_backend(bundle, backend, engine, checked)
        session = cls(manifest.framing, bundle.scorer, opened, bundle.id, appearance=manifest.appearance)
        return session.deciding(manifest.calibration.goal.decide)

    def deciding(self, decide: Decide | None) -> "Session":
        """Set what is decided on, or keep the model's choice if None. The backend is shared."""
        check_decide(decide)
        return replace(self, decide=decide or self.decide)

    def with_bit_depth(self, bit_depth: int | None) -> "Session":
        """Set how many bits of a 16-bit image are in use, or keep the model's if None. The backend is shared."""
        if bit_depth is None:
            return self
        return replace(self, preprocessing=replace(self.preprocessing, bit_depth=bit_depth))

    def infer_all(
        self,
        images: Sequence[ImageSource],
        batch_size: int = DEFAULT_BATCH,
        disturb: Callable[[Array], Array] | None = None,
    ) -> Outputs:
        """Preprocess, `disturb` and run at least one image, with a progress bar. The outputs include the embeddings."""
        check_batch_size(batch_size)
        frames: Iterable[Array] = prefetch_map(self.preprocessing.load, images, batch_size)
        frames = map(disturb, frames) if disturb else frames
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
