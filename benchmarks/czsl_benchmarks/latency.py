"""A bundle's latency, throughput and memory."""

import io
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from czsl_benchmarks.machine import Machine, peak_memory_mb
from czsl_benchmarks.timing import SECONDS, Latency, measure
from czsl_core.errors import CzslError, require_training
from czsl_core.files import StrPath
from czsl_core.images import decode
from czsl_core.vocabulary import Array
from czsl_runtime.bundle import Bundle
from czsl_runtime.predictor import LoadedModel, predictor_for
from czsl_train.run import Run


@dataclass(frozen=True)
class BatchTiming:
    """From framed pixels to the top k."""

    batch_size: int
    latency: Latency
    images_per_second: float


@dataclass(frozen=True)
class Benchmark:
    backend: str
    precision: str
    batches: tuple[BatchTiming, ...]
    image_size: tuple[int, int]
    image_to_top5: Latency
    peak_memory_mb: float | None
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
) -> Benchmark:
    """`image` is timed from its bytes, in place of a synthetic JPEG. `run` adds baselines at batch 1."""
    if seconds <= 0 or not batch_sizes or min(batch_sizes) < 1:
        raise CzslError("The seconds and every batch size must be above 0.")
    if run is not None:
        require_training()
    stored, source = Bundle.open(bundle), None if run is None else Run.open(run)
    pixels = stored.expected().pixels
    size = (640, 480) if image is None else decode(image).size
    encoded = _jpeg(pixels[0], size) if image is None else Path(image).read_bytes()
    with closing(LoadedModel.of(stored, backend)) as model:
        batches = tuple(_time_batch(model, pixels, size, seconds) for size in batch_sizes)
        predictor = predictor_for(model)
        image_to_top5 = measure(lambda: predictor.predict([encoded]), seconds)
        memory, comparison = peak_memory_mb(), None
        if source is not None:
            from czsl_benchmarks.baselines import compare

            comparison = compare(stored, model, source, encoded, seconds)
    return Benchmark(
        model.backend.name,
        stored.manifest.precision,
        batches,
        size,
        image_to_top5,
        memory,
        comparison,
        Machine.here(),
    )


def _time_batch(model: LoadedModel, pixels: Array, size: int, seconds: float) -> BatchTiming:
    frames = pixels[np.arange(size) % len(pixels)]
    latency = measure(lambda: model.backend.infer(frames), seconds)
    return BatchTiming(size, latency, 1000 * size / latency.mean)


def _jpeg(pixels: Array, size: tuple[int, int]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size).save(file, "JPEG", quality=90)
    return file.getvalue()
