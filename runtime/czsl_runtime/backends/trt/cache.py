"""The cache of engines on disk, keyed by graph, TensorRT version, GPU and build options."""

import contextlib
import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.eviction import evict, mark_used
from czsl_core.io.files import cache_folder, write_atomically
from czsl_core.log import log
from czsl_core.options import EngineOptions
from czsl_runtime.backends.cuda import Gpu, is_jetson
from czsl_runtime.backends.trt.builder import build_plan
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.bundle import Bundle

# Part of the key: raise it whenever the engines that are already cached must not be used.
_BUILDER_VERSION = 1
# The folder may also hold the user's own engines, which are never evicted.
_CACHED_ENGINE = re.compile(r"(encoder|encoder-gpu|scorer|resizer)-[0-9a-f]{16}-[0-9a-f]{16}\.engine")
_POWER_MODE_ADVICE = "Some power modes change a Jetson's GPU, so choose the mode with nvpmodel before you build."


@dataclass(frozen=True)
class Plan:
    """A serialised engine and its file. `is_new` tells that it was built just now."""

    path: Path
    data: bytes
    is_new: bool


class EngineCache:
    """Finds or builds the engines of one bundle.

    A file's name ends in its own checksum, so one atomic write stores both. A cache hit needs no write access.
    """

    def __init__(self, trt: TensorRT, bundle: Bundle, options: EngineOptions) -> None:
        self._trt = trt
        self._bundle = bundle
        self._options = options
        self._limit_bytes = int(options.cache_gb * 1e9)
        self._opened_at = time.time()
        self.folder = Path(options.cache or os.environ.get("CZSL_ENGINE_CACHE") or cache_folder() / "engines")

    def plan(self, graph: str, rebuild: bool = False) -> Plan:
        """Get the engine of the bundle's ONNX file `graph`. Build it if no intact one is cached, or on `rebuild`."""
        if not rebuild and (cached := self._find(graph)):
            return cached
        stem = self._stem(graph, self._trt.gpu)
        try:
            with _locked(self.folder / f"{stem}.lock"):
                # Another process may have built it while this one waited.
                if not rebuild and (cached := self._find(graph)):
                    return cached
                return self._build(graph, stem)
        except OSError as error:
            message = (
                f"{self.folder} has no valid engine for this {graph}, TensorRT, GPU and max_batch, and cannot be "
                f"written ({error.strerror}). Run build while it is writable, or choose another --engine-cache."
            )
            raise CzslError(f"{message} {_POWER_MODE_ADVICE}" if is_jetson() else message) from error

    def kernels(self, graph: str) -> Path:
        """Return the file in which TensorRT-RTX's compiled kernels for `graph` are cached."""
        return self.folder / f"{self._stem(graph, self._trt.gpu)}.kernels"

    def _find(self, graph: str) -> Plan | None:
        gpus = [self._trt.gpu]
        if self._trt.is_rtx and self._trt.gpu is not None:
            gpus.append(None)  # what TensorRT-RTX built without a GPU runs on any that it supports
        for gpu in gpus:
            for path in self.folder.glob(f"{self._stem(graph, gpu)}-*.engine"):
                with contextlib.suppress(FileNotFoundError):  # a rebuild has just replaced it
                    data = path.read_bytes()
                    if path.stem.endswith(_digest(data)):
                        mark_used(path)
                        return Plan(path, data, is_new=False)
        return None

    def _build(self, graph: str, stem: str) -> Plan:
        stale = list(self.folder.glob(f"{stem}-*.engine"))
        log.info("%s the engine of %s with %s", "Rebuilding" if stale else "Building", graph, self._trt.name)
        if is_jetson() and graph == self._bundle.encoder:
            log.info(_POWER_MODE_ADVICE)
        timings = self.folder / f"timings-{self._key(self._trt.gpu)}.cache"
        data = build_plan(self._trt, self._bundle.folder / graph, self._options, timings)
        self._bundle.require_unchanged()  # or another graph's engine would be cached under this key
        path = self.folder / f"{stem}-{_digest(data)}.engine"
        write_atomically(path, data)
        for old in set(stale) - {path}:
            old.unlink(missing_ok=True)
        mark_used(path)
        ours = [file for file in self.folder.iterdir() if _CACHED_ENGINE.fullmatch(file.name)]
        evict(ours, self._limit_bytes, self._opened_at)
        return Plan(path, data, is_new=True)

    def _stem(self, graph: str, gpu: Gpu | None) -> str:
        # The prefix also matches the graph's file of external weights.
        checksums = sorted(value for name, value in self._bundle.checksums.items() if name.startswith(graph))
        options = self._options
        tuning = {"workspace_mb": options.workspace_mb, "optimization_level": options.optimization_level}
        chosen = [item for item in tuning.items() if item[1] is not None]
        key = self._key(gpu, *checksums, options.max_batch, *chosen)
        return f"{Path(graph).stem}-{key}"

    def _key(self, gpu: Gpu | None, *more: object) -> str:
        device = None if gpu is None else (gpu.name, gpu.compute_capability, gpu.multiprocessors)
        parts = (_BUILDER_VERSION, self._trt.name, self._trt.api.__version__, sys.platform, device, more)
        return _digest(repr(parts).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a file lock, so that two processes do not both build. Writes are atomic, so Windows is safe without it."""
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
