"""The predict command, which runs a model on images, videos and cameras."""

import itertools
import os
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from czsl_cli import options
from czsl_core.errors import CzslError, ImageError
from czsl_core.limits import MAX_COUNT
from czsl_core.options import EngineOptions

if TYPE_CHECKING:
    from czsl_runtime import Predictor

_INPUTS_HELP = "Images, folders, globs, videos, - for a list on standard input, or camera:0, /dev/video0 or rtsp://..."


def predict(
    model: options.Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUTS_HELP)],
    top_k: Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="Pairs to predict for each image.")] = 5,
    min_confidence: Annotated[float, typer.Option(help="From 0 to 1. Below it, the answer is unsure.")] = 0.0,
    pairs: Annotated[Path | None, typer.Option(metavar="FILE", help="Allow only this CSV's state,object.")] = None,
    state: Annotated[list[str] | None, typer.Option(help="Allow only this state. May be repeated.")] = None,
    obj: Annotated[list[str] | None, typer.Option("--object", help="Allow only this object. May be repeated.")] = None,
    every: Annotated[
        int, typer.Option(min=1, max=MAX_COUNT, metavar="N", help="Take one frame in N of a video file.")
    ] = 1,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_COUNT, metavar="N", help="Stop after N images or frames.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Save annotated images here.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row of CSV for each predicted pair.")] = False,
    as_json: options.Json = False,
    *,
    bit_depth: options.BitDepth = None,
    batch_size: options.BatchSize = 8,
    backend: options.Backend = "auto",
    engine: options.Engine,
    threads: options.Threads = None,
) -> None:
    """Predict the state and the object in each image or frame."""
    from czsl_cli.output.annotated import prepare_folder, save_annotated
    from czsl_cli.output.predictions import start_printing
    from czsl_core.data.csv_reader import read_pairs

    if as_csv and as_json:
        raise CzslError("Choose one of --csv and --json.")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # its messages show a pipeline's password
    allowed_pairs = None if pairs is None else read_pairs(pairs).listed["test"]

    any_unreadable = False
    copies: Counter[str] = Counter()
    with _open_predictor(model, backend, EngineOptions(**engine), bit_depth) as predictor:
        predictor.restrict(pairs=allowed_pairs, states=state or None, objects=obj or None)
        results = predictor.scan(inputs, top_k, batch_size, every=every, min_confidence=min_confidence)
        with closing(results):
            if save is not None:
                prepare_folder(save, inputs)
            print_prediction = start_printing(as_csv, as_json)
            for frame, result in itertools.islice(results, limit):
                if isinstance(result, ImageError):
                    any_unreadable = True
                saved = None if save is None else save_annotated(save, frame, result, copies)
                print_prediction(frame, result, saved)
    raise typer.Exit(1 if any_unreadable else 0)


def _open_predictor(model: Path, backend: str, engine: EngineOptions, bit_depth: int | None) -> "Predictor":
    """Open a bundle with the runtime alone. The training package is imported only for anything else."""
    from czsl_runtime import Predictor
    from czsl_runtime.bundle import BUNDLE_FORMAT

    if BUNDLE_FORMAT.matches(model):
        return Predictor(model, backend, engine=engine, bit_depth=bit_depth)

    from czsl_export.inference.load_model import open_predictor

    return open_predictor(model, backend, engine=engine, bit_depth=bit_depth)
