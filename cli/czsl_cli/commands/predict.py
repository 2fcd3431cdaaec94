"""The commands that answer: predict, on images, videos and cameras, and serve, over HTTP."""

import contextlib
import os
import signal
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from czsl_cli import options
from czsl_core.errors import CzslError, ImageError
from czsl_core.limits import DEFAULT_COLLECT_MB, MAX_COUNT
from czsl_core.log import log
from czsl_core.options import EngineOptions

if TYPE_CHECKING:
    from czsl_runtime import Predictor

_INPUTS_HELP = "Images, folders, globs, videos, - for a list on standard input, or camera:0, /dev/video0 or rtsp://..."
_OBJECTS = "An answer for each object"
TopK = Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="Pairs to predict for each image.")]
Roi = Annotated[
    str | None, typer.Option(metavar="L,T,R,B", help="Look only here, in pixels.", rich_help_panel=_OBJECTS)
]
Find = Annotated[
    Path | None,
    typer.Option(metavar="EMPTY", help="Find what differs from this photo of the scene.", rich_help_panel=_OBJECTS),
]
Collect = Annotated[Path | None, typer.Option(metavar="DIR", help="Save unsure images or crops here, to label.")]
CollectMb = Annotated[float, typer.Option(min=0, metavar="MB", help="The most that --collect's folder may hold.")]


def predict(
    model: options.Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUTS_HELP)],
    top_k: TopK = 5,
    min_confidence: options.MinConfidence = 0.0,
    pairs: Annotated[Path | None, typer.Option(metavar="FILE", help="Allow only this CSV's state,object.")] = None,
    state: Annotated[list[str] | None, typer.Option(help="Allow only this state. May be repeated.")] = None,
    obj: Annotated[list[str] | None, typer.Option("--object", help="Allow only this object. May be repeated.")] = None,
    every: Annotated[
        int, typer.Option(min=1, max=MAX_COUNT, metavar="N", help="Take one frame in N of a video file.")
    ] = 1,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_COUNT, metavar="N", help="Stop after N images or frames.")
    ] = None,
    roi: Roi = None,
    find: Find = None,
    boxes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A detector's JSON, CSV or YOLO labels.", rich_help_panel=_OBJECTS),
    ] = None,
    count: Annotated[
        bool, typer.Option("--count", help="Follow them, answer once for each, and total.", rich_help_panel=_OBJECTS)
    ] = False,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Save annotated images here.")] = None,
    collect: Collect = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row of CSV for each predicted pair.")] = False,
    as_json: options.Json = False,
    *,
    deciding: options.Deciding,
    collect_mb: CollectMb = DEFAULT_COLLECT_MB,
    bit_depth: options.BitDepth = None,
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine: options.Engine,
    threads: options.Threads = None,
) -> None:
    """Predict the state and the object in each image or frame, or of each object in them."""
    from czsl_cli.output.annotated import prepare_folder, save_annotated
    from czsl_cli.output.predictions import start_printing
    from czsl_cli.output.totals import Totals
    from czsl_core.data.csv_reader import read_pairs
    from czsl_runtime.media.collecting import Collector

    if as_csv and as_json:
        raise CzslError("Choose one of --csv and --json.")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # its messages show a pipeline's password
    allowed_pairs = None if pairs is None else read_pairs(pairs).listed["test"]
    objects: dict[str, Any] = {"roi": _parse_roi(roi), "find": find, "boxes": boxes, "count": count}

    any_unreadable = False
    copies: Counter[str] = Counter()
    totals = Totals()
    with contextlib.ExitStack() as stack:
        predictor = _open_predictor(model, backend, engine=EngineOptions(**engine), bit_depth=bit_depth, **deciding)
        stack.enter_context(predictor).restrict(pairs=allowed_pairs, states=state or None, objects=obj or None)
        frames = predictor.scan_frames(
            inputs, top_k, batch_size, every=every, min_confidence=min_confidence, limit=limit, **objects
        )
        stack.enter_context(contextlib.closing(frames))
        collector = None if collect is None else Collector(collect, collect_mb, inputs, bit_depth)
        if save is not None:
            prepare_folder(save, inputs)
        print_prediction = start_printing(as_csv, as_json)
        if count:
            # A supervisor's stop is taken as Ctrl-C, so that the count is not lost.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            stack.push(lambda _, error, __: None if isinstance(error, Exception) else totals.print(as_csv, as_json))
        for frame, answers in frames:
            if isinstance(answers, ImageError):
                any_unreadable = True
                print_prediction(frame, answers, None)
                continue
            if not answers and frame.index is None:
                log.info("%s has no object", frame.source)
            saved = save_annotated(save, frame, answers, copies) if save and answers else None
            if collector:
                collector.add(frame, answers)
            for answer in answers:
                totals.add(answer)
                print_prediction(frame, answer, saved)
    raise typer.Exit(1 if any_unreadable else 0)


def serve(
    bundle: options.Bundle,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token in CZSL_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    top_k: TopK = 5,
    min_confidence: options.MinConfidence = 0.0,
    roi: Roi = None,
    find: Find = None,
    collect: Collect = None,
    *,
    deciding: options.Deciding,
    collect_mb: CollectMb = DEFAULT_COLLECT_MB,
    bit_depth: options.BitDepth = None,
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine: options.Engine,
    threads: options.Threads = None,
) -> None:
    """Answer over HTTP, and take up the bundle whenever it is replaced."""
    from czsl_runtime import server

    answers = {"top_k": top_k, "min_confidence": min_confidence, "roi": _parse_roi(roi), "find": find, **deciding}
    model = {"backend": backend, "engine": EngineOptions(**engine), "bit_depth": bit_depth, "batch_size": batch_size}
    server.serve(bundle, host, port, collect=collect, collect_mb=collect_mb, **answers, **model)


def _parse_roi(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(edge) for edge in text.split(",")]
    except ValueError:
        raise CzslError(f"--roi is left,top,right,bottom in pixels, such as 0,200,1920,900, not '{text}'.") from None


def _open_predictor(model: Path, backend: str, **settings: Any) -> "Predictor":
    """Open a bundle with the runtime alone. The training package is imported only for anything else."""
    from czsl_runtime import Predictor
    from czsl_runtime.bundle import BUNDLE_FORMAT

    if BUNDLE_FORMAT.matches(model):
        return Predictor(model, backend, **settings)

    from czsl_export.inference.load_model import open_predictor

    return open_predictor(model, backend, **settings)
