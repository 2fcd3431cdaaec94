"""Runs a bundle on TensorRT or TensorRT-RTX."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.options import EngineOptions
from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Frames, Outputs, Stages, split
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.device_preprocessing import DevicePreprocessor
from czsl_runtime.backends.trt.cache import EngineCache
from czsl_runtime.backends.trt.cuda_graph import Chain
from czsl_runtime.backends.trt.engine import Engine
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.backends.trt.pipeline import Pipeline, Ticket
from czsl_runtime.bundle import SCORER, Bundle

_TOP_K_OUTPUTS = ("scores", "columns")


class TensorRTBackend(Backend):
    """Runs a bundle's engines on `tensorrt` or `tensorrt-rtx`, and builds them first if they are not in the cache."""

    def __init__(self, bundle: Bundle, name: str, options: EngineOptions) -> None:
        self.name = name
        manifest = bundle.manifest
        self.top_k = manifest.top_k
        self._max_batch = options.max_batch
        trt = TensorRT.load(name, device=options.device)
        cuda = Cuda(name, options.device)
        cache = EngineCache(trt, bundle, options)
        scorer_constants = bundle.scorer.graph_inputs()
        constants = {bundle.encoder: {}, SCORER: scorer_constants}

        # Undone in reverse: work finishes, then graphs and memory go, and only then the engines.
        with cuda.current(), contextlib.ExitStack() as stack:
            engines = {}
            for graph in constants:
                engines[graph] = _load_engine(trt, cache, graph, constants[graph])
                stack.callback(engines[graph].close)
            stack.callback(cuda.close)
            chain = Chain(cuda, list(engines.values()), scorer_constants, options.max_batch)
            self._pipeline = Pipeline(cuda, chain)
            stack.callback(self._pipeline.drain)
            self.preprocessor = DevicePreprocessor(cuda, manifest.framing)
            stack.callback(self.preprocessor.close)
            self._finalise = weakref.finalize(self, cuda.unwind, stack.pop_all())

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        """Run one batch, in parts of at most `max_batch`."""
        return _collect(self._submit(frames, with_queries))

    def stream(self, batches: Iterable[Frames], with_queries: bool = False) -> Iterator[Outputs]:
        """Submit each batch before waiting for the previous one, so that its upload overlaps with compute."""
        previous: list[Ticket] = []
        for frames in batches:
            current = self._submit(frames, with_queries)
            if previous:
                yield _collect(previous)
            previous = current
        if previous:
            yield _collect(previous)

    def set_offsets(self, offsets: Array) -> None:
        """Overwrite the offsets on the GPU."""
        self._pipeline.replace("offsets", offsets.astype(np.float32))

    def time_stages(self, frames: Frames) -> Stages | None:
        """Time one batch's stages, unless it is too large to run in one part."""
        if len(frames) > self._max_batch:
            return None
        return self._pipeline.time_stages(frames, _TOP_K_OUTPUTS)

    def conditions(self) -> dict[str, bool | None]:
        """Every batch goes through `Pipeline`, whose events have no blocking flag, so that CUDA spins on them."""
        return {"transfers": True, "cuda_graph": True, "spin_wait": True}

    def close(self) -> None:
        """Finish all work and free the GPU's resources. Garbage collection does the same."""
        self._finalise()

    def _submit(self, frames: Frames, with_queries: bool) -> list[Ticket]:
        outputs = (*_TOP_K_OUTPUTS, "queries") if with_queries else _TOP_K_OUTPUTS
        return [self._pipeline.submit(part, outputs) for part in split(frames, self._max_batch)]


def _collect(tickets: list[Ticket]) -> Outputs:
    parts = []
    for ticket in tickets:
        arrays = ticket.result()
        parts.append(Outputs(arrays["scores"], arrays["columns"], arrays.get("queries")))
    return Outputs.joined(parts)


def _load_engine(trt: TensorRT, cache: EngineCache, graph: str, constants: Collection[str]) -> Engine:
    """Deserialise a graph's engine. A cached one that does not load is rebuilt, once."""
    plan = cache.plan(graph)
    try:
        return Engine(trt, plan.data, cache.kernels(graph), constants)
    except CzslError as error:
        if plan.is_new:
            raise
        log.warning("%s %s is being rebuilt.", error, plan.path)
        plan = cache.plan(graph, rebuild=True)
        return Engine(trt, plan.data, cache.kernels(graph), constants)
