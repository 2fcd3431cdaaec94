"""Checks a bundle on this machine and, given its run, measures parity."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from czsl_core.data.unlabelled import is_unlabelled_folder
from czsl_core.errors import CorruptFileError, CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.types import StrPath
from czsl_export.inference.load_model import evaluation_data, labelled_photos, load_source, open_source
from czsl_export.parity import Answers, Photos, check_parity, check_recalls, measure_parity
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import as_run_by
from czsl_runtime.bundle import Bundle
from czsl_runtime.manifest import Parity
from czsl_runtime.scoring.pair_matrix import vectors
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.selfcheck import QUERY_TOLERANCE, Check, check_backend, query_errors
from czsl_runtime.session import Session
from czsl_train.run import Run

_MATRIX_TOLERANCE = {"dense": 1e-4, "shortlist": 1e-4, "fp16": 1e-3, "int8": 1e-2}
_PAIRS_PER_CHUNK = 8192


@dataclass(frozen=True)
class Verification:
    """The result of `verify`.

    Attributes:
        passed: Whether every check passed.
        backend: The backend that ran the bundle, or None if its files are damaged.
        checks: Each check that was made.
        parity: The agreement with the run, if it was measured.
    """

    passed: bool
    backend: str | None
    checks: tuple[Check, ...]
    parity: Parity | None


def verify(
    bundle: StrPath,
    *,
    run: StrPath | None = None,
    data: StrPath | None = None,
    split: str = "test",
    backend: str = "auto",
    engine: EngineOptions | None = None,
) -> Verification:
    """Check a bundle's files and its outputs on this machine and, given its run, its parity with that run.

    Args:
        bundle: The bundle's folder.
        run: The run that it was exported from.
        data: The data set, or a plain folder of photos, to measure parity on. By default, a few of the run's
            photos if they are still there, and else synthetic images.
        split: The split of `data`.
        backend: The backend to check.
        engine: How TensorRT engines are built and cached.

    Returns:
        The checks. One that fails raises no error.

    Raises:
        CzslError: If the backend cannot run, the run has other labels, or `data` comes without `run`.
    """
    if data is not None and run is None:
        raise CzslError("Parity compares a bundle with its run. Add --run, or use evaluate for accuracy alone.")
    try:
        stored = Bundle.open(bundle)
    except CorruptFileError as error:
        return Verification(passed=False, backend=None, checks=(Check("files", False, str(error)),), parity=None)

    checks = [Check("files", True, f"{len(stored.checksums) + 1} checksums match")]
    parity = None
    run_and_photos = None if run is None else _open_run_and_photos(run, stored, data, split)
    with closing(Session.of(stored, backend, engine, checked=False)) as session:
        stored = as_run_by(stored, session.backend.name)
        checks += check_backend(stored, session.backend)
        if run_and_photos is not None:
            source, photos = run_and_photos
            reference = load_source(source, stored)
            checks.append(_check_text_embeddings(reference.scorer, stored.scorer))
            if all(check.passed for check in checks):
                expected = Answers.of(reference, photos)
                answers = Answers.of(session, photos)
                parity = measure_parity(expected, answers, photos, stored.manifest.world)
                checks += check_parity(parity, stored.manifest)
                required_recalls = stored.manifest.calibration.goal.recall
                if required_recalls and photos.split is not None:
                    checks += check_recalls(answers, photos, required_recalls)
    passed = all(check.passed for check in checks)
    return Verification(passed, session.backend.name, tuple(checks), parity)


def require_origin(bundle: Bundle, run: Run, run_session: Session) -> None:
    """Check that a bundle was exported from a run, which `run_session` holds with some or all of its pairs."""
    matches = _has_same_text(bundle, run_session)
    # A student has its teacher's text embeddings, so the queries count too.
    if matches and not bundle.manifest.has_own_queries:
        matches = _has_same_queries(bundle, run_session)
    if not matches:
        raise CzslError(f"{bundle.folder} was not exported from {run.folder}. Give --run the one that it was.")


def _open_run_and_photos(folder: StrPath, bundle: Bundle, data: StrPath | None, split: str) -> tuple[Run, Photos]:
    run = open_source(folder, bundle)
    if data is not None and is_unlabelled_folder(Path(data)):
        return run, Photos("unlabelled photos", find_photos(Path(data)))
    if data is not None:
        labelled = run.checked(labelled_photos(bundle, *evaluation_data(bundle, data, split)), split)
        return run, Photos.of(labelled, split, bundle)
    photos = Photos.kept_in(run)
    return run, photos if photos.images else Photos("synthetic images", list(bundle.expected().pixels))


def _has_same_text(bundle: Bundle, run_session: Session) -> bool:
    scorer = bundle.scorer
    pairs = run_session.scorer.pairs
    if (scorer.vocabulary.locate(pairs, scorer.pairs) < 0).any():
        return False
    return _check_text_embeddings(run_session.scorer, scorer.narrowed(pairs)).passed


def _has_same_queries(bundle: Bundle, run_session: Session) -> bool:
    if run_session.preprocessing != bundle.manifest.framing:
        return False
    expected = bundle.expected()
    queries = run_session.backend.infer(expected.pixels, with_queries=True).require_queries()
    return bool(query_errors(queries, expected.queries).max() <= QUERY_TOLERANCE["fp32"])


def _check_text_embeddings(run: Scorer, bundle: Scorer) -> Check:
    """Compare the matrices of a bundle's scorer, which may be compressed, with those of its run's."""
    primitives = [name for name in run.matrices if name != "pairs"]
    has_same_shapes = (
        bundle.fusion == run.fusion
        and bundle.width == run.width
        and len(bundle.pairs) == len(run.pairs)
        and all(bundle.matrices[name].shape == run.matrices[name].shape for name in primitives)
    )
    if not has_same_shapes:
        return Check("run's text", False, "the bundle was exported from another run")

    errors = [np.abs(bundle.matrices[name] - run.matrices[name]).max() for name in primitives]
    if bundle.fusion.pair_queries:
        for start in range(0, len(bundle.pairs), _PAIRS_PER_CHUNK):
            columns = np.arange(start, min(start + _PAIRS_PER_CHUNK, len(bundle.pairs)))
            embeddings = vectors(bundle.matrices, bundle.pairs, columns)
            errors.append(np.abs(embeddings - run.matrices["pairs"][columns]).max())
    return Check.at_most("run's text", np.max(errors), _MATRIX_TOLERANCE[bundle.form])
