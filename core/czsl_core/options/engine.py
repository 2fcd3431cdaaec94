"""The options that a user can give the backends."""

from dataclasses import dataclass
from typing import Annotated

from czsl_core.errors import CzslError
from czsl_core.limits import MAX_COUNT, MAX_THREADS
from czsl_core.options.flags import Flag
from czsl_core.types import StrPath

_OPTIMIZATION_LEVELS = range(6)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Options for the backends. `cache` and `max_batch` are flags too.

    Attributes:
        cache_gb: The size of the engine cache. After a build, the least recently used engines beyond it are deleted.
        threads: The CPU threads of `onnx-cpu`, if not the default.
        device: The GPU's index.
        workspace_mb: The most scratch memory that an engine may use. By default a quarter of the GPU's memory, which
            on a Jetson is also the system's.
        optimization_level: TensorRT's, from 0 for the quickest build to 5 for the longest search. By default 3.

    Raises:
        CzslError: A value is out of range.
    """

    cache: Annotated[
        StrPath | None,
        Flag("The folder of built engines. Default: $CZSL_ENGINE_CACHE, or the user's cache.", "DIR", "--engine-cache"),
    ] = None
    max_batch: Annotated[int, Flag("The largest batch that a GPU runs at once. Larger ones are split.")] = 8
    cache_gb: float = 10.0
    threads: int | None = None
    device: int = 0
    workspace_mb: int | None = None
    optimization_level: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.max_batch <= MAX_COUNT:
            raise CzslError(f"max_batch must be at least 1 and at most {MAX_COUNT:,}, not {self.max_batch}.")
        if not self.cache_gb >= 0:
            raise CzslError(f"cache_gb must be at least 0, not {self.cache_gb}.")
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise CzslError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}.")
        if self.device < 0:
            raise CzslError(f"device must be at least 0, not {self.device}.")
        if self.workspace_mb is not None and self.workspace_mb < 1:
            raise CzslError(f"workspace_mb must be at least 1, not {self.workspace_mb}.")
        if self.optimization_level not in (None, *_OPTIMIZATION_LEVELS):
            raise CzslError(f"optimization_level must be from 0 to 5, not {self.optimization_level}.")
