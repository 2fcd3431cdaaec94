"""The commands that measure speed: bench, compare and gpu-check."""

from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_result
from czsl_cli.output.speed import print_benchmark, print_comparison, print_gpu_check
from czsl_core.limits import MAX_COUNT


def bench(
    bundle: options.Bundle,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, max=MAX_COUNT, help="May be repeated. Default: 1 and 8.")
    ] = None,
    seconds: options.Seconds = 3.0,
    image: Annotated[Path | None, typer.Option(help="A photo to time, in place of a synthetic one.")] = None,
    run: Annotated[Path | None, typer.Option(help="Compare with this run and its bare image encoder.")] = None,
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    threads: options.Threads = None,
    trust_code: options.TrustCode = False,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput and memory."""
    import czsl_benchmarks

    result = czsl_benchmarks.bench(
        bundle,
        backend=backend,
        batch_sizes=batch_size or (1, 8),
        seconds=seconds,
        image=image,
        run=run,
        engine=options.engine(engine_cache, max_batch),
        trust_code=trust_code,
    )
    print_result(result, print_benchmark, as_json)


def compare(
    run: options.Run,
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Bundles made from the run.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="BASELINE", help="A baseline to leave out. May be repeated.")
    ] = None,
    seconds: options.Seconds = 3.0,
    threads: options.Threads = None,
    trust_code: options.TrustCode = False,
    as_json: options.Json = False,
) -> None:
    """Time bundles against PyTorch, a plain ONNX export, OpenVINO and transformers, on the CPU at batch 1."""
    import czsl_benchmarks

    result = czsl_benchmarks.compare(run, bundles, skip=skip or (), seconds=seconds, trust_code=trust_code)
    print_result(result, print_comparison, as_json)


def gpu_check(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")] = Path("benchmarks/results"),
    architecture: Annotated[str, typer.Option(help="The open_clip ViT to time.")] = "ViT-B-16-quickgelu",
    seconds: options.Seconds = 3.0,
    as_json: options.Json = False,
) -> None:
    """Measure parity and latency on this GPU, against PyTorch and a plain ONNX export. Needs no download."""
    from czsl_benchmarks.speed.gpu_check import run_gpu_check

    result = run_gpu_check(out, architecture, seconds)
    print_result(result, print_gpu_check, as_json)
    raise typer.Exit(0 if result.passed else 1)
