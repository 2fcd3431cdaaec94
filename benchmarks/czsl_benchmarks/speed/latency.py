"""A bundle's latency, throughput and memory."""

import io
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from czsl_benchmarks.system.jetson import sampling_watts
from czsl_benchmarks.system.machine import Machine, free_gpu_memory_mb
from czsl_core.errors import CzslError, require_training
from czsl_core.images.preprocess import decode
from czsl_core.memory import peak_memory_mb
from czsl_core.types import Array, StrPath
from czsl_runtime import EngineOptions
from czsl_runtime.backends.base import Backend
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import predictor_for
from czsl_runtime.session import Session
from czsl_runtime.timing import MIN_CALLS, SECONDS, Latency, measure, measure_stages
from czsl_train.run import Run

_SYNTHETIC_SIZE, _FRAME_SIZE = (640, 480), (1920, 1080)
_FIRST_ANSWER = """
import json, sys
from czsl_runtime import EngineOptions, Predictor
bundle, backend, engine = json.loads(sys.argv[1])
with Predictor(bundle, backend, engine=EngineOptions(**engine)) as predictor:
    predictor.predict([sys.stdin.buffer.read()])
    print(flush=True)
"""


@dataclass(frozen=True)
class BatchTiming:
    """From framed pixels to the top k, by the host's clock. Throughput is of batches that stream.

    `gpu` holds trtexec's figures: upload, compute, download, their sum as latency, and enqueue.
    """

    batch_size: int
    latency: Latency
    images_per_second: float
    gpu: dict[str, Latency] | None
    millijoules_per_image: float | None


@dataclass(frozen=True)
class Benchmark:
    """`conditions` are those on which trtexec's defaults differ between versions."""

    backend: str
    precision: str
    conditions: dict[str, bool]
    batches: tuple[BatchTiming, ...]
    image_size: tuple[int, int]
    decode: Latency
    resize: Latency
    image_to_top5: Latency
    frame_1080p_to_top5: Latency
    cold_start_seconds: float
    peak_memory_mb: float | None
    gpu_memory_mb: float | None
    comparison: dict[str, Latency] | None
    machine: Machine


def bench(
    bundle: StrPath,
    *,
    backend: str = "auto",
    batch_sizes: Sequence[int] = (1, 8),
    seconds: float = SECONDS,
    image: StrPath | None = None,
    run: StrPath | None = None,
    engine: EngineOptions | None = None,
) -> Benchmark:
    """`image` is timed from its bytes, in place of a synthetic JPEG. `run` adds baselines at batch 1."""
    if seconds <= 0 or not batch_sizes or min(batch_sizes) < 1:
        raise CzslError("The seconds and every batch size must be above 0.")
    if run is not None:
        require_training()
    stored, source = Bundle.open(bundle), None if run is None else Run.open(run)
    pixels = stored.expected().pixels
    frame = np.asarray(Image.fromarray(pixels[0]).resize(_FRAME_SIZE))
    decoded = Image.fromarray(pixels[0]).resize(_SYNTHETIC_SIZE) if image is None else decode(image)
    encoded = _jpeg(decoded) if image is None else Path(image).read_bytes()
    free_before = None if backend == "onnx-cpu" else free_gpu_memory_mb()

    with closing(Session.of(stored, backend, engine)) as model:
        name, predictor, comparison = model.backend.name, predictor_for(model), None
        if source is not None and name != "onnx-cpu":
            raise CzslError("--run compares on the CPU. Add --backend onnx-cpu, or use gpu-check.")
        batches = tuple(_time_batch(model.backend, pixels[np.arange(n) % len(pixels)], seconds) for n in batch_sizes)
        reduced = model.preprocessing.decode(encoded)
        steps = (
            measure(lambda: model.preprocessing.decode(encoded), seconds / 3),
            measure(lambda: model.preprocessing.apply(reduced), seconds / 3),
            measure(lambda: predictor.predict([encoded]), seconds),
            measure(lambda: predictor.predict([frame]), seconds),
        )
        memory, free_after = peak_memory_mb(), None if name == "onnx-cpu" else free_gpu_memory_mb()
        if source is not None:
            from czsl_benchmarks.speed.baselines import compare

            comparison = compare(stored, model, source, encoded, seconds)
    return Benchmark(
        backend=name,
        precision=stored.manifest.precision,
        conditions=dict.fromkeys(("transfers", "cuda_graph", "spin_wait"), True) if name != "onnx-cpu" else {},
        batches=batches,
        image_size=decoded.size,
        decode=steps[0],
        resize=steps[1],
        image_to_top5=steps[2],
        frame_1080p_to_top5=steps[3],
        cold_start_seconds=_cold_start(stored, name, engine or EngineOptions(), encoded),
        peak_memory_mb=memory,
        gpu_memory_mb=None if free_before is None or free_after is None else free_before - free_after,
        comparison=comparison,
        machine=Machine.here(),
    )


def _time_batch(backend: Backend, frames: Array, seconds: float) -> BatchTiming:
    latency = measure(lambda: backend.infer(frames), seconds)

    def batches() -> Iterator[Array]:
        yield from [frames] * MIN_CALLS
        while time.perf_counter() < start + seconds:
            yield frames

    with sampling_watts() as watts:
        start = time.perf_counter()
        rate = sum(len(outputs.scores) for outputs in backend.stream(batches())) / (time.perf_counter() - start)
    stages = measure_stages(lambda: backend.time_stages(frames), seconds)
    return BatchTiming(len(frames), latency, rate, stages, 1000 * float(np.mean(watts)) / rate if watts else None)


def _cold_start(bundle: Bundle, backend: str, engine: EngineOptions, encoded: bytes) -> float:
    """From starting Python to the first answer, with the engines already built."""
    options = {"cache": engine.cache and str(engine.cache), "max_batch": engine.max_batch}
    command = [sys.executable, "-c", _FIRST_ANSWER, json.dumps([str(bundle.folder), backend, options])]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        with child.stdin:
            child.stdin.write(encoded)
        answered, seconds = child.stdout.readline(), time.perf_counter() - start
    if not answered:
        raise CzslError(f"A new process could not start {backend}, and ended with status {child.returncode}.")
    return seconds


def _jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()
