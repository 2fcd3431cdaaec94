"""The commands that search for the fastest bundle: optimize and pick."""

from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_result
from czsl_cli.output.optimization import print_optimization
from czsl_core.errors import CzslError

_AUC_HELP = "The largest allowed drop in validation AUC, in the bundle's world."
RecallDrops = Annotated[
    list[str] | None,
    typer.Option(metavar="STATE=POINTS", help="The largest allowed drop in a state's recall. May be repeated."),
]
Confidence = Annotated[
    float | None, typer.Option(help="Require the AUC budget to hold at this confidence level, such as 0.9.")
]
MinAgreement = Annotated[
    float | None,
    typer.Option(metavar="SHARE", help="How often the top pair must be the run's. The budget if there are no labels."),
]


def optimize(
    run: options.Run,
    data: options.DataOrPhotos,
    out: options.BundleOut,
    max_auc_drop: Annotated[float, typer.Option(metavar="POINTS", help=_AUC_HELP)] = 1.0,
    max_recall_drop: RecallDrops = None,
    confidence: Confidence = None,
    min_agreement: MinAgreement = None,
    backend: Annotated[str, typer.Option(help="onnx-cpu, onnx-cuda, tensorrt or tensorrt-rtx.")] = "onnx-cpu",
    minutes: Annotated[float, typer.Option(help="Time limit. A candidate that would overrun is skipped.")] = 30.0,
    student: Annotated[
        list[str] | None,
        typer.Option(help="A distilled run or a backbone to try. May be repeated. Default: DINOv2-small and small."),
    ] = None,
    keep_tower: Annotated[
        bool, typer.Option("--keep-tower", help="Keep the run's backbone, and distill no student.")
    ] = False,
    unlabelled: options.Unlabelled = None,
    world: options.BundleWorld = options.World.open,
    feasible: options.Feasible = False,
    pairs: options.Pairs = None,
    background: options.Background = None,
    unseen_share: options.UnseenShare = None,
    bias: options.Bias = None,
    recall: options.Recall = None,
    candidates: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep every candidate here.")] = None,
    seconds: options.Seconds = 1.5,
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest bundle within an accuracy budget, and write it."""
    import czsl

    if keep_tower and student:
        raise CzslError("--keep-tower rules out --student. Give one of them.")
    students = student or None  # None asks for the default student
    if keep_tower:
        students = []
    result = czsl.optimize(
        run,
        data,
        out,
        max_auc_drop=max_auc_drop,
        max_recall_drop=_parse_recall_drops(max_recall_drop),
        confidence=confidence,
        min_agreement=min_agreement,
        backend=backend,
        minutes=minutes,
        students=students,
        unlabelled=unlabelled or (),
        world=world.value,
        feasible=feasible,
        pairs=pairs,
        background=background,
        unseen_share=unseen_share,
        bias=bias,
        recall=options.recalls(recall),
        candidates=candidates,
        seconds=seconds,
        engine=options.engine(engine_cache, max_batch),
        force=force,
    )
    print_result(result, print_optimization, as_json)


def pick(
    candidates: Annotated[Path, typer.Argument(metavar="CANDIDATES", help="A folder that optimize wrote.")],
    data: options.DataOrPhotos,
    out: options.BundleOut,
    max_auc_drop: Annotated[float | None, typer.Option(metavar="POINTS", help=_AUC_HELP)] = None,
    max_recall_drop: RecallDrops = None,
    confidence: Confidence = None,
    min_agreement: MinAgreement = None,
    backend: Annotated[str | None, typer.Option(help="Default: the backend that they were made for.")] = None,
    seconds: options.Seconds = 1.5,
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    force: options.Force = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure optimize's candidates on this device, and write the fastest within the accuracy budget."""
    import czsl

    result = czsl.pick(
        candidates,
        data,
        out,
        max_auc_drop=max_auc_drop,
        max_recall_drop=_parse_recall_drops(max_recall_drop),
        confidence=confidence,
        min_agreement=min_agreement,
        backend=backend,
        seconds=seconds,
        engine=options.engine(engine_cache, max_batch),
        force=force,
    )
    print_result(result, print_optimization, as_json)


def _parse_recall_drops(assignments: list[str] | None) -> dict[str, float]:
    return options.by_state(assignments, "--max-recall-drop is written STATE=POINTS, as in rotten=2")
