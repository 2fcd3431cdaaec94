"""The interface that every backend implements. This package's `__init__.py` lists the steps to add one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array

if TYPE_CHECKING:
    from czsl_runtime.backends.device_preprocessing import DevicePreprocessor


@dataclass(frozen=True, eq=False)
class DevicePixels:
    """A preprocessed image in GPU memory, which only the backend that made it can run."""

    address: int
    nbytes: int


# A batch of preprocessed images, each uint8 RGB [H, W, 3].
Frames = Sequence[Array | DevicePixels] | Array


@dataclass(frozen=True, eq=False)
class Outputs:
    """A backend's outputs for one batch.

    Attributes:
        scores: [B, K], each image's best scores including the offsets, best first.
        columns: [B, K], the index of the candidate that each belongs to.
        queries: [B, Q, D], the image embeddings, if they were asked for.
    """

    scores: Array
    columns: Array
    queries: Array | None

    @classmethod
    def joined(cls, batches: Iterable["Outputs"]) -> "Outputs":
        """Concatenate one or more outputs along the batch axis. Either all have embeddings, or none."""
        parts = list(batches)
        if len(parts) == 1:
            return parts[0]
        scores = np.concatenate([part.scores for part in parts])
        columns = np.concatenate([part.columns for part in parts])
        queries = None
        if parts[0].queries is not None:
            queries = np.concatenate([part.require_queries() for part in parts])
        return cls(scores, columns, queries)

    def require_queries(self) -> Array:
        """Return the image embeddings, which must have been asked for."""
        assert self.queries is not None, "infer was called without with_queries"
        return self.queries


@dataclass(frozen=True)
class Stages:
    """The milliseconds of one batch's stages by the GPU's clock, and of the host's calls that enqueued it."""

    upload: float
    compute: float
    download: float
    enqueue: float


class Backend(ABC):
    """Runs a bundle's image encoder and scorer. It must be safe to call from several threads at once.

    The graph `ENCODER` takes `pixels` and gives `queries`. The graph `SCORER` takes `queries` and some of the arrays
    of `bundle.scorer.graph_inputs()`, and gives `scores` and `columns`. A subclass sets `name` and `top_k`, and
    implements `infer`, `set_offsets` and `close`. After `close`, the other two raise `closed_error()`.

    Attributes:
        name: The name that it is registered under.
        top_k: K, the number of scores that it returns for each image. For a bundle, this is `manifest.top_k`.
        preprocessor: What resizes frames and takes arrays on its GPU, if it has one.
    """

    name: str
    top_k: int
    preprocessor: "DevicePreprocessor | None" = None

    @abstractmethod
    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        """Run one batch.

        Args:
            frames: One or more preprocessed images. There is no upper limit, so `split` them if necessary.
            with_queries: Whether to return the image embeddings too.

        Returns:
            The outputs, in arrays that no later call overwrites.

        Raises:
            CzslError: The backend is closed, or its library failed.
        """

    def stream(self, batches: Iterable[Frames], with_queries: bool = False) -> Iterator[Outputs]:
        """Run batches lazily. An override may read ahead, to overlap transfers with compute.

        Args:
            batches: Each as for `infer`.
            with_queries: Whether to return the image embeddings too.

        Returns:
            An iterator over each batch's outputs, in order.
        """
        return (self.infer(frames, with_queries) for frames in batches)

    @abstractmethod
    def set_offsets(self, offsets: Array) -> None:
        """Replace the scorer's input `offsets`, for all batches that start from now on.

        Args:
            offsets: [C], what is added to each candidate's score. The graph takes them as float32.
        """

    def time_stages(self, frames: Frames) -> Stages | None:
        """Run one batch, and time each stage on the GPU.

        Args:
            frames: As for `infer`.

        Returns:
            The times, or None if this backend cannot measure them.
        """
        return None

    def conditions(self) -> dict[str, bool | None]:
        """Describe how batches are run, in the terms of trtexec's options.

        Returns:
            For a GPU, whether a batch includes `transfers`, replays a `cuda_graph` and ends in a `spin_wait`. None
            means that the backend cannot tell.
        """
        return {}

    @abstractmethod
    def close(self) -> None:
        """Free all resources. Closing twice is harmless."""


def closed_error() -> CzslError:
    """Make the error that a backend raises when it is used after `close`."""
    return CzslError("This Predictor is closed.")


def graph_batch(count: int, max_batch: int) -> int:
    """Pad a batch size to the next power of two, or to `max_batch` if that is smaller.

    A CUDA graph has a fixed shape, so padding keeps the number of graphs small. `count` is at most `max_batch`.
    """
    power_of_two = 1 << (count - 1).bit_length()
    return min(power_of_two, max_batch)


def graph_batches(max_batch: int) -> list[int]:
    """List every size that `graph_batch` can give."""
    return sorted({min(1 << power, max_batch) for power in range(max_batch.bit_length() + 1)})


def gather_batch(frames: Frames, host_pixels: Array) -> dict[int, DevicePixels]:
    """Copy the images that are on the host to their rows of `host_pixels`, and return those on the GPU by row."""
    on_device = {}
    for row, frame in enumerate(frames):
        if isinstance(frame, DevicePixels):
            on_device[row] = frame
        else:
            host_pixels[row] = frame
    return on_device


def split(frames: Frames, max_batch: int) -> list[Frames]:
    """Split a batch into batches of at most `max_batch`, in order."""
    return [frames[start : start + max_batch] for start in range(0, len(frames), max_batch)]
