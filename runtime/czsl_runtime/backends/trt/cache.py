"""Engines on disk, keyed by graph, TensorRT version, GPU and batch profile."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.files import cache_folder, write_atomically
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_runtime.backends.cuda import Gpu
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import Bundle

# Part of the key: raise it whenever the builder's settings change.
_RECIPE = 1


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`cache` is the folder of engines. Batches above `max_batch` are split."""

    cache: StrPath | None = None
    max_batch: int = 8

    def __post_init__(self) -> None:
        if self.max_batch < 1:
            raise CzslError(f"max_batch must be at least 1, not {self.max_batch}.")


@dataclass(frozen=True)
class Plan:
    """A serialised engine. `is_new` if it was built just now."""

    path: Path
    data: bytes
    is_new: bool


class EngineCache:
    """A file's name ends in its own checksum, so one atomic write stores both. A hit writes nothing."""

    def __init__(self, trt: TensorRT, bundle: Bundle, options: EngineOptions) -> None:
        self._trt, self._bundle, self._max_batch = trt, bundle, options.max_batch
        self.folder = Path(options.cache or os.environ.get("CZSL_ENGINE_CACHE") or cache_folder() / "engines")

    def plan(self, graph: str, rebuild: bool = False) -> Plan:
        """The engine of the bundle's file `graph`, built if the cache has no whole one."""
        if not rebuild and (found := self._find(graph)):
            return found
        stem = self._stem(graph, self._trt.gpu)
        try:
            with _locked(self.folder / f"{stem}.lock"):
                # Another process may have built it while this one waited.
                return (None if rebuild else self._find(graph)) or self._build(graph, stem)
        except OSError as error:
            raise CzslError(
                f"{self.folder} has no whole engine for this {graph}, TensorRT, GPU and max_batch, and cannot be "
                f"written ({error.strerror}). Run build while it is writable, or choose another --engine-cache."
            ) from error

    def kernels(self, graph: str) -> Path:
        """Where TensorRT-RTX's compiled kernels for `graph` are kept."""
        return self.folder / f"{self._stem(graph, self._trt.gpu)}.kernels"

    def _find(self, graph: str) -> Plan | None:
        # What TensorRT-RTX built with no GPU at hand runs on any that it supports.
        for gpu in dict.fromkeys([self._trt.gpu, None] if self._trt.is_rtx else [self._trt.gpu]):
            for path in self.folder.glob(f"{self._stem(graph, gpu)}-*.engine"):
                with contextlib.suppress(FileNotFoundError):  # a rebuild has just replaced it
                    data = path.read_bytes()
                    if path.stem.endswith(_digest(data)):
                        return Plan(path, data, is_new=False)
        return None

    def _build(self, graph: str, stem: str) -> Plan:
        stale = list(self.folder.glob(f"{stem}-*.engine"))
        log.info("%s the engine of %s with %s", "Rebuilding" if stale else "Building", graph, self._trt.name)
        timings = self.folder / f"timings-{self._key(self._trt.gpu)}.cache"
        data = build_plan(self._trt, self._bundle.folder / graph, self._max_batch, timings)
        path = self.folder / f"{stem}-{_digest(data)}.engine"
        write_atomically(path, data)
        for old in set(stale) - {path}:
            old.unlink(missing_ok=True)
        return Plan(path, data, is_new=True)

    def _stem(self, graph: str, gpu: Gpu | None) -> str:
        checksums = sorted(value for name, value in self._bundle.checksums.items() if name.startswith(graph))
        return f"{Path(graph).stem}-{self._key(gpu, *checksums, self._max_batch)}"

    def _key(self, gpu: Gpu | None, *more: object) -> str:
        device = gpu and (gpu.name, gpu.compute_capability, gpu.multiprocessors)
        return _digest(repr((_RECIPE, self._trt.name, self._trt.api.__version__, sys.platform, device, more)).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Spares a second process the build. Writes are atomic, so Windows is safe without it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process, which is building this engine")
                fcntl.flock(file, fcntl.LOCK_EX)
        yield
