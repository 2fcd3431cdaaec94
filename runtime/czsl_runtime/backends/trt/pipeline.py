"""Feeds batches to a chain of engines with double buffering: one is uploaded while the GPU computes another."""

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from czsl_core.errors import CzslError
from czsl_core.types import Array
from czsl_runtime.backends.base import DevicePixels, Frames, Stages, closed_error, gather_batch, graph_batch
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.trt.cuda_graph import Chain


class Ticket:
    """A batch in flight. The first thread that needs its result, or needs its buffers, copies the result out."""

    def __init__(self, cuda: Cuda, done: Any, pinned: dict[str, Array]) -> None:
        self._cuda = cuda
        self._done = done
        self._pinned = pinned
        self._result: dict[str, Array] | None = None
        self._lock = threading.Lock()

    def result(self) -> dict[str, Array]:
        """Wait for the batch, and return its output arrays by name."""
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
    """One batch's pinned host buffers, and the staging buffer on the GPU that its input is uploaded to.

    It also holds the batch's images that were on the GPU already, so that their buffers are not reused too early.
    """

    def __init__(self, cuda: Cuda, chain: Chain) -> None:
        self.pinned: dict[str, Array] = {}
        for name, tensor in chain.tensors.items():
            if tensor.has_batch:
                self.pinned[name] = cuda.pinned_array(tensor.shape_for(chain.max_batch), tensor.dtype)
        self.staging = cuda.device_memory(self.pinned[chain.input_name].nbytes)
        self.uploaded = cuda.event()
        self.done = cuda.event()
        self.on_device: dict[int, DevicePixels] = {}
        self.ticket: Ticket | None = None


class _TimingEvents(NamedTuple):
    upload_start: Any
    upload_end: Any
    compute_start: Any
    compute_end: Any
    download_end: Any


class Pipeline:
    """Runs batches from any thread. Threads take turns on one set of contexts, so they cost no GPU memory."""

    def __init__(self, cuda: Cuda, chain: Chain) -> None:
        self._cuda = cuda
        self._chain = chain
        self._copy_stream = cuda.stream()
        self._slots = [_Slot(cuda, chain), _Slot(cuda, chain)]
        self._slot_order = itertools.cycle(range(len(self._slots)))
        self._timing = _TimingEvents._make(cuda.event(timed=True) for _ in _TimingEvents._fields)
        self._lock = threading.Lock()

    def submit(self, frames: Frames, outputs: Sequence[str]) -> Ticket:
        """Start a batch of at most `max_batch` images without waiting for it. `outputs` names what to download."""
        with self._lock, self._cuda.current():
            slot, graph = self._fill_next_slot(frames)
            return self._enqueue(slot, len(frames), graph, outputs, timed=False)

    def replace(self, constant: str, array: Array) -> None:
        """Overwrite a constant input with an array of the same shape and type.

        This is in place, because the graphs hold its address, and on their stream, so that no batch sees it change.
        """
        with self._lock, self._cuda.current():
            if not self._slots:
                raise closed_error()
            self._cuda.upload(self._chain.addresses[constant], array, self._chain.stream)
            self._cuda.call("cudaStreamSynchronize", self._chain.stream)

    def time_stages(self, frames: Frames, outputs: Sequence[str]) -> Stages:
        """Run a batch as `submit` does, but to its end, and time each stage with CUDA events."""
        with self._lock, self._cuda.current():
            slot, graph = self._fill_next_slot(frames)
            start = time.perf_counter()
            ticket = self._enqueue(slot, len(frames), graph, outputs, timed=True)
            enqueue = 1000 * (time.perf_counter() - start)
            ticket.result()
            events = self._timing
            upload = self._cuda.call("cudaEventElapsedTime", events.upload_start, events.upload_end)
            compute = self._cuda.call("cudaEventElapsedTime", events.compute_start, events.compute_end)
            download = self._cuda.call("cudaEventElapsedTime", events.compute_end, events.download_end)
        return Stages(upload, compute, download, enqueue)

    def drain(self) -> None:
        """Finish all work and refuse any more, after which the buffers can be freed."""
        with self._lock:
            slots = self._slots
            if not slots:
                return
            self._slots = []
            for slot in slots:
                if slot.ticket:
                    slot.ticket.release()
            # Unchecked, so that the rest is still freed after a GPU fault.
            self._cuda.api.cudaStreamSynchronize(self._copy_stream)
            self._cuda.api.cudaStreamSynchronize(self._chain.stream)

    def _fill_next_slot(self, frames: Frames) -> tuple[_Slot, Any]:
        """Copy images into the next slot, and return it with the CUDA graph for their number."""
        if not self._slots:
            raise closed_error()
        slot = self._slots[next(self._slot_order)]
        if slot.ticket:
            slot.ticket.result()  # saves the previous batch's result before its buffers are reused
        graph = self._chain.graphs[graph_batch(len(frames), self._chain.max_batch)]
        slot.on_device = gather_batch(frames, slot.pinned[self._chain.input_name])
        return slot, graph

    def _enqueue(self, slot: _Slot, count: int, graph: Any, outputs: Sequence[str], timed: bool) -> Ticket:
        cuda = self._cuda
        chain = self._chain
        events = self._timing
        pixels = slot.pinned[chain.input_name][:count]
        results = {name: slot.pinned[name][:count] for name in outputs}

        def record_time(event: Any, stream: Any) -> None:
            if timed:
                cuda.call("cudaEventRecord", event, stream)

        record_time(events.upload_start, self._copy_stream)
        if len(slot.on_device) < count:
            cuda.upload(slot.staging, pixels, self._copy_stream)
        for row, image in slot.on_device.items():
            cuda.copy(slot.staging + row * image.nbytes, image.address, image.nbytes, self._copy_stream)
        record_time(events.upload_end, self._copy_stream)
        cuda.call("cudaEventRecord", slot.uploaded, self._copy_stream)

        cuda.call("cudaStreamWaitEvent", chain.stream, slot.uploaded, 0)
        record_time(events.compute_start, chain.stream)
        # The graph's input may still be in use during the upload, and this copy on the GPU takes microseconds.
        cuda.copy(chain.addresses[chain.input_name], slot.staging, pixels.nbytes, chain.stream)
        cuda.call("cudaGraphLaunch", graph, chain.stream)
        record_time(events.compute_end, chain.stream)

        for name, array in results.items():
            cuda.download(array, chain.addresses[name], chain.stream)
        record_time(events.download_end, chain.stream)
        cuda.call("cudaEventRecord", slot.done, chain.stream)
        slot.ticket = Ticket(cuda, slot.done, results)
        return slot.ticket
