"""Measures a bundle's latency, throughput, cold start and memory."""

import io
import json
import math
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from czsl_benchmarks.system.jetson import sampling_watts
from czsl_benchmarks.system.machine import Machine, free_gpu_memory_mb
from czsl_core.errors import CzslError
from czsl_core.images.decoding import decode
from czsl_core.isolation import python_command
from czsl_core.memory import peak_memory_mb
from czsl_core.types import Array, StrPath
from czsl_runtime import EngineOptions
from czsl_runtime.backends.base import Backend
from czsl_runtime.backends.registry import GPU_BACKENDS, as_run_by
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import Predictor
from czsl_runtime.session import Session, check_batch_size
from czsl_runtime.timing import MIN_CALLS, SECONDS, Latency, measure, measure_stages

_SYNTHETIC_JPEG_SIZE = (640, 480)
FRAME_SIZE = (1920, 1080)
# Predicts the image on standard input, and then prints a line.
_COLD_START_SCRIPT = """
import json, sys
from czsl_runtime import EngineOptions, Predictor
bundle, backend, engine = json.loads(sys.argv[1])
with Predictor(bundle, backend, engine=EngineOptions(**engine)) as predictor:
    predictor.predict([sys.stdin.buffer.read()])
    print(flush=True)
"""


@dataclass(frozen=True)
class BatchTiming:
    """The speed at one batch size, from preprocessed pixels to the top k.

    Attributes:
        batch_size: Images per batch.
        latency: Of one batch, by the host's clock.
        images_per_second: The throughput when batches are streamed.
        gpu: The GPU's stages as trtexec reports them: upload, compute, download, enqueue, and the sum of the first
            three as latency. None where the backend cannot time them.
        millijoules_per_image: The energy while streaming, on a Jetson with power sensors.
    """

    batch_size: int
    latency: Latency
    images_per_second: float
    gpu: dict[str, Latency] | None
    millijoules_per_image: float | None


@dataclass(frozen=True)
class Benchmark:
    """A bundle's speed and memory on one backend.

    Attributes:
        backend: The backend that ran.
        precision: The bundle's precision.
        conditions: The GPU timing options on which trtexec's defaults differ between versions. Empty on the CPU.
        batches: The speed at each batch size.
        image_size: The width and height of the image file that was timed.
        decode: Decoding that file.
        resize: The rest of its preprocessing.
        image_to_top5: From that file's bytes to the top 5.
        frame_1080p_to_top5: From a decoded 1920 x 1080 frame to the top 5.
        cold_start_seconds: From starting Python to the first prediction, with the engines already built.
        peak_memory_mb: The process's peak resident memory, where the system reports it.
        gpu_memory_mb: How much the device's free memory fell. None on the CPU.
        machine: Where it was measured.
    """

    backend: str
    precision: str
    conditions: dict[str, bool | None]
    batches: tuple[BatchTiming, ...]
    image_size: tuple[int, int]
    decode: Latency
    resize: Latency
    image_to_top5: Latency
    frame_1080p_to_top5: Latency
    cold_start_seconds: float
    peak_memory_mb: float | None
    gpu_memory_mb: float | None
    machine: Machine


def bench(
    bundle: StrPath,
    *,
    backend: str = "auto",
    batch_sizes: Sequence[int] = (1, 8),
    seconds: float = SECONDS,
    image: StrPath | None = None,
    engine: EngineOptions | None = None,
) -> Benchmark:
    """Measure a bundle's latency, throughput, cold start and memory.

    Args:
        bundle: The bundle's folder.
        backend: The backend to run it on.
        batch_sizes: The batch sizes to time.
        seconds: The minimum duration of each measurement.
        image: An image file to time from its bytes, in place of a synthetic 640 x 480 JPEG.
        engine: Options for the GPU backends.

    Returns:
        The measurements, and the machine that they were taken on.

    Raises:
        CzslError: If the request is invalid, a file cannot be read, or the backend cannot run here.
    """
    if not 0 < seconds < math.inf or not batch_sizes or min(batch_sizes) < 1:
        raise CzslError("The seconds and every batch size must be above 0.")
    check_batch_size(max(batch_sizes))
    engine = engine or EngineOptions()
    stored = Bundle.open(bundle)
    pixels = stored.expected().pixels
    frame = np.asarray(Image.fromarray(pixels[0]).resize(FRAME_SIZE))
    image_bytes, image_size = _image_file(image, pixels[0])
    may_use_gpu = backend == "auto" or backend in GPU_BACKENDS
    free_gpu_before = free_gpu_memory_mb(engine.device) if may_use_gpu else None

    with closing(Session.of(stored, backend, engine)) as session:
        backend_name = session.backend.name
        on_gpu = backend_name in GPU_BACKENDS
        batches = tuple(_time_batch(session.backend, pixels, size, seconds) for size in batch_sizes)
        conditions = session.backend.conditions()

        preprocessing = session.preprocessing
        predictor = Predictor.from_session(session)
        decoded = preprocessing.decode(image_bytes)
        decode_latency = measure(lambda: preprocessing.decode(image_bytes), seconds / 3)
        resize_latency = measure(lambda: preprocessing.apply(decoded), seconds / 3)
        file_latency = measure(lambda: predictor.predict([image_bytes]), seconds)
        frame_latency = measure(lambda: predictor.predict([frame]), seconds)

        peak_memory = peak_memory_mb()
        gpu_memory = _gpu_memory_used_mb(free_gpu_before, engine.device) if on_gpu else None

    return Benchmark(
        backend=backend_name,
        precision=as_run_by(stored, backend_name).manifest.precision,
        conditions=conditions,
        batches=batches,
        image_size=image_size,
        decode=decode_latency,
        resize=resize_latency,
        image_to_top5=file_latency,
        frame_1080p_to_top5=frame_latency,
        cold_start_seconds=_cold_start(stored, backend_name, engine, image_bytes),
        peak_memory_mb=peak_memory,
        gpu_memory_mb=gpu_memory,
        machine=Machine.here(engine.device),
    )


def _image_file(image: StrPath | None, fallback_pixels: Array) -> tuple[bytes, tuple[int, int]]:
    """Return the bytes and the (width, height) of `image`, or of a JPEG that is made from `fallback_pixels`."""
    if image is not None:
        size = decode(image).size  # first, for its message if the file cannot be read
        return Path(image).read_bytes(), size
    file = io.BytesIO()
    Image.fromarray(fallback_pixels).resize(_SYNTHETIC_JPEG_SIZE).save(file, "JPEG", quality=90)
    return file.getvalue(), _SYNTHETIC_JPEG_SIZE


def _time_batch(backend: Backend, pixels: Array, batch_size: int, seconds: float) -> BatchTiming:
    batch = pixels[np.arange(batch_size) % len(pixels)]  # repeats the images to fill it
    latency = measure(lambda: backend.infer(batch), seconds)
    with sampling_watts() as watts:
        images_per_second = _throughput(backend, batch, seconds)
    millijoules_per_image = 1000 * float(np.mean(watts)) / images_per_second if watts else None
    gpu_stages = measure_stages(lambda: backend.time_stages(batch), seconds)
    return BatchTiming(batch_size, latency, images_per_second, gpu_stages, millijoules_per_image)


def _throughput(backend: Backend, batch: Array, seconds: float) -> float:
    """Stream one batch over and over, and return the images per second."""
    start = time.perf_counter()

    def batches() -> Iterator[Array]:
        yield from [batch] * MIN_CALLS
        while time.perf_counter() < start + seconds:
            yield batch

    images = sum(len(outputs.scores) for outputs in backend.stream(batches()))
    return images / (time.perf_counter() - start)


def _gpu_memory_used_mb(free_before: float | None, device: int) -> float | None:
    free_now = free_gpu_memory_mb(device)
    if free_before is None or free_now is None:
        return None
    return free_before - free_now


def _cold_start(bundle: Bundle, backend: str, engine: EngineOptions, image_bytes: bytes) -> float:
    """Return the seconds from starting a new Python to its first prediction, with the engines already built."""
    engine_options = asdict(engine) | {"cache": str(engine.cache) if engine.cache else None}
    arguments = json.dumps([str(bundle.folder), backend, engine_options])
    command = python_command(_COLD_START_SCRIPT, arguments)
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        with child.stdin:
            child.stdin.write(image_bytes)
        line = child.stdout.readline()
        seconds = time.perf_counter() - start
    if not line:
        raise CzslError(f"A new process could not start {backend}, and ended with status {child.returncode}.")
    return seconds
