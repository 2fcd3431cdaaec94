"""A model that is loaded on a backend. The Predictor and all measurements work through one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from czsl_core.images.decoding import ImageSource
from czsl_core.images.prefetch import batched, prefetch_map
from czsl_core.images.preprocess import Preprocessing
from czsl_core.log import track
from czsl_runtime.backends.base import Backend, Outputs
from czsl_runtime.backends.options import EngineOptions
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
        """Load a bundle on a backend.

        Args:
            bundle: The opened bundle.
            backend: A backend's name, or `auto`.
            engine: Options for the GPU backends.
            checked: Whether a GPU backend must first reproduce the bundle's expected outputs.

        Returns:
            The session, which the caller must close.

        Raises:
            CzslError: The backend is unknown, or cannot run the bundle.
            CheckFailed: The backend's outputs are wrong.
        """
        return cls(bundle.manifest.framing, bundle.scorer, open_backend(bundle, backend, engine, checked))

    def with_bit_depth(self, bit_depth: int | None) -> "Session":
        """Override the model's bit depth.

        Args:
            bit_depth: How many bits of a 16-bit image are in use. None keeps the model's.

        Returns:
            A session that shares this one's backend.

        Raises:
            CzslError: The bit depth is out of range.
        """
        if bit_depth is None:
            return self
        return replace(self, preprocessing=replace(self.preprocessing, bit_depth=bit_depth))

    def infer_all(self, images: Sequence[ImageSource], batch_size: int = DEFAULT_BATCH) -> Outputs:
        """Preprocess and run some images, with a progress bar.

        Args:
            images: At least one image.
            batch_size: How many the backend gets at once.

        Returns:
            The outputs of all the images, including their embeddings.

        Raises:
            ImageError: An image cannot be read.
        """
        frames = prefetch_map(self.preprocessing.load, images, batch_size)
        tracked = track(frames, f"Running on {self.backend.name}", len(images))
        outputs = self.backend.stream(batched(tracked, batch_size), with_queries=True)
        return Outputs.joined(outputs)

    def close(self) -> None:
        """Free the backend's resources."""
        self.backend.close()
