"""Prints the results of `bench`, `compare` and `gpu-check`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_cli.output.diagnostics import print_machine
from czsl_core.formatting import percent

if TYPE_CHECKING:
    from czsl_benchmarks.speed.compare import Comparison
    from czsl_benchmarks.speed.gpu_check import GpuCheck, GpuVariant
    from czsl_benchmarks.speed.latency import Benchmark
    from czsl_runtime.timing import Latency

_STATISTICS = ("min", "mean", "median", "p90", "p95", "p99", "max")
_SPEED_UP_GOAL = 3.0
_OVERHEAD_GOAL = 1.05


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
    if result.comparison:
        _print_against_run(result.comparison)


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
    _print_reasons("Not available", result.unavailable)


def print_gpu_check(result: GpuCheck) -> None:
    """Print the GPU baselines, each backend and precision against the speed goals, and what failed."""
    print_machine(result.machine)
    header = (
        f"{result.architecture}, batch 1",
        "Median ms",
        "Top-1 agreement (%)",
        f"Speed-up over eager (goal {_SPEED_UP_GOAL:g})",
        f"Compute over plain engine (goal {_OVERHEAD_GOAL:g})",
    )
    baseline_rows = [[name, f"{latency.median:.2f}", "", "", ""] for name, latency in result.baselines.items()]
    variant_rows = [_gpu_variant_row(variant) for variant in result.variants]
    print_table(header, baseline_rows + variant_rows)
    _print_reasons("Not available", result.unavailable)
    _print_reasons("FAILED", result.errors)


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


def _print_against_run(latencies: dict[str, Latency]) -> None:
    encoder_ms = latencies["bare_tower"].median
    model_ms = latencies["pixels_to_top_k"].median
    overhead = 100 * (model_ms / encoder_ms - 1)
    print(f"Heads and scorer add {overhead:.1f}% to the bare image encoder ({model_ms:.2f} and {encoder_ms:.2f} ms)")

    bundle_ms = latencies["image_to_top5"].median
    eager_ms = latencies["eager_image_to_top5"].median
    speed_up = eager_ms / bundle_ms
    print(f"File to top 5: {speed_up:.2f} times as fast as eager PyTorch ({bundle_ms:.2f} and {eager_ms:.2f} ms)")


def _gpu_variant_row(variant: GpuVariant) -> list[str]:
    parity = variant.verification.parity
    speed_up = variant.speed_up_over_eager
    overhead = variant.compute_over_plain_engine
    return [
        f"{variant.backend} {variant.precision}",
        f"{variant.benchmark.batches[0].latency.median:.2f}",
        percent(parity.top1_agreement if parity else None),
        _format_goal(speed_up, met=speed_up >= _SPEED_UP_GOAL) if speed_up else "",
        _format_goal(overhead, met=overhead <= _OVERHEAD_GOAL) if overhead else "",
    ]


def _format_goal(ratio: float, met: bool) -> str:
    return f"{ratio:.2f}, {'met' if met else 'missed'}"


def _print_reasons(heading: str, reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        print(f"{heading}: {name}. {reason}")
