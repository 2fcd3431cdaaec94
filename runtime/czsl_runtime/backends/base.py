"""The one interface behind which every engine runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.types import Array

Frames = Sequence[Array] | Array


@dataclass(frozen=True, eq=False)
class Outputs:
    """The best `scores` [B, K] with their `columns` [B, K], and `queries` [B, Q, D] if they were asked for."""

    scores: Array
    columns: Array
    queries: Array | None

    @classmethod
    def joined(cls, batches: Iterable["Outputs"]) -> "Outputs":
        parts = list(batches)
        if len(parts) == 1:
            return parts[0]
        queries = None if parts[0].queries is None else np.concatenate([p.require_queries() for p in parts])
        return cls(np.concatenate([p.scores for p in parts]), np.concatenate([p.columns for p in parts]), queries)

    def require_queries(self) -> Array:
        assert self.queries is not None, "infer was called without with_queries"
        return self.queries


@dataclass(frozen=True)
class Stages:
    """Milliseconds of one batch on a GPU, by its own clock, and of the host's calls that enqueued it."""

    upload: float
    compute: float
    download: float
    enqueue: float


class Backend(ABC):
    """Runs the encoder and the scorer. Any number of threads may call it at once."""

    name: str
    top_k: int

    @abstractmethod
    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        """`frames` are one or more uint8 [H, W, 3]."""

    def stream(self, batches: Iterable[Frames], with_queries: bool = False) -> Iterator[Outputs]:
        """As `infer` for each batch. A backend may read ahead, to overlap copies with compute."""
        return (self.infer(frames, with_queries) for frames in batches)

    @abstractmethod
    def set_offsets(self, offsets: Array) -> None:
        """What each candidate's score gains [C], in the batches that start from now on."""

    def time_stages(self, frames: Frames) -> Stages | None:
        """Run one batch with a clock around each stage, if this backend can."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Free everything. Closing twice is harmless."""


def closed_error() -> CzslError:
    return CzslError("This Predictor is closed.")


def graph_batch(count: int, max_batch: int) -> int:
    """A CUDA graph has one shape, so batches are padded to a power of two and few graphs are needed."""
    return min(1 << (count - 1).bit_length(), max_batch)


def split(frames: Frames, max_batch: int) -> list[Frames]:
    return [frames[start : start + max_batch] for start in range(0, len(frames), max_batch)]
