"""Exports a run as a bundle, optimizes it, relabels it, and writes it for other runtimes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from czsl_core.errors import require, require_training
from czsl_core.images.checksum import memoize_photo_checksums
from czsl_core.io.locking import exclusive
from czsl_core.types import NamedPair, StrPath, World
from czsl_export.inference.deployment import Deployment
from czsl_export.search.candidates import Budget
from czsl_export.search.select import TIMING_SECONDS, Optimization
from czsl_export.serving.targets import Target
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import Goal
from czsl_runtime.manifest import Manifest, Precision
from czsl_runtime.resizing import FrameSize
from czsl_runtime.scoring.pair_matrix import ScorerForm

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
    frame_size: tuple[int, int] | None = None,
    pairs: StrPath | None = None,
    background: StrPath | None = None,
    unseen_share: float | None = None,
    bias: float | None = None,
    recall: Mapping[str, float] | None = None,
) -> Manifest:
    """Export a run as a bundle, and check the bundle against the run.

    Args:
        run: The run's folder.
        out: The bundle's folder.
        world: Whether the bundle scores every pair ("open") or only the data set's ("closed").
        precision: The image encoder's precision. int8 needs `data`.
        scorer: How the matrix of pair embeddings is stored.
        backend: The backend that an int8 encoder is quantized for, and that an fp32 one is laid out for.
        data: The photos on which activation ranges and parity are measured. By default, those that the run keeps.
        feasible: Whether to leave implausible pairs out of the open world.
        force: Whether to replace a bundle at `out`.
        frame_size: A camera's width and height. A GPU then resizes such frames, and arrays on it that are no larger.
        pairs: A CSV of `state,object`: the pairs that can exist. By default, any that the run was given.
        background: A folder of photos of nothing relevant, to be rejected. By default, any that the run keeps.
        unseen_share: The share of the images in use that show a pair with no training photos. It chooses the unseen
            bias, which by default has the best harmonic mean of seen and unseen accuracy.
        bias: An unseen bias to use as it is.
        recall: The share of a state's photos whose top pair must have it, by state.

    Returns:
        The bundle's manifest.

    Raises:
        CheckFailed: If the bundle disagrees with the run. Nothing is written then.
        CzslError: If an argument is invalid, or `out` may not be replaced.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.bundle_writer import export_bundle

    frame = None if frame_size is None else FrameSize(*frame_size)
    deployment = Deployment(world, feasible, pairs, background, Goal(unseen_share, bias, dict(recall or {})))
    with exclusive(Path(out)):
        return export_bundle(run, out, deployment, precision, scorer, backend, data, force, frame)


def export_standalone(
    bundle: StrPath,
    out: StrPath,
    target: Target = "single-file",
    *,
    name: str = "czsl",
    force: bool = False,
    frame_size: tuple[int, int] | None = None,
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
        return write_standalone(Bundle.open(bundle), Path(out), target, name, force, frame)


def relabel(
    bundle: StrPath,
    run: StrPath,
    pairs: StrPath | Iterable[NamedPair],
    out: StrPath,
    *,
    data: StrPath | None = None,
    scorer: ScorerForm | None = None,
    force: bool = False,
    unseen_share: float | None = None,
    bias: float | None = None,
    recall: Mapping[str, float] | None = None,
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
        unseen_share: As in `export`. By default, this and `bias` are as `bundle` was given them.
        bias: As in `export`.
        recall: As in `export`. By default, as `bundle` was given it.

    Returns:
        The new bundle's manifest.

    Raises:
        CheckFailed: If the new bundle fails its self-check.
        CzslError: If `bundle` is not from `run`, the pairs are invalid, or `out` may not be replaced.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.relabelling.main import relabel_bundle

    goal = Goal(unseen_share, bias, dict(recall or {}))
    with exclusive(Path(out)):
        return relabel_bundle(Bundle.open(bundle), run, pairs, Path(out), data, scorer, goal, force)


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
    min_agreement: float | None = None,
    pairs: StrPath | None = None,
    background: StrPath | None = None,
    unseen_share: float | None = None,
    bias: float | None = None,
    recall: Mapping[str, float] | None = None,
) -> Optimization:
    """Search for the fastest bundle whose loss of accuracy on validation is within a budget.

    Where `backend` cannot run, only the candidates are written, for `czsl.pick` on the device.

    Args:
        run: The run's folder.
        data: The data set that it was trained on, or a plain folder of photos without labels.
        out: The folder for the selected bundle.
        max_auc_drop: The AUC that may be lost in `world`, in points.
        max_recall_drop: The recall that may be lost, in points, by state.
        confidence: If given, the AUC budget must hold at this confidence level.
        backend: The backend to optimize for.
        minutes: The time limit of the search.
        students: Distilled runs or backbones to try too. By default, those of DINOv2-small and `small` that are
            much smaller than the run's.
        unlabelled: Folders of further photos to distil on.
        world: Whether the bundle scores every pair ("open") or only the data set's ("closed").
        feasible: Whether to leave implausible pairs out of the open world.
        candidates: A folder in which to keep all candidate bundles.
        seconds: How long each candidate is timed.
        engine: How TensorRT engines are built and cached.
        force: Whether to replace `out` and `candidates`.
        min_agreement: The least share of held-out photos whose top pair is the run's. Without labels, it is the budget.
        pairs: As in `export`.
        background: As in `export`.
        unseen_share: As in `export`.
        bias: As in `export`.
        recall: As in `export`.

    Returns:
        Every candidate's measurements, and which was selected.

    Raises:
        CzslError: If an argument is invalid, or an output folder may not be replaced.
    """
    require_training()
    require("onnxruntime", "cpu")
    from czsl_export.search.main import optimize_run
    from czsl_train.training.distillation import Teacher

    budget = Budget(world=world).changed(max_auc_drop, max_recall_drop, confidence, min_agreement)
    deployment = Deployment(world, feasible, pairs, background, Goal(unseen_share, bias, dict(recall or {})))
    with exclusive(Path(out)), memoize_photo_checksums():
        return optimize_run(
            Teacher.open(run, data, unlabelled, hold_out=True),
            Path(out),
            budget,
            backend=backend,
            minutes=minutes,
            students=students,
            deployment=deployment,
            candidates=None if candidates is None else Path(candidates),
            seconds=seconds,
            engine=engine,
            force=force,
        )
