"""Prints the results of `bench` and `compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_cli.output.diagnostics import print_machine

if TYPE_CHECKING:
    from czsl_benchmarks.speed.compare import Comparison
    from czsl_benchmarks.speed.latency import Benchmark
    from czsl_runtime.timing import Latency

_STATISTICS = ("min", "mean", "median", "p90", "p95", "p99", "max")


def print_benchmark(result: Benchmark) -> None:
    """Print a bundle's latencies, throughput, cold start and memory."""
    print_machine(result.machine)
    words = {True: "on", False: "off", None: "unknown"}
    conditions = "".join(f", {name.replace('_', ' ')} {words[value]}" for name, value in result.conditions.items())
    print(f"{result.precision} on {result.backend}{conditions}")

    rows = []
    for name, latency in _latencies_by_stage(result).items():
        milliseconds = [f"{getattr(latency, statistic):.2f}" for statistic in _STATISTICS]
        rows.append((name, *milliseconds))
    print_table(("Latency (ms)", *_STATISTICS), rows)

    for batch in result.batches:
        energy = f", {batch.millijoules_per_image:.1f} mJ each" if batch.millijoules_per_image else ""
        print(f"Throughput at batch {batch.batch_size}: {batch.images_per_second:.1f} images/s{energy}")
    print(f"Cold start: {result.cold_start_seconds:.2f} s")
    if result.peak_memory_mb is not None:
        print(f"Peak memory: {result.peak_memory_mb:.0f} MB")
    if result.gpu_memory_mb is not None:
        print(f"GPU memory: {result.gpu_memory_mb:.0f} MB")


def print_comparison(result: Comparison) -> None:
    """Print the latency of each baseline and bundle."""
    print_machine(result.machine)
    rows = []
    image_rows = []
    for row in result.rows:
        error = "" if row.error is None else f"{row.error:.1e}"
        rows.append((row.name, f"{row.latency.median:.2f}", f"{row.latency.p95:.2f}", f"{row.speed_up:.2f}", error))
        figures = (row.frame_latency.median, row.frame_speed_up, row.jpeg_latency.median, row.jpeg_speed_up)
        image_rows.append((row.name, *(f"{figure:.2f}" for figure in figures)))
    print_table(("Pixels to top k", "Median ms", "p95", "Speed-up over onnx", "Query error"), rows)
    print_table(("1080p to top k", "From a frame, ms", "Speed-up", "From a JPEG, ms", "Speed-up"), image_rows)
    for name, reason in result.unavailable.items():
        print(f"Not available: {name}. {reason}")


def _latencies_by_stage(result: Benchmark) -> dict[str, Latency]:
    latencies = {}
    for batch in result.batches:
        latencies[f"Batch {batch.batch_size}, pixels to top k"] = batch.latency
        for stage, latency in (batch.gpu or {}).items():
            latencies[f"Batch {batch.batch_size}, GPU {stage}"] = latency
    width, height = result.image_size
    latencies[f"Decode {width} x {height}"] = result.decode
    latencies[f"Resize {width} x {height}"] = result.resize
    latencies["File to top 5"] = result.image_to_top5
    latencies["1080p frame to top 5"] = result.frame_1080p_to_top5
    return latencies
