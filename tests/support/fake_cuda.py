"""A strict mock of cuda.bindings.runtime.

Work is queued, and runs only when something waits for it, so a missing wait gives wrong results.
Misuse raises Misuse, and is also recorded, in case the code under test swallows it.
"""

import ctypes
import enum
import functools
import itertools
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np


class cudaError_t(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35
    cudaErrorNoDevice = 100
    cudaErrorIllegalAddress = 700


class cudaMemcpyKind(enum.IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2
    cudaMemcpyDeviceToDevice = 3


class cudaMemoryType(enum.IntEnum):
    cudaMemoryTypeUnregistered = 0
    cudaMemoryTypeDevice = 2


class cudaStreamCaptureMode(enum.IntEnum):
    cudaStreamCaptureModeThreadLocal = 1


class Misuse(AssertionError):
    pass


class Handle(SimpleNamespace):
    def __int__(self):
        return self.number


def api(function):
    """Returns (status, *values) as the bindings do, and fails where the test asked for it."""

    @functools.wraps(function)
    def call(self, *arguments):
        with self.lock:
            self.calls.append(function.__name__)
            status = self.fail(function.__name__)
            if status is not None:
                return status, None
            values = function(self, *arguments)
        if values is None:
            values = ()
        elif not isinstance(values, tuple):
            values = (values,)
        return cudaError_t.cudaSuccess, *values

    return call


class FakeCuda:
    cudaError_t = cudaError_t
    cudaMemcpyKind = cudaMemcpyKind
    cudaMemoryType = cudaMemoryType
    cudaStreamCaptureMode = cudaStreamCaptureMode
    cudaHostAllocDefault = 0
    cudaStreamNonBlocking = 1
    cudaEventDefault = 0
    cudaEventDisableTiming = 2

    def __init__(self):
        self.name = b"Stand-in GPU"
        self.minor = 6
        self.driver = 12060
        self.fail = lambda name: None
        self.calls = []
        self.copies = []
        self.misuses = []
        self.device = {}
        self.pinned = {}
        self.handles = {}
        self.lock = threading.RLock()
        self.clock = 0.0
        self.device_count = 1
        self.device_of = {}  # by the address of an allocation
        self.foreign = {}  # what other libraries allocated on the GPU
        self.default_stream = Handle(kind="stream", number=1, device=None, queue=deque(), capture=None)
        self._thread = threading.local()
        self._numbers = itertools.count(3)  # 1 and 2 name the default streams
        self._next_address = 1 << 60

    def check(self, condition, message):
        if not condition:
            self.misuses.append(message)
            raise Misuse(message)

    def leaks(self):
        return [*self.device, *self.pinned, *(handle.kind for handle in self.handles.values())]

    @property
    def current_device(self):
        return getattr(self._thread, "device", 0)

    def adopt(self, array, device=0):
        """Let a contiguous array stand for another library's GPU memory, and return its address."""
        address = array.ctypes.data
        self.foreign[address] = array.reshape(-1).view(np.uint8)
        self.device_of[address] = device
        return address

    def memory(self, address, size, pool=None):
        for start, block in (self.device | self.foreign if pool is None else pool).items():
            if start <= address and address + size <= start + len(block):
                return block[address - start : address - start + size]
        return self.check(False, f"{size} bytes at {address:#x} are not allocated")

    def live(self, handle, kind):
        found = self.default_stream if int(handle) == 1 else self.handles.get(int(handle))
        self.check(found is not None and found.kind == kind, f"this {kind} is not alive")
        return found

    def enqueue(self, stream, work):
        stream = self.live(stream, "stream")
        self.check(stream.device in (None, self.current_device), "work for a device that is not the current one")
        if stream.capture is None:
            stream.queue.append(work)
        else:
            self.check(stream.capturer == threading.get_ident(), "another thread's work entered a capture")
            stream.capture.append(work)

    def is_busy(self):
        return any(handle.queue for handle in self.handles.values() if handle.kind == "stream")

    def new(self, kind, **fields):
        handle = Handle(kind=kind, number=next(self._numbers), device=self.current_device, **fields)
        self.handles[handle.number] = handle
        return handle

    def destroy(self, handle, kind):
        del self.handles[self.live(handle, kind).number]

    def _not_capturing(self):
        capturers = [h.capturer for h in self.handles.values() if h.kind == "stream" and h.capture is not None]
        self.check(threading.get_ident() not in capturers, "a synchronous call during capture")

    def _finish(self, record):
        while record.time is None:
            record.stream.queue.popleft()()

    def _free(self, pool, address):
        self._not_capturing()
        self.check(address in pool, "freed twice")
        self.check(not self.is_busy(), "memory was freed while work is queued")
        pool.pop(address).fill(0xAB)

    @api
    def cudaGetDeviceCount(self):
        return self.device_count

    @api
    def cudaGetDevice(self):
        return self.current_device

    @api
    def cudaSetDevice(self, device):
        self.check(0 <= device < self.device_count, "there is no such device")
        self._thread.device = device

    @api
    def cudaPointerGetAttributes(self, ptr):
        for start, block in (self.device | self.foreign).items():
            if start <= ptr < start + len(block):
                return SimpleNamespace(type=cudaMemoryType.cudaMemoryTypeDevice, device=self.device_of[start])
        return SimpleNamespace(type=cudaMemoryType.cudaMemoryTypeUnregistered, device=-2)

    @api
    def cudaDriverGetVersion(self):
        return self.driver

    @api
    def cudaGetDeviceProperties(self, device):
        return SimpleNamespace(name=self.name, major=8, minor=self.minor, multiProcessorCount=8, totalGlobalMem=1 << 33)

    @api
    def cudaMemGetInfo(self):
        return (1 << 33) - sum(map(len, self.device.values())), 1 << 33

    @api
    def cudaMalloc(self, size):
        self._not_capturing()
        self.check(size > 0, "an empty allocation")
        address = self._next_address
        self._next_address += (size // 256 + 2) * 256  # aligned, with a gap that catches overruns
        self.device[address] = np.full(size, 0xFF, dtype=np.uint8)  # NaN, to whoever reads it unwritten
        self.device_of[address] = self.current_device
        return address

    @api
    def cudaHostAlloc(self, size, flags):
        self._not_capturing()
        block = np.full(size, 0xFF, dtype=np.uint8)
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    @api
    def cudaFree(self, devPtr):
        self._free(self.device, devPtr)

    @api
    def cudaFreeHost(self, ptr):
        self._free(self.pinned, ptr)

    @api
    def cudaMemsetAsync(self, devPtr, value, count, stream):
        self.enqueue(stream, lambda: self.memory(devPtr, count).fill(value))

    @api
    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        is_upload = kind == kind.cudaMemcpyHostToDevice
        is_download = kind == kind.cudaMemcpyDeviceToHost
        is_pinned = not is_upload or any(start <= src < start + len(block) for start, block in self.pinned.items())
        is_to_pinned = any(start <= dst < start + len(block) for start, block in self.pinned.items())
        # The driver stages pageable memory before it returns.
        staged = None if is_pinned else np.frombuffer(ctypes.string_at(src, count), dtype=np.uint8)
        self.copies.append(SimpleNamespace(kind=kind.name, size=count, pinned=is_pinned, stream=int(stream)))

        def copy():
            source = self.memory(src, count, self.pinned if is_upload else None) if is_pinned else staged
            if is_download and not is_to_pinned:
                ctypes.memmove(dst, source.ctypes.data, count)
            else:
                self.memory(dst, count, self.pinned if is_download else None)[:] = source
            self.clock += 0.25

        self.enqueue(stream, copy)

    @api
    def cudaStreamCreateWithFlags(self, flags):
        return self.new("stream", queue=deque(), capture=None, capturer=None)

    @api
    def cudaStreamDestroy(self, stream):
        self.destroy(stream, "stream")

    @api
    def cudaStreamSynchronize(self, stream):
        self._not_capturing()
        queue = self.live(stream, "stream").queue
        while queue:
            queue.popleft()()

    @api
    def cudaEventCreateWithFlags(self, flags):
        return self.new("event", timed=flags != self.cudaEventDisableTiming, record=None)

    @api
    def cudaEventDestroy(self, event):
        self.destroy(event, "event")

    @api
    def cudaEventRecord(self, event, stream):
        record = SimpleNamespace(stream=self.live(stream, "stream"), time=None)
        self.live(event, "event").record = record
        self.enqueue(stream, lambda: setattr(record, "time", self.clock))

    @api
    def cudaStreamWaitEvent(self, stream, event, flags):
        record = self.live(event, "event").record
        self.check(record is not None, "waiting for an event that was never recorded")
        self.enqueue(stream, lambda: self._finish(record))

    @api
    def cudaEventSynchronize(self, event):
        self._not_capturing()
        self._finish(self.live(event, "event").record)

    @api
    def cudaEventElapsedTime(self, start, end):
        start = self.live(start, "event")
        end = self.live(end, "event")
        self.check(start.timed and end.timed, "an event was created without timing")
        self.check(None not in (start.record.time, end.record.time), "an event has not completed")
        return end.record.time - start.record.time

    @api
    def cudaStreamBeginCapture(self, stream, mode):
        self.check(self.live(stream, "stream").capture is None, "already capturing")
        stream.capture = []
        stream.capturer = threading.get_ident()

    @api
    def cudaStreamEndCapture(self, stream):
        self.check(self.live(stream, "stream").capture is not None, "not capturing")
        work = stream.capture
        stream.capture = None
        return self.new("graph", work=work)

    @api
    def cudaGraphInstantiate(self, graph, flags):
        return self.new("executable graph", work=self.live(graph, "graph").work)

    @api
    def cudaGraphDestroy(self, graph):
        self.destroy(graph, "graph")

    @api
    def cudaGraphExecDestroy(self, graphExec):
        self.destroy(graphExec, "executable graph")

    @api
    def cudaGraphLaunch(self, graphExec, stream):
        for work in self.live(graphExec, "executable graph").work:
            self.enqueue(stream, work)
