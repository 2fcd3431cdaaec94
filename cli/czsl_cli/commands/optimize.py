"""The commands that find the fastest bundle, and compare it with other tools."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_json, print_table
from czsl_cli.output.tables import print_machine
from czsl_core.errors import CzslError
from czsl_core.formatting import percent

if TYPE_CHECKING:
    from czsl_export.search.select import Optimization

_AUC_HELP = "The closed-world AUC that may be lost on validation."
RecallDrops = Annotated[
    list[str] | None, typer.Option(metavar="STATE=POINTS", help="The recall a state may lose. May be repeated.")
]
Confidence = Annotated[float | None, typer.Option(help="Keep to the AUC's budget this surely, such as 0.9.")]


def optimize(
    run: options.Run,
    data: options.Data,
    out: options.BundleOut,
    max_auc_drop: Annotated[float, typer.Option(metavar="POINTS", help=_AUC_HELP)] = 1.0,
    max_recall_drop: RecallDrops = None,
    confidence: Confidence = None,
    backend: Annotated[str, typer.Option(help="onnx-cpu, onnx-cuda, tensorrt or tensorrt-rtx.")] = "onnx-cpu",
    minutes: Annotated[float, typer.Option(help="Start no candidate that would end after this.")] = 30.0,
    student: Annotated[
        list[str] | None, typer.Option(help="A distilled run or a backbone to try. May be repeated. Default: small.")
    ] = None,
    keep_tower: Annotated[bool, typer.Option("--keep-tower", help="Try no student.")] = False,
    unlabelled: options.Unlabelled = None,
    world: options.BundleWorld = options.World.open,
    feasible: options.Feasible = False,
    candidates: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep every candidate here.")] = None,
    seconds: options.Seconds = 1.5,
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write the fastest bundle within an accuracy budget."""
    import czsl_export

    if keep_tower and student:
        raise CzslError("--keep-tower rules out --student. Give one of them.")
    result = czsl_export.optimize(
        run,
        data,
        out,
        max_auc_drop=max_auc_drop,
        max_recall_drop=_recall_drops(max_recall_drop),
        confidence=confidence,
        backend=backend,
        minutes=minutes,
        students=[] if keep_tower else student or None,
        unlabelled=unlabelled or (),
        world=world.value,
        feasible=feasible,
        candidates=candidates,
        seconds=seconds,
        engine=options.engine(engine_cache, max_batch),
        force=force,
    )
    (print_json if as_json else _print_optimization)(result)


def pick(
    candidates: Annotated[Path, typer.Argument(metavar="CANDIDATES", help="A folder that optimize wrote.")],
    data: options.Data,
    out: options.BundleOut,
    max_auc_drop: Annotated[float | None, typer.Option(metavar="POINTS", help=_AUC_HELP)] = None,
    max_recall_drop: RecallDrops = None,
    confidence: Confidence = None,
    backend: Annotated[str | None, typer.Option(help="Default: the one they were made for.")] = None,
    seconds: options.Seconds = 1.5,
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Time and score optimize's candidates on this device, and write the fastest within its budget."""
    import czsl_benchmarks

    result = czsl_benchmarks.pick(
        candidates,
        data,
        out,
        max_auc_drop=max_auc_drop,
        max_recall_drop=_recall_drops(max_recall_drop),
        confidence=confidence,
        backend=backend,
        seconds=seconds,
        engine=options.engine(engine_cache, max_batch),
        force=force,
    )
    (print_json if as_json else _print_optimization)(result)


def compare(
    run: options.Run,
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Bundles made from the run.")],
    skip: Annotated[list[str] | None, typer.Option(metavar="PEER", help="Leave a peer out. May be repeated.")] = None,
    seconds: options.Seconds = 3.0,
    as_json: options.Json = False,
) -> None:
    """Time bundles in turns with PyTorch, a plain ONNX export and OpenVINO, on the CPU at batch 1."""
    import czsl_benchmarks

    result = czsl_benchmarks.compare(run, bundles, skip=skip or (), seconds=seconds)
    if as_json:
        print_json(result)
        return
    print_machine(result.machine)
    rows = [
        (row.name, f"{row.latency.median:.2f}", f"{row.latency.p95:.2f}", f"{row.speed_up:.2f}", f"{row.error:.1e}")
        for row in result.rows
    ]
    print_table(("Pixels to the top k", "Median ms", "p95", "Times the plain export", "Query error"), rows)
    for name, reason in result.unavailable.items():
        print(f"Not available: {name}. {reason}")


def _recall_drops(assignments: list[str] | None) -> dict[str, float]:
    drops = {}
    for assignment in assignments or ():
        state, _, points = assignment.rpartition("=")
        try:
            drops[state] = float(points if state else "")
        except ValueError:
            raise CzslError(f"--max-recall-drop is written STATE=POINTS, as in rotten=2, not '{assignment}'.") from None
    return drops


def _print_optimization(result: Optimization) -> None:
    rows = [
        (
            *(trial.name, f"{trial.milliseconds:.2f}", f"{trial.speed_up:.2f}", f"{trial.megabytes:.1f}"),
            *(percent(trial.auc, 2), percent(trial.drop.value, 2)),
            *(f"{percent(trial.drop.low)} to {percent(trial.drop.high)}", percent(trial.guarded_drop, 2)),
            *(percent(drop) for drop in trial.recall_drop.values()),
            "chosen" if trial.name == result.chosen else trial.refused or "",
        )
        for trial in sorted(result.trials, key=lambda trial: trial.speed_up)
    ]
    if rows:
        recalls = [f"Recall drop, {state}" for state in result.budget.max_recall_drop]
        header = (
            f"On {result.backend}",
            "ms",
            "Speed-up",
            "MB",
            "AUC",
            "AucDrop",
            "95% interval",
            "Guarded",
            *recalls,
            "",
        )
        print_table(header, rows)
    for name, reason in result.untried.items():
        print(f"Not measured: {name}. {reason}")
    if result.bundle is None:
        print(f"Wrote {result.candidates}. Copy it and the validation photos to the device, and run there:")
        print(f"  czsl-export pick {result.candidates} DATA --out BUNDLE")
        return
    chosen = next(trial for trial in result.trials if trial.name == result.chosen)
    print(f"Wrote {result.bundle}: {chosen.name}. The plot is {result.bundle / 'front.svg'}.")
    if 100 * chosen.drop.high > result.budget.max_auc_drop:
        print(
            f"These validation photos cannot rule out a drop of {percent(chosen.drop.high)} points. "
            "--confidence 0.9 chooses more warily, and verify --run --data measures it on test."
        )
