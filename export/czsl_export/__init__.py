"""Turns a run into a bundle, and a bundle into one with other labels or into files for other runtimes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from czsl_core.data import load_dataset
from czsl_core.errors import require, require_training
from czsl_core.types import NamedPair, StrPath, World
from czsl_export.search.candidates import Budget
from czsl_export.search.select import TIMING_SECONDS, Optimization
from czsl_export.serving.targets import Target
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle, Manifest, Precision
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_train.run import Run

__all__ = ["export", "export_standalone", "optimize", "relabel"]


def export(
    run: StrPath,
    out: StrPath,
    *,
    world: World = "open",
    precision: Precision = "fp32",
    scorer: ScorerForm = "dense",
    backend: str = "onnx-cpu",
    data: StrPath | None = None,
    feasible: bool = False,
    force: bool = False,
) -> Manifest:
    """Write the bundle `out` and return its manifest. One that disagrees with the run raises CheckFailed.

    Parity and ranges are measured on the photos of `data`, or else on those the run keeps. int8 needs `data`,
    and takes the form that suits `backend`. `scorer` is the form of the pairs' matrix.
    `feasible` leaves implausible pairs out of the open world.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.bundle_writer import export_bundle

    return export_bundle(run, out, world, precision, scorer, backend, data, feasible, force)


def export_standalone(
    bundle: StrPath,
    out: StrPath,
    target: Target = "single-file",
    *,
    name: str = "czsl",
    force: bool = False,
) -> list[Path]:
    """Write a bundle as one ONNX file, check that file, and return the paths of all that was written.

    `out` is the file, or Triton's model repository, in which the model is called `name`, or DeepStream's folder.
    """
    require("onnx", "train")
    require("onnxruntime", "cpu")
    from czsl_export.serving.writer import write_standalone

    return write_standalone(Bundle.open(bundle), Path(out), target, name, force)


def relabel(
    bundle: StrPath,
    run: StrPath,
    pairs: StrPath | Iterable[NamedPair],
    out: StrPath,
    *,
    data: StrPath | None = None,
    scorer: ScorerForm | None = None,
    force: bool = False,
) -> Manifest:
    """Write the bundle `out`, with the encoder of `bundle` and just `pairs`: a CSV of `state,object`, or a list.

    It is calibrated on the validation photos of `data`, or else on the stored validation queries.
    `scorer` is the form of the pairs' matrix, and by default the bundle's.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.relabelling.main import relabel_bundle

    return relabel_bundle(Bundle.open(bundle), run, pairs, Path(out), data, scorer, force)


def optimize(
    run: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    max_auc_drop: float = 1.0,
    max_recall_drop: Mapping[str, float] | None = None,
    confidence: float | None = None,
    backend: str = "onnx-cpu",
    minutes: float = 30.0,
    students: Sequence[str] | None = None,
    unlabelled: Sequence[StrPath] = (),
    world: World = "open",
    feasible: bool = False,
    candidates: StrPath | None = None,
    seconds: float = TIMING_SECONDS,
    engine: EngineOptions | None = None,
    force: bool = False,
) -> Optimization:
    """Write to `out` the fastest bundle for `backend` that loses at most `max_auc_drop` points on validation.

    `students` are distilled runs or backbones to try too, and by default `small` if the run's tower is larger.
    Where `backend` cannot run, only `candidates` are written, for `czsl_benchmarks.pick` on the device.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.search.main import optimize_run
    from czsl_train.training.distillation import Teacher

    budget = Budget().changed(max_auc_drop, max_recall_drop, confidence)
    return optimize_run(
        Teacher(Run.open(run), load_dataset(data), unlabelled),
        Path(out),
        budget,
        backend=backend,
        minutes=minutes,
        students=students,
        world=world,
        feasible=feasible,
        candidates=None if candidates is None else Path(candidates),
        seconds=seconds,
        engine=engine,
        force=force,
    )
