"""The commands that search for the fastest bundle: optimize and pick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from czsl_cli import options
from czsl_cli.flag_groups import Group
from czsl_cli.output import print_result
from czsl_cli.output.optimization import print_optimization
from czsl_core.options import Budget, EngineOptions

_BUDGET = "The accuracy budget"
_BACKEND_HELP = "onnx-cpu, onnx-cuda, tensorrt or tensorrt-rtx. Default: onnx-cpu, with an fp16 encoder for GPUs."


def optimize(
    run: options.Run,
    data: options.DataOrPhotos,
    out: options.BundleOut,
    backend: Annotated[
        str | None,
        typer.Option(help=_BACKEND_HELP),
    ] = None,
    minutes: Annotated[float, typer.Option(help="Time limit. A candidate that would overrun is skipped.")] = 30.0,
    unlabelled: options.Unlabelled = None,
    *,
    budget: Annotated[dict[str, Any], Group(Budget, _BUDGET)],
    deployment: options.DeploymentFlags,
    student: Annotated[
        list[str] | None, typer.Option(help="A distilled run or another backbone to try too. May be repeated.")
    ] = None,
    candidates: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep every candidate here.")] = None,
    seconds: options.Seconds = 1.5,
    engine: options.Engine,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest bundle within an accuracy budget, and write it."""
    import czsl

    result = czsl.optimize(
        run,
        data,
        out,
        backend=backend,
        minutes=minutes,
        students=student,
        unlabelled=unlabelled or (),
        candidates=candidates,
        seconds=seconds,
        engine=EngineOptions(**engine),
        force=force,
        **budget,
        **deployment,
    )
    print_result(result, print_optimization, as_json)


def pick(
    candidates: Annotated[Path, typer.Argument(metavar="CANDIDATES", help="A folder that optimize wrote.")],
    data: options.DataOrPhotos,
    out: options.BundleOut,
    *,
    budget: Annotated[dict[str, Any], Group(Budget, f"{_BUDGET}, if not optimize's", shows_defaults=False)],
    backend: Annotated[str | None, typer.Option(help="Default: the backend that they were made for.")] = None,
    seconds: options.Seconds = 1.5,
    engine: options.Engine,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure optimize's candidates on this device, and write the fastest within the accuracy budget."""
    import czsl

    result = czsl.pick(
        candidates, data, out, backend=backend, seconds=seconds, engine=EngineOptions(**engine), force=force, **budget
    )
    print_result(result, print_optimization, as_json)
