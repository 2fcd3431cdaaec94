"""The commands that measure and describe."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_json, tables


def evaluate(
    model: options.Model,
    data: options.Data,
    split: options.Split = "test",
    world: Annotated[
        options.World,
        typer.Option(help="The training pairs and the split's, or every state with every object."),
    ] = options.World.closed,
    feasible: options.Feasible = False,
    min_confidence: Annotated[
        list[float] | None, typer.Option(help="Count the unsure answers at this confidence. May be repeated.")
    ] = None,
    irrelevant: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Photos of none of the pairs, which should be unsure.")
    ] = None,
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy on seen and unseen pairs."""
    import czsl_benchmarks

    result = czsl_benchmarks.evaluate(
        model,
        data,
        split=split,
        world=world.value,
        feasible=feasible,
        min_confidences=min_confidence or (),
        irrelevant=irrelevant,
        backend=backend,
        batch_size=batch_size,
        engine=options.engine(engine_cache, max_batch),
    )
    if as_json:
        fields = asdict(result)
        print_json({**fields.pop("metrics"), **fields})
    else:
        tables.print_evaluation(result)


def report(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    run: Annotated[Path | None, typer.Option(help="A bundle's run, for parity, experts and attention.")] = None,
    split: options.Split = "test",
    seconds: options.Seconds = 3.0,
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page on a model's accuracy, mistakes, parity and latency."""
    import czsl_benchmarks

    engine = options.engine(engine_cache, max_batch)
    czsl_benchmarks.report(
        model, data, out, run=run, split=split, backend=backend, seconds=seconds, engine=engine, force=force
    )
    if as_json:
        print_json({"report": out})
    else:
        print(f"Wrote {out}. It holds small copies of some of the photos.")


def verify(
    bundle: options.Bundle,
    run: Annotated[Path | None, typer.Option(help="Also measure parity with this run.")] = None,
    data: Annotated[Path | None, typer.Option(help="The photos to measure parity on.")] = None,
    split: options.Split = "test",
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    as_json: options.Json = False,
) -> None:
    """Check a bundle on this machine and, given its run, measure parity."""
    import czsl_benchmarks

    result = czsl_benchmarks.verify(
        bundle, run=run, data=data, split=split, backend=backend, engine=options.engine(engine_cache, max_batch)
    )
    if as_json:
        print_json(result)
    else:
        tables.print_verification(result)
    raise typer.Exit(0 if result.passed else 1)


def bench(
    bundle: options.Bundle,
    batch_size: Annotated[list[int] | None, typer.Option(min=1, help="May be repeated. Default: 1 and 8.")] = None,
    seconds: options.Seconds = 3.0,
    image: Annotated[Path | None, typer.Option(help="A photo to time, in place of a synthetic one.")] = None,
    run: Annotated[Path | None, typer.Option(help="Compare with this run and its bare tower.")] = None,
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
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
    )
    if as_json:
        print_json(result)
    else:
        tables.print_benchmark(result)


def inspect(model: options.Model, as_json: options.Json = False) -> None:
    """Say what a run or a bundle holds."""
    from czsl_benchmarks import describe

    (print_json if as_json else tables.print_model_info)(describe(model))


def doctor(
    bundle: Annotated[Path | None, typer.Argument(metavar="[BUNDLE]", help="Also run this on each backend.")] = None,
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    as_json: options.Json = False,
) -> None:
    """Say what is installed, which backends work, and how to fix the others."""
    import czsl_benchmarks

    result = czsl_benchmarks.doctor(bundle, engine=options.engine(engine_cache, max_batch))
    (print_json if as_json else tables.print_doctor_report)(result)
    raise typer.Exit(0 if any(backend.works for backend in result.backends) else 1)


def gpu_check(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the results.")] = Path("benchmarks/results"),
    architecture: Annotated[str, typer.Option(help="The open_clip ViT to time.")] = "ViT-B-16-quickgelu",
    seconds: options.Seconds = 3.0,
    as_json: options.Json = False,
) -> None:
    """Measure parity and latency on this GPU, beside PyTorch and a plain export. Needs no download."""
    from czsl_benchmarks.speed.gpu_check import run_gpu_check
    from czsl_cli.output.gpu_check import print_gpu_check

    result = run_gpu_check(out, architecture, seconds)
    (print_json if as_json else print_gpu_check)(result)
    raise typer.Exit(0 if result.passed else 1)
