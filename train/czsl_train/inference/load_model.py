"""Opens a folder that may be a run or a bundle. torch is imported only when a run is loaded for inference."""

from pathlib import Path

from czsl_core.data import load_dataset
from czsl_core.data.dataset import Split
from czsl_core.data.read_options import ReadOptions
from czsl_core.errors import CzslError, require_training
from czsl_core.types import Array, StrPath, World
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from czsl_runtime.predictor import Predictor
from czsl_runtime.session import Session
from czsl_train.run import RUN_FORMAT, Run
from czsl_train.trust import trust_run


def open_run_or_bundle(model: StrPath) -> Run | Bundle:
    """Open a folder and verify its checksums, without loading its model.

    Args:
        model: The folder of a run or a bundle.

    Returns:
        Whichever it holds.

    Raises:
        CzslError: If it holds neither, or is damaged.
    """
    folder = Path(model)
    if BUNDLE_FORMAT.matches(folder):
        return Bundle.open(folder)
    if RUN_FORMAT.matches(folder):
        return Run.open(folder)
    problem = f"has no {RUN_FORMAT.index} or {BUNDLE_FORMAT.index}" if folder.exists() else "does not exist"
    raise CzslError(f"{folder} {problem}. Give the folder of a run or a bundle.")


def load(
    stored: Run | Bundle,
    backend: str,
    world: World,
    extra_pairs: Array | None = None,
    engine: EngineOptions | None = None,
    feasible: bool = False,
) -> Session:
    """Load a run or a bundle for inference.

    Args:
        stored: The run or the bundle.
        backend: A backend's name, or "auto". A run takes only "auto", and runs in PyTorch.
        world: Which pairs a run chooses among. A bundle's were fixed when it was exported.
        extra_pairs: [N, 2] further pairs for a run to choose among.
        engine: The options of a bundle's TensorRT engine.
        feasible: Whether a run drops implausible pairs. A bundle must then have been exported without them.

    Returns:
        A session, which the caller closes.

    Raises:
        CzslError: If `backend` or `feasible` does not suit the model, or the model cannot be loaded.
    """
    if isinstance(stored, Bundle):
        if feasible and stored.manifest.feasibility is None:
            raise CzslError("A bundle's pairs are fixed. Export the run with --feasible, or evaluate the run.")
        return Session.of(stored, backend, engine)
    if backend != "auto":
        raise CzslError(f"{stored.folder} is a run, which only torch can run. Export it to use {backend}.")
    require_training()
    from czsl_train.inference.torch_backend import load_run

    return load_run(stored, world, extra_pairs, feasible=feasible)


def open_source(run: StrPath, bundle: Bundle) -> Run:
    """Open the run that a bundle is said to have been exported from.

    Args:
        run: The run's folder.
        bundle: The bundle.

    Returns:
        The run.

    Raises:
        CzslError: If the run cannot be opened, or was trained on another vocabulary than the bundle.
    """
    source = Run.open(run)
    if source.record.vocabulary != bundle.manifest.trained_vocabulary:
        raise CzslError(f"{run} has other labels than the bundle. Give the run that it was exported from.")
    return source


def load_source(run: Run, bundle: Bundle) -> Session:
    """Load a run in PyTorch with a bundle's pairs, as the reference to compare the bundle with.

    Args:
        run: The run that the bundle was exported from.
        bundle: The bundle, which may have been relabelled.

    Returns:
        A session of the run.

    Raises:
        CzslError: If the run cannot be loaded.
    """
    manifest = bundle.manifest
    if not manifest.relabelled:
        return load(run, "auto", manifest.world, feasible=manifest.feasibility is not None)
    require_training()
    from czsl_train.inference.torch_backend import load_relabelled

    return load_relabelled(run, bundle)


def labelled_photos(stored: Run | Bundle, data: StrPath, split: str, options: ReadOptions | None = None) -> Split:
    """Load the photos to evaluate a run or a bundle on.

    A relabelled bundle leaves pairs out on purpose, so the photos of those pairs are left out too.

    Args:
        stored: The run or the bundle.
        data: A CSV file or a folder of photos.
        split: "train", "val" or "test".
        options: How to read the data, beyond what was saved with it.

    Returns:
        The split, with its labels in the model's vocabulary.

    Raises:
        CzslError: If the split is empty, a photo is missing or a label is unknown.
    """
    dataset = load_dataset(data, options)
    if isinstance(stored, Run):
        return stored.held_out(dataset, split)
    if stored.manifest.relabelled:
        return dataset.split_within(split, stored.scorer.vocabulary, stored.scorer.pairs)
    return dataset.split(split, stored.scorer.vocabulary)


def open_predictor(
    model: StrPath,
    backend: str = "auto",
    *,
    engine: EngineOptions | None = None,
    bit_depth: int | None = None,
    trust_code: bool = False,
) -> Predictor:
    """Open a `Predictor` for a bundle, or for a run in the open world.

    Args:
        model: The folder of a run or a bundle.
        backend: A backend's name, or "auto". A run takes only "auto".
        engine: The options of a bundle's TensorRT engine.
        bit_depth: How many bits of a 16-bit image are in use. By default, as in training.
        trust_code: Whether to trust, from now on, the code of a custom method in a given run.

    Returns:
        The predictor.

    Raises:
        CzslError: If the folder cannot be opened, or its model cannot be loaded on that backend.
    """
    if trust_code:
        trust_run(model)
    stored = open_run_or_bundle(model)
    session = load(stored, backend, "open", engine=engine)
    return Predictor.from_session(session.with_bit_depth(bit_depth))
