"""Arguments and flags that several commands share."""

import os
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from czsl_core.errors import CzslError
from czsl_core.limits import MAX_COUNT, MAX_THREADS

if TYPE_CHECKING:
    from czsl_runtime import EngineOptions


class World(str, Enum):
    """The choices of --world."""

    closed = "closed"
    open = "open"


class Holdout(str, Enum):
    """The choices of --holdout."""

    pairs = "pairs"
    photos = "photos"


HOLDOUT_HELP = "For data with no split: hold out whole pairs, or train on every pair and hold out photos."


def _set_threads(threads: int | None) -> None:
    """torch, numpy and our own default all read this variable, and so do subprocesses."""
    if threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(threads)


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A run or a bundle.")]
Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder that export wrote.")]
Data = Annotated[Path, typer.Argument(metavar="DATA", help="A CSV file, or a folder of labelled photos.")]
DataOrPhotos = Annotated[
    Path, typer.Argument(metavar="DATA", help="A CSV file, a folder of labelled photos, or a plain folder of photos.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that train or distill wrote.")]

BundleOut = Annotated[Path, typer.Option("--out", metavar="BUNDLE", help="The folder to write the bundle to.")]
BundleWorld = Annotated[World, typer.Option(help="closed: the data set's pairs. open: every state with every object.")]
Unlabelled = Annotated[
    list[Path] | None, typer.Option(metavar="DIR", help="Unlabelled photos for distillation. May be repeated.")
]
Seconds = Annotated[float, typer.Option(help="The minimum duration of each measurement.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite the output of an earlier call.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_THREADS, callback=_set_threads, help="CPU threads. Default: the usable cores."),
]
ObjectFirst = Annotated[
    bool | None,
    typer.Option("--object-first/--state-first", help="Which name comes first in folders such as Tomato___blight."),
]
ImageRoot = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder of a CSV's photos, if its paths are another machine's.")
]
BitDepth = Annotated[int | None, typer.Option(min=8, max=16, metavar="N", help="The bits in use in 16-bit images.")]
Backend = Annotated[str, typer.Option(help="auto, onnx-cpu, onnx-cuda, tensorrt or tensorrt-rtx.")]
BatchSize = Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="Images per batch.")]
Feasible = Annotated[bool, typer.Option("--feasible", help="Drop implausible pairs from the open world.")]
Pairs = Annotated[Path | None, typer.Option(metavar="FILE", help="A CSV of state,object: the pairs that can exist.")]
Background = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Photos of nothing relevant, such as an empty belt, to reject.")
]
UnseenShare = Annotated[
    float | None,
    typer.Option(metavar="P", help="The share of images in use whose pair had no training photos. It sets the bias."),
]
Bias = Annotated[float | None, typer.Option(metavar="B", help="The bias on unseen pairs' scores, to use as it is.")]
Recall = Annotated[
    list[str] | None,
    typer.Option(metavar="STATE=R", help="The recall that a state must have, as in rotten=0.95. May be repeated."),
]
Split = Annotated[str, typer.Option(help="train, val or test.")]
EngineCache = Annotated[
    Path | None, typer.Option(help="The folder of built engines. Default: $CZSL_ENGINE_CACHE, or the user's cache.")
]
MaxBatch = Annotated[
    int, typer.Option(min=1, max=MAX_COUNT, help="The largest batch a GPU runs at once. Larger ones are split.")
]


def by_state(assignments: list[str] | None, usage: str) -> dict[str, float]:
    """Parse a repeated flag whose values are written STATE=NUMBER. `usage` begins the message for a malformed one."""
    numbers = {}
    for assignment in assignments or ():
        malformed = CzslError(f"{usage}, not '{assignment}'.")
        state, _, number = assignment.rpartition("=")
        if not state:
            raise malformed
        try:
            numbers[state] = float(number)
        except ValueError:
            raise malformed from None
    return numbers


def recalls(assignments: list[str] | None) -> dict[str, float]:
    """Parse the values of --recall."""
    return by_state(assignments, "--recall is written STATE=R, as in rotten=0.95")


def engine(cache: Path | None, max_batch: int) -> "EngineOptions":
    """Collect the flags of the GPU backends, --engine-cache and --max-batch."""
    from czsl_runtime import EngineOptions

    return EngineOptions(cache=cache, max_batch=max_batch)
