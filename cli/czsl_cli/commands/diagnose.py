"""The commands that check or describe a model or a machine: verify, inspect and doctor."""

from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_result
from czsl_cli.output.diagnostics import print_doctor_report, print_verification
from czsl_cli.output.model_info import print_model_info
from czsl_core.options import EngineOptions


def verify(
    bundle: options.Bundle,
    run: Annotated[Path | None, typer.Option(help="Also measure parity with this run.")] = None,
    data: Annotated[Path | None, typer.Option(help="The photos to measure parity on.")] = None,
    split: options.Split = "test",
    backend: options.Backend = "auto",
    *,
    engine: options.Engine,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Check a bundle's files and outputs on this machine and, given its run, measure parity."""
    import czsl

    result = czsl.verify(bundle, run=run, data=data, split=split, backend=backend, engine=EngineOptions(**engine))
    print_result(result, print_verification, as_json)
    raise typer.Exit(0 if result.passed else 1)


def inspect(
    model: options.Model,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Let later commands execute the code of this run's custom method.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show what a run or a bundle contains."""
    import czsl

    if trust_code:
        czsl.trust(model)
    print_result(czsl.describe(model), print_model_info, as_json)


def doctor(
    bundle: Annotated[Path | None, typer.Argument(metavar="[BUNDLE]", help="Also run this on each backend.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also time each backend, and save the results as JSON.")
    ] = None,
    seconds: options.Seconds = 3.0,
    force: options.Force = False,
    *,
    engine: options.Engine,
    as_json: options.Json = False,
) -> None:
    """Show what is installed, which backends work, and how to fix the others."""
    import czsl

    result = czsl.doctor(bundle, engine=EngineOptions(**engine), out=out, seconds=seconds, force=force)
    print_result(result, print_doctor_report, as_json)
    raise typer.Exit(0 if any(backend.works for backend in result.backends) else 1)
