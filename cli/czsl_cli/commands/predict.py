"""The command that names what is in images, videos and cameras."""

import itertools
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from czsl_cli import options
from czsl_core.errors import CzslError, ImageError

_INPUTS_HELP = "Images, folders, globs, videos, - for a list on standard input, or camera:0, /dev/video0 or rtsp://..."


def predict(
    model: options.Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUTS_HELP)],
    top_k: Annotated[int, typer.Option(min=1, help="Pairs to name for each image.")] = 5,
    min_confidence: Annotated[float, typer.Option(help="From 0 to 1. Below it, the answer is unsure.")] = 0.0,
    pairs: Annotated[Path | None, typer.Option(metavar="FILE", help="Name only this CSV's state,object.")] = None,
    state: Annotated[list[str] | None, typer.Option(help="Name only this state. May be repeated.")] = None,
    obj: Annotated[list[str] | None, typer.Option("--object", help="Name only this object. May be repeated.")] = None,
    every: Annotated[int, typer.Option(min=1, metavar="N", help="Take one frame in N of a video file.")] = 1,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N images or frames.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Receives each image with its answer.")] = None,
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine_cache: options.EngineCache = None,
    max_batch: options.MaxBatch = 8,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row of CSV for each pair named.")] = False,
    as_json: options.Json = False,
) -> None:
    """Name the state and the object in each image or frame."""
    from czsl_benchmarks import open_predictor
    from czsl_cli.output.predictions import CsvPrinter, prepare_folder, print_json_line, print_text, save_annotated
    from czsl_core.data.csv_reader import read_pairs

    if as_csv and as_json:
        raise CzslError("Choose one of --csv and --json.")
    for variable, quiet in (("OPENCV_LOG_LEVEL", "SILENT"), ("OPENCV_FFMPEG_LOGLEVEL", "-8")):
        os.environ.setdefault(variable, quiet)  # its messages repeat ours, and show a camera's password
    allowed, failed = None if pairs is None else read_pairs(pairs).listed["test"], False
    with open_predictor(model, backend, engine=options.engine(engine_cache, max_batch)) as predictor:
        predictor.restrict(pairs=allowed, states=state or None, objects=obj or None)
        with closing(predictor.scan(inputs, top_k, batch_size, every=every, min_confidence=min_confidence)) as results:
            if save is not None:
                prepare_folder(save, inputs)
            show = CsvPrinter() if as_csv else print_json_line if as_json else print_text
            for frame, result in itertools.islice(results, limit):
                failed |= isinstance(result, ImageError)
                show(frame, result, None if save is None else save_annotated(save, frame, result))
    raise typer.Exit(int(failed))
