"""Arguments and flags that several commands share."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from czsl_cli.flag_groups import Group
from czsl_core.limits import MAX_COUNT, MAX_THREADS
from czsl_core.options import Deployment, EngineOptions, ReadOptions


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
Unlabelled = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="More photos, without labels, to learn from a teacher. May be repeated."),
]
Seconds = Annotated[float, typer.Option(help="The minimum duration of each measurement.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite the output of an earlier call.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_THREADS, callback=_set_threads, help="CPU threads. Default: the usable cores."),
]
BitDepth = Annotated[int | None, typer.Option(min=8, max=16, metavar="N", help="The bits in use in 16-bit images.")]
Backend = Annotated[str, typer.Option(help="auto, onnx-cpu, onnx-cuda, tensorrt or tensorrt-rtx.")]
BatchSize = Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="Images per batch.")]
MinConfidence = Annotated[float, typer.Option(help="From 0 to 1. Below it, the answer is unsure.")]
Split = Annotated[str, typer.Option(help="train, val or test.")]

Reading = Annotated[dict[str, Any], Group(ReadOptions, "Reading the data")]
Engine = Annotated[dict[str, Any], Group(EngineOptions, "GPU engines")]
Deciding = Annotated[dict[str, Any], Group(Deployment, "Options", only=("decide",))]
DeploymentFlags = Annotated[dict[str, Any], Group(Deployment, "What the bundle answers")]
