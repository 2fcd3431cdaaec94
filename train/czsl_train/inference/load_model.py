"""Opens MODEL, which may be a run or a bundle."""

from pathlib import Path

from czsl_core.data import load_dataset
from czsl_core.data.dataset import Split
from czsl_core.errors import CzslError, require_training
from czsl_core.types import Array, StrPath, World
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from czsl_runtime.predictor import Predictor
from czsl_runtime.session import Session
from czsl_train.run import RUN_FORMAT, Run


def open_run_or_bundle(model: StrPath) -> Run | Bundle:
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
    """A bundle's candidates are fixed. A run's are those of `world`, and `extra_pairs`."""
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
    """The run that a bundle is said to come from."""
    source = Run.open(run)
    if source.record.vocabulary != bundle.manifest.trained_vocabulary:
        raise CzslError(f"{run} has other labels than the bundle. Give the run that it was exported from.")
    return source


def load_source(run: Run, bundle: Bundle) -> Session:
    """The run over the bundle's candidates."""
    if not bundle.manifest.relabelled:
        return load(run, "auto", bundle.manifest.world, feasible=bundle.manifest.feasibility is not None)
    require_training()
    from czsl_train.inference.torch_backend import load_relabelled

    return load_relabelled(run, bundle)


def labelled_photos(stored: Run | Bundle, data: StrPath, split: str) -> Split:
    """In the model's vocabulary. A relabelled bundle was meant to leave pairs out, so their photos are left out too."""
    dataset = load_dataset(data)
    if isinstance(stored, Run):
        return stored.held_out(dataset, split)
    if stored.manifest.relabelled:
        return dataset.split_within(split, stored.scorer.vocabulary, stored.scorer.pairs)
    return dataset.split(split, stored.scorer.vocabulary)


def open_predictor(model: StrPath, backend: str = "auto", *, engine: EngineOptions | None = None) -> Predictor:
    """A Predictor for a bundle, or for a run in the open world."""
    return Predictor.from_session(load(open_run_or_bundle(model), backend, "open", engine=engine))
