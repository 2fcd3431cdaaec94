"""Moves batches through a chain of engines, uploading the next while the GPU computes this one."""

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_runtime.backends.base import Frames, Stages, closed_error, graph_batch
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.trt.cuda_graph import Chain


class Ticket:
    """A batch in flight. Whichever thread first needs its result, or its buffers, copies the result out."""

    def __init__(self, cuda: Cuda, done: Any, pinned: dict[str, Array]) -> None:
        self._cuda, self._done, self._pinned = cuda, done, pinned
        self._result: dict[str, Array] | None = None
        self._lock = threading.Lock()

    def result(self) -> dict[str, Array]:
        with self._lock:
            if self._result is None:
                if not self._pinned:
                    raise closed_error()
                self._cuda.call("cudaEventSynchronize", self._done)
                self._result = {name: array.copy() for name, array in self._pinned.items()}
            return self._result

    def release(self) -> None:
        """Keep the result if the GPU can still give it, and never touch the buffers again."""
        with contextlib.suppress(CzslError):
            self.result()
        with self._lock:
            self._pinned = {}


class _Slot:
    """One batch's pinned buffers, and its landing place on the GPU."""

    def __init__(self, cuda: Cuda, chain: Chain) -> None:
        names = [name for name, tensor in chain.tensors.items() if tensor.shape[0] == -1]
        self.pinned = {
            n: cuda.pinned_array(chain.tensors[n].sized(chain.max_batch), chain.tensors[n].dtype) for n in names
        }
        self.landing = cuda.device_memory(self.pinned[chain.source].nbytes)
        self.uploaded, self.done = cuda.event(), cuda.event()
        self.ticket: Ticket | None = None


class Pipeline:
    """Any thread may submit. They take turns on one set of contexts, so threads cost no GPU memory."""

    def __init__(self, cuda: Cuda, chain: Chain) -> None:
        self._cuda, self._chain = cuda, chain
        self._copy_stream = cuda.stream()
        self._slots = [_Slot(cuda, chain), _Slot(cuda, chain)]
        self._turns = itertools.cycle(range(len(self._slots)))
        self._marks = [cuda.event(timed=True) for _ in range(5)]
        self._lock = threading.Lock()

    def submit(self, frames: Frames, outputs: Sequence[str]) -> Ticket:
        """Start at most `max_batch` frames, and download only the tensors `outputs`."""
        with self._lock:
            return self._enqueue(*self._fill(frames), outputs, timed=False)

    def replace(self, constant: str, array: Array) -> None:
        """In place, because the graphs hold its address, and on their stream, so that no batch sees it change."""
        with self._lock:
            if not self._slots:
                raise closed_error()
            self._cuda.upload(self._chain.addresses[constant], array, self._chain.stream)
            self._cuda.call("cudaStreamSynchronize", self._chain.stream)

    def time_stages(self, frames: Frames, outputs: Sequence[str]) -> Stages:
        with self._lock:
            filled, start = self._fill(frames), time.perf_counter()
            ticket = self._enqueue(*filled, outputs, timed=True)
            enqueue = 1000 * (time.perf_counter() - start)
            ticket.result()
            upload, compute, download = (
                self._cuda.call("cudaEventElapsedTime", *self._marks[first : first + 2]) for first in (0, 2, 3)
            )
        return Stages(upload, compute, download, enqueue)

    def drain(self) -> None:
        """Finish all work and refuse any more, after which the buffers can be freed."""
        with self._lock:
            slots, self._slots = self._slots, []
            for slot in slots:
                if slot.ticket:
                    slot.ticket.release()
            for stream in (self._copy_stream, self._chain.stream) if slots else ():
                self._cuda.api.cudaStreamSynchronize(stream)

    def _fill(self, frames: Frames) -> tuple[_Slot, int, Any]:
        """The next slot with `frames` in it, their number, and their graph."""
        if not self._slots:
            raise closed_error()
        slot = self._slots[next(self._turns)]
        if slot.ticket:
            slot.ticket.result()
        graph = self._chain.graph(graph_batch(len(frames), self._chain.max_batch))
        for row, frame in enumerate(frames):
            slot.pinned[self._chain.source][row] = frame
        return slot, len(frames), graph

    def _enqueue(self, slot: _Slot, count: int, graph: Any, outputs: Sequence[str], timed: bool) -> Ticket:
        cuda, chain, marks = self._cuda, self._chain, iter(self._marks)
        source, results = slot.pinned[chain.source][:count], {name: slot.pinned[name][:count] for name in outputs}

        def mark(stream: Any) -> None:
            if timed:
                cuda.call("cudaEventRecord", next(marks), stream)

        mark(self._copy_stream)
        cuda.upload(slot.landing, source, self._copy_stream)
        mark(self._copy_stream)
        cuda.call("cudaEventRecord", slot.uploaded, self._copy_stream)
        cuda.call("cudaStreamWaitEvent", chain.stream, slot.uploaded, 0)
        mark(chain.stream)
        # The graph's input may still be in use during the upload, and this copy on the GPU takes microseconds.
        cuda.copy(chain.addresses[chain.source], slot.landing, source.nbytes, chain.stream)
        cuda.call("cudaGraphLaunch", graph, chain.stream)
        mark(chain.stream)
        for name, array in results.items():
            cuda.download(array, chain.addresses[name], chain.stream)
        mark(chain.stream)
        cuda.call("cudaEventRecord", slot.done, chain.stream)
        slot.ticket = Ticket(cuda, slot.done, results)
        return slot.ticket
