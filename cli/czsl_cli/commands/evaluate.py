"""The commands that measure accuracy: evaluate and report."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from czsl_cli import options
from czsl_cli.flag_groups import Group
from czsl_cli.output import print_json
from czsl_cli.output.accuracy import print_evaluation
from czsl_core.options import Deployment, EngineOptions


def evaluate(
    model: options.Model,
    data: options.Data,
    split: options.Split = "test",
    world: Annotated[
        options.World,
        typer.Option(help="For the papers' metrics. closed: the training pairs and the split's. open: all pairs."),
    ] = options.World.closed,
    min_confidence: Annotated[
        list[float] | None, typer.Option(help="A confidence threshold to report on. May be repeated.")
    ] = None,
    irrelevant: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Photos that show none of the pairs, and should be unsure.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="OLD", help="A run or a bundle to compare with. Exit with 1 if MODEL is worse."),
    ] = None,
    stress: Annotated[bool, typer.Option("--stress", help="Also measure under bad light, blur and noise.")] = False,
    *,
    reading: options.Reading,
    deployment: Annotated[dict[str, Any], Group(Deployment, "Options", only=("decide", "feasible"))],
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine: options.Engine,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy on seen and unseen pairs."""
    import czsl

    result = czsl.evaluate(
        model,
        data,
        split=split,
        world=world.value,
        min_confidences=min_confidence or (),
        irrelevant=irrelevant,
        against=against,
        stress=stress,
        backend=backend,
        batch_size=batch_size,
        engine=EngineOptions(**engine),
        **deployment,
        **reading,
    )
    if as_json:
        fields = asdict(result)
        top1_metrics = fields.pop("metrics")
        print_json({**top1_metrics, **fields})
    else:
        print_evaluation(result)
    if result.against and result.against.is_worse:
        raise typer.Exit(1)


def report(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
    run: Annotated[Path | None, typer.Option(help="A bundle's run, for parity, experts and attention.")] = None,
    split: options.Split = "test",
    against: Annotated[Path | None, typer.Option(metavar="OLD", help="A run or a bundle to show beside it.")] = None,
    min_confidence: options.MinConfidence = 0.0,
    *,
    deciding: options.Deciding,
    seconds: options.Seconds = 3.0,
    backend: options.Backend = "auto",
    engine: options.Engine,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Write an HTML report on a model's accuracy, mistakes, parity and latency."""
    import czsl

    czsl.report(
        model,
        data,
        out,
        run=run,
        split=split,
        backend=backend,
        seconds=seconds,
        engine=EngineOptions(**engine),
        force=force,
        against=against,
        min_confidence=min_confidence,
        **deciding,
    )
    if as_json:
        print_json({"report": out})
    else:
        print(f"Wrote {out}. It contains thumbnails of some of the photos.")
