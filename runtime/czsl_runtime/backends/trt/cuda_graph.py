"""Engines that feed one another by tensor name, replayed as one CUDA graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from czsl_core.types import Array
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.trt.engine import Engine


class Chain:
    """Allocates every tensor once, and uploads `constants` once. The first engine's input is `source`."""

    def __init__(self, cuda: Cuda, engines: Sequence[Engine], constants: Mapping[str, Array], max_batch: int) -> None:
        self._cuda, self._engines, self.max_batch = cuda, engines, max_batch
        self._graphs: dict[int, Any] = {}
        self.stream = cuda.stream()
        (self.source,) = (name for name, tensor in engines[0].tensors.items() if tensor.is_input)
        self.tensors = {name: tensor for engine in engines for name, tensor in engine.tensors.items()}
        sizes = {name: math.prod(t.sized(max_batch)) * t.dtype.itemsize for name, t in self.tensors.items()}
        self.addresses = {name: cuda.device_memory(size) for name, size in sizes.items()}
        # The engines never run at the same time, so they share their scratch memory.
        self._scratch = cuda.device_memory(max(1, *(engine.scratch_bytes for engine in engines)))
        cuda.call("cudaMemsetAsync", self.addresses[self.source], 0, sizes[self.source], self.stream)
        for name, array in constants.items():
            cuda.upload(self.addresses[name], array, self.stream)
        cuda.call("cudaStreamSynchronize", self.stream)

    def graph(self, batch: int) -> Any:
        """The graph for exactly `batch` rows, captured on first use."""
        if batch not in self._graphs:
            for engine in self._engines:
                engine.prepare(batch, self.addresses, self._scratch, int(self.stream))
            # The first enqueue does set-up that cannot be captured.
            self._enqueue(batch)
            self._cuda.call("cudaStreamSynchronize", self.stream)
            self._graphs[batch] = self._cuda.capture(self.stream, lambda: self._enqueue(batch))
            for engine in self._engines:
                engine.save_kernels()
        return self._graphs[batch]

    def _enqueue(self, batch: int) -> None:
        for engine in self._engines:
            engine.enqueue(batch, int(self.stream))
