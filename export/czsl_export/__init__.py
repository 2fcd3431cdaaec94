"""Exports a run as a bundle, optimizes it, relabels it, and writes it for other runtimes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from czsl_core.errors import require, require_training
from czsl_core.images.checksum import memoize_photo_checksums
from czsl_core.io.locking import exclusive
from czsl_core.options import Budget, Deployment, Goal, split_options
from czsl_core.types import NamedPair, StrPath
from czsl_export.search.select import TIMING_SECONDS, Optimization
from czsl_export.serving.targets import Target
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.frame_size import FrameSize
from czsl_runtime.manifest import Manifest, Precision
from czsl_runtime.scoring.pair_matrix import ScorerForm

__all__ = ["export", "export_standalone", "optimize", "relabel"]


def export(
    run: StrPath,
    out: StrPath,
    *,
    precision: Precision | None = None,
    scorer: ScorerForm = "dense",
    backend: str | None = None,
    data: StrPath | None = None,
    force: bool = False,
    **options: Any,
) -> Manifest:
    """Export a run as a bundle, and check the bundle against the run.

    With neither `precision` nor `backend`, it gets two image encoders: fp32 for a CPU, and fp16 for a GPU.

    Args:
        run: The run's folder.
        out: The bundle's folder.
        precision: The image encoder's precision. By default fp32 for a CPU, and fp16 for a GPU. int8 needs `data`.
        scorer: How the matrix of pair embeddings is stored.
        backend: The one backend to make it for. With only a `precision`, that is `onnx-cpu`.
        data: The photos on which activation ranges and parity are measured. By default, a few of the run's, if they
            are still there.
        force: Whether to replace a bundle at `out`.
        options: The fields of `Deployment`, such as `world`, `background`, `recall` and `frame_size`.

    Returns:
        The bundle's manifest.

    Raises:
        CheckFailed: If the bundle disagrees with the run. Nothing is written then.
        CzslError: If an argument is invalid, or `out` may not be replaced.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.bundle_writer import export_bundle

    (deployment,) = split_options(options, Deployment)
    with exclusive(Path(out)):
        return export_bundle(run, out, Deployment(**deployment), precision, scorer, backend, data, force)


def export_standalone(
    bundle: StrPath,
    out: StrPath,
    target: Target = "single-file",
    *,
    name: str = "czsl",
    force: bool = False,
    frame_size: tuple[int, int] | None = None,
    backend: str | None = None,
) -> list[Path]:
    """Write a bundle as one checked ONNX file, with the configuration that another runtime needs.

    Args:
        bundle: The bundle's folder.
        out: The ONNX file, Triton's model repository, or the folder for DeepStream.
        target: "single-file", "triton" for its ONNX Runtime backend, "triton-plan" for its TensorRT backend, or
            "deepstream".
        name: The model's name in Triton.
        force: Whether to replace existing files.
        frame_size: A width and a height, for a file that takes whole frames. By default the bundle's, if it has one.
        backend: Chooses between a bundle's two encoders. By default, a single file gets the CPU's, "triton" both, and
            the other targets the GPU's.

    Returns:
        The paths of all files written, the model first.

    Raises:
        CheckFailed: If the file's outputs differ from the bundle's.
        CzslError: If the target cannot run this bundle, or a file may not be replaced.
    """
    require("onnx", "train")
    require("onnxruntime", "cpu")
    from czsl_export.serving.writer import write_standalone

    frame = None if frame_size is None else FrameSize(*frame_size)
    with exclusive(Path(out) / name if target.startswith("triton") else Path(out)):
        return write_standalone(Bundle.open(bundle), Path(out), target, name, force, frame, backend)


def relabel(
    bundle: StrPath,
    run: StrPath,
    pairs: StrPath | Iterable[NamedPair],
    out: StrPath,
    *,
    data: StrPath | None = None,
    scorer: ScorerForm | None = None,
    force: bool = False,
    **options: Any,
) -> Manifest:
    """Write a bundle that has the image encoder of another, and a new label set.

    Args:
        bundle: The folder of the bundle whose encoder is kept.
        run: The run that it was exported from.
        pairs: All pairs of the new bundle: a CSV of `state,object`, or a list.
        out: The new bundle's folder.
        data: A data set whose validation photos calibrate the unseen bias and the confidence. By default, the stored
            validation queries do.
        scorer: How the matrix of pair embeddings is stored. By default, as in `bundle`.
        force: Whether to replace a bundle at `out`.
        options: `unseen_share`, `bias` and `recall`, as in `Deployment`. By default, as `bundle` was given them.

    Returns:
        The new bundle's manifest.

    Raises:
        CheckFailed: If the new bundle fails its self-check.
        CzslError: If `bundle` is not from `run`, the pairs are invalid, or `out` may not be replaced.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.relabelling.main import relabel_bundle

    (goal,) = split_options(options, Goal)
    with exclusive(Path(out)):
        return relabel_bundle(Bundle.open(bundle), run, pairs, Path(out), data, scorer, Goal(**goal), force)


def optimize(
    run: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    backend: str | None = None,
    minutes: float = 30.0,
    students: Sequence[str] | None = None,
    unlabelled: Sequence[StrPath] = (),
    candidates: StrPath | None = None,
    seconds: float = TIMING_SECONDS,
    engine: EngineOptions | None = None,
    force: bool = False,
    **options: Any,
) -> Optimization:
    """Search for the fastest bundle whose loss of accuracy on validation is within a budget.

    Where `backend` cannot run, only the candidates are written, for `czsl.pick` on the device.

    Args:
        run: The run's folder.
        data: The data set that it was trained on, or a plain folder of photos without labels.
        out: The folder for the selected bundle.
        backend: The backend to optimize for. By default `onnx-cpu`, and the bundle also gets an encoder for GPUs.
        minutes: The time limit of the search, which its students' schedules are fitted to.
        students: Distilled runs or other backbones to try too.
        unlabelled: Folders of further photos to distil on.
        candidates: A folder in which to keep all candidate bundles.
        seconds: How long each candidate is timed.
        engine: How TensorRT engines are built and cached.
        force: Whether to replace `out` and `candidates`.
        options: The fields of `Budget`, such as `max_auc_drop`, and those of `Deployment`.

    Returns:
        Every candidate's measurements, and which was selected.

    Raises:
        CzslError: If an argument is invalid, or an output folder may not be replaced.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.search.main import optimize_run
    from czsl_train.training.distillation import Teacher

    budget_options, deployment_options = split_options(options, Budget, Deployment)
    deployment = Deployment(**deployment_options)
    budget = Budget(world=deployment.world).changed(budget_options)
    with exclusive(Path(out)), memoize_photo_checksums():
        return optimize_run(
            Teacher.open(run, data, unlabelled, hold_out=budget.min_agreement is not None),
            Path(out),
            budget,
            backend=backend,
            minutes=minutes,
            students=students or (),
            deployment=deployment,
            candidates=None if candidates is None else Path(candidates),
            seconds=seconds,
            engine=engine,
            force=force,
        )
