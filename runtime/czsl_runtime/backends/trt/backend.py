"""TensorRT and TensorRT-RTX, on cuda-bindings."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import Array
from czsl_runtime.backends.base import Backend, Frames, Outputs, Stages, split
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.trt.cache import EngineCache, EngineOptions
from czsl_runtime.backends.trt.cuda_graph import Chain
from czsl_runtime.backends.trt.engine import Engine
from czsl_runtime.backends.trt.loader import TensorRT
from czsl_runtime.backends.trt.pipeline import Pipeline, Ticket
from czsl_runtime.bundle import ENCODER, SCORER, Bundle

_TOP_K = ("scores", "columns")


class TensorRTBackend(Backend):
    def __init__(self, bundle: Bundle, name: str, options: EngineOptions) -> None:
        self.name, self.top_k, self._max_batch = name, bundle.manifest.top_k, options.max_batch
        trt, cuda = TensorRT.load(name), Cuda(name)
        cache, constants = EngineCache(trt, bundle, options), bundle.scorer.graph_inputs()
        with contextlib.ExitStack() as stack:
            # Undone in reverse: work finishes, then graphs and memory go, and only then the engines.
            engines = [
                stack.enter_context(contextlib.closing(_load(trt, cache, g, constants))) for g in (ENCODER, SCORER)
            ]
            stack.callback(cuda.close)
            self._pipeline = Pipeline(cuda, Chain(cuda, engines, constants, options.max_batch))
            stack.callback(self._pipeline.drain)
            self._finalise = weakref.finalize(self, stack.pop_all().close)

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        return _collect(self._submit(frames, with_queries))

    def stream(self, batches: Iterable[Frames], with_queries: bool = False) -> Iterator[Outputs]:
        running: list[Ticket] = []
        for frames in batches:
            previous, running = running, self._submit(frames, with_queries)
            if previous:
                yield _collect(previous)
        if running:
            yield _collect(running)

    def set_offsets(self, offsets: Array) -> None:
        self._pipeline.replace("offsets", offsets.astype(np.float32))

    def time_stages(self, frames: Frames) -> Stages | None:
        return self._pipeline.time_stages(frames, _TOP_K) if len(frames) <= self._max_batch else None

    def close(self) -> None:
        self._finalise()

    def _submit(self, frames: Frames, with_queries: bool) -> list[Ticket]:
        outputs = (*_TOP_K, "queries") if with_queries else _TOP_K
        return [self._pipeline.submit(part, outputs) for part in split(frames, self._max_batch)]


def _collect(tickets: list[Ticket]) -> Outputs:
    results = (ticket.result() for ticket in tickets)
    return Outputs.joined(Outputs(found["scores"], found["columns"], found.get("queries")) for found in results)


def _load(trt: TensorRT, cache: EngineCache, graph: str, constants: Collection[str]) -> Engine:
    plan = cache.plan(graph)
    try:
        return Engine(trt, plan.data, cache.kernels(graph), constants)
    except CzslError as error:
        if plan.is_new:
            raise
        log.warning("%s %s is built anew.", error, plan.path)
        return Engine(trt, cache.plan(graph, rebuild=True).data, cache.kernels(graph), constants)
