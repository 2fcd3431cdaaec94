"""Opens a folder that may be a run or a bundle. torch is imported only when a run is loaded for inference."""

from pathlib import Path

from czsl_core.data import load_dataset, load_for_folds
from czsl_core.data.dataset import Dataset, Split
from czsl_core.errors import CzslError, require_training
from czsl_core.log import log
from czsl_core.options import Deployment, ReadOptions
from czsl_core.types import Decide, StrPath
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from czsl_runtime.predictor import Predictor
from czsl_runtime.session import Session
from czsl_train.run import RUN_FORMAT, Run


def open_run_or_bundle(model: StrPath) -> Run | Bundle:
    """Open a folder and verify its checksums, without loading its model."""
    folder = Path(model)
    if BUNDLE_FORMAT.matches(folder):
        return Bundle.open(folder)
    if RUN_FORMAT.matches(folder):
        return Run.open(folder)
    problem = f"has no {RUN_FORMAT.index} or {BUNDLE_FORMAT.index}" if folder.exists() else "does not exist"
    raise CzslError(f"{folder} {problem}. Give the folder of a run or a bundle.")


def load(stored: Run | Bundle, backend: str, engine: EngineOptions | None = None, feasible: bool = False) -> Session:
    """Load a run or a bundle as a session, which the caller closes. A run predicts as its default export would.

    With `feasible`, a run drops implausible pairs, and a bundle must have been exported without them.
    """
    if isinstance(stored, Bundle):
        if feasible and stored.manifest.feasibility is None:
            raise CzslError("A bundle's pairs are fixed. Export the run with --feasible, or evaluate the run.")
        return Session.of(stored, backend, engine)
    if backend != "auto":
        raise CzslError(f"{stored.folder} is a run, which only torch can run. Export it to use {backend}.")
    require_training()
    from czsl_export.inference.torch_backend import load_run

    return load_run(stored, Deployment(feasible=feasible))


def open_source(run: StrPath, bundle: Bundle) -> Run:
    """Open the run that a bundle is said to have been exported from, and check that its vocabulary matches."""
    source = Run.open(run)
    if source.record.vocabulary != bundle.manifest.trained_vocabulary:
        raise CzslError(f"{run} has other labels than the bundle. Give the run that it was exported from.")
    return source


def load_source(run: Run, bundle: Bundle) -> Session:
    """Load a run in PyTorch with a bundle's pairs, even relabelled ones, as the reference for that bundle."""
    require_training()
    from czsl_export.inference.torch_backend import load_like, load_relabelled

    return load_relabelled(run, bundle) if bundle.manifest.relabelled else load_like(run, bundle)


def evaluation_data(
    stored: Run | Bundle, data: StrPath, split: str, options: ReadOptions | None = None, old: Run | Bundle | None = None
) -> tuple[Dataset, str]:
    """Load a data set to evaluate a run or a bundle on, and name its split that stands for "train", "val" or "test".

    For a model with folds, every split but a test split that the data names means all photos that it trained on. But
    an `old` model without folds can be judged only on the photos that its split kept from it. `options` add to those
    that were saved with the data.
    """
    if not stored.has_folds or (old is not None and not old.has_folds):
        return load_dataset(data, options), split
    dataset = load_for_folds(data, options)
    is_trained_on = split == "val" or (split == "test" and not dataset.splits["test"].paths)
    return dataset, "train" if is_trained_on else split


def labelled_photos(stored: Run | Bundle, dataset: Dataset, split: str) -> Split:
    """Take the photos of what `evaluation_data` gave that a run or a bundle can be judged on, in its vocabulary.

    A relabelled bundle leaves pairs out on purpose, so the photos of those pairs are left out too.
    """
    if isinstance(stored, Run):
        photos = dataset.split(split, stored.record.vocabulary)
    elif stored.manifest.relabelled:
        photos = dataset.split_within(split, stored.scorer.vocabulary, stored.scorer.pairs)
    else:
        photos = dataset.split(split, stored.scorer.vocabulary)
    photos = stored.checked(photos, "test" if stored.has_folds else split)  # folds score the training split honestly

    is_optimized = isinstance(stored, Bundle) and stored.manifest.optimized is not None
    if is_optimized and stored.is_out_of_fold(photos):
        log.warning("optimize chose this bundle on these photos, which flatters it. Measure it on new photos too.")
    return photos


def open_predictor(
    model: StrPath,
    backend: str = "auto",
    *,
    engine: EngineOptions | None = None,
    bit_depth: int | None = None,
    decide: Decide | None = None,
) -> Predictor:
    """Open a `Predictor` for a bundle, or for a run in the open world.

    Args:
        model: The folder of a run or a bundle.
        backend: A backend's name, or "auto". A run takes only "auto".
        engine: The options of a bundle's TensorRT engine.
        bit_depth: How many bits of a 16-bit image are in use. By default, as in training.
        decide: As for `Predictor`.

    Returns:
        The predictor.

    Raises:
        CzslError: If the folder cannot be opened, or its model cannot be loaded on that backend.
    """
    stored = open_run_or_bundle(model)
    session = load(stored, backend, engine)
    return Predictor.from_session(session.with_bit_depth(bit_depth).deciding(decide))
