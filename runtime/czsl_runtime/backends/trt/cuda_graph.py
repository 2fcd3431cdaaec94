"""Runs several engines in sequence as one CUDA graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from czsl_core.types import Array
from czsl_runtime.backends.base import graph_batches
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.trt.engine import Engine, Tensor


class Chain:
    """Engines that run in order and feed one another by tensor name. Each tensor is allocated once, for `max_batch`.

    The first engine must have exactly one input with a batch axis, which is `input_name`. `constants` are the inputs
    that are the same for every batch. Those that an engine takes are uploaded once. `graphs` holds the CUDA graph of
    each padded batch size, to launch on `stream`.
    """

    def __init__(self, cuda: Cuda, engines: Sequence[Engine], constants: Mapping[str, Array], max_batch: int) -> None:
        self._cuda = cuda
        self._engines = engines
        self.max_batch = max_batch
        self.stream = cuda.stream()
        first_tensors = engines[0].tensors
        (self.input_name,) = (name for name, tensor in first_tensors.items() if tensor.is_input and tensor.has_batch)
        self.tensors: dict[str, Tensor] = {}
        for engine in engines:
            self.tensors.update(engine.tensors)

        self.addresses = {name: cuda.device_memory(tensor.nbytes(max_batch)) for name, tensor in self.tensors.items()}
        # The engines never run at the same time, so they share their scratch memory.
        scratch_bytes = max(engine.scratch_bytes for engine in engines)
        self._scratch = cuda.device_memory(max(scratch_bytes, 1))

        input_bytes = self.tensors[self.input_name].nbytes(max_batch)
        cuda.call("cudaMemsetAsync", self.addresses[self.input_name], 0, input_bytes, self.stream)
        for name in constants.keys() & self.addresses.keys():
            cuda.upload(self.addresses[name], constants[name], self.stream)
        cuda.call("cudaStreamSynchronize", self.stream)

        # All are captured now. During a capture, another thread that synchronizes the device would fail, and break it.
        self.graphs = {batch: self._capture(batch) for batch in graph_batches(max_batch)}
        for engine in engines:
            engine.save_kernels()

    def _capture(self, batch: int) -> Any:
        for engine in self._engines:
            engine.prepare(batch, self.addresses, self._scratch, int(self.stream))
        # The first enqueue does set-up that cannot be captured.
        try:
            self._enqueue(batch)
        finally:
            self._cuda.call("cudaStreamSynchronize", self.stream)
        return self._cuda.capture(self.stream, lambda: self._enqueue(batch))

    def _enqueue(self, batch: int) -> None:
        for engine in self._engines:
            engine.enqueue(batch, int(self.stream))
