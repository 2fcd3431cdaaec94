"""The commands that measure speed: bench and compare."""

from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_result
from czsl_cli.output.speed import print_benchmark, print_comparison
from czsl_core.limits import MAX_COUNT
from czsl_core.options import EngineOptions


def bench(
    bundle: options.Bundle,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, max=MAX_COUNT, help="May be repeated. Default: 1 and 8.")
    ] = None,
    seconds: options.Seconds = 3.0,
    image: Annotated[Path | None, typer.Option(help="A photo to time, in place of a synthetic one.")] = None,
    backend: options.Backend = "auto",
    *,
    engine: options.Engine,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure latency, throughput and memory."""
    import czsl

    result = czsl.bench(
        bundle,
        backend=backend,
        batch_sizes=batch_size or (1, 8),
        seconds=seconds,
        image=image,
        engine=EngineOptions(**engine),
    )
    print_result(result, print_benchmark, as_json)


def compare(
    run: options.Run,
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Bundles made from the run.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="BASELINE", help="A baseline to leave out. May be repeated.")
    ] = None,
    *,
    seconds: options.Seconds = 3.0,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Time bundles against PyTorch, a plain ONNX export, OpenVINO and transformers, on the CPU at batch 1."""
    import czsl

    result = czsl.compare(run, bundles, skip=skip or (), seconds=seconds)
    print_result(result, print_comparison, as_json)
