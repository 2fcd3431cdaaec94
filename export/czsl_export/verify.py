"""Checks a bundle on this machine and, given its run, measures parity."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import CorruptFileError, CzslError
from czsl_core.types import StrPath
from czsl_export.parity import Answers, Photos, check_parity, measure_parity
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle, Parity
from czsl_runtime.scoring.pair_matrix import vectors
from czsl_runtime.scoring.scorer import Scorer
from czsl_runtime.selfcheck import QUERY_TOLERANCE, Check, check_backend, query_errors
from czsl_runtime.session import Session
from czsl_train.inference.load_model import labelled_photos, load_source, open_source
from czsl_train.run import Run

_MATRIX_TOLERANCE = {"dense": 1e-4, "shortlist": 1e-4, "fp16": 1e-3, "int8": 1e-2}
_COMPARED_AT_ONCE = 8192


@dataclass(frozen=True)
class Verification:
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
    """With `run` but no `data`, parity is measured on the photos that the run keeps."""
    if data is not None and run is None:
        raise CzslError("Parity compares a bundle with its run. Add --run, or use evaluate for accuracy alone.")
    try:
        stored = Bundle.open(bundle)
    except CorruptFileError as error:
        return Verification(False, None, (Check("files", False, str(error)),), None)
    checks, parity = [Check("files", True, f"{len(stored.checksums) + 1} checksums match")], None
    source = None if run is None else _open_run(run, stored, data, split)
    with closing(Session.of(stored, backend, engine, checked=False)) as loaded:
        checks += check_backend(stored, loaded.backend)
        if source is not None:
            reference, photos = load_source(source[0], stored), source[1]
            checks.append(_same_text(reference.scorer, stored.scorer))
            if all(check.passed for check in checks):
                parity = measure_parity(Answers.of(reference, photos), Answers.of(loaded, photos), photos)
                checks += check_parity(parity, stored.manifest)
    return Verification(all(check.passed for check in checks), loaded.backend.name, tuple(checks), parity)


def _open_run(folder: StrPath, bundle: Bundle, data: StrPath | None, split: str) -> tuple[Run, Photos]:
    run = open_source(folder, bundle)
    if data is not None:
        return run, Photos.of(run.checked(labelled_photos(bundle, data, split), split), split)
    photos = Photos.kept_in(run)
    if not photos.images:
        raise CzslError(f"{folder} keeps no photos to measure parity on. Add --data.")
    return run, photos


def require_origin(bundle: Bundle, run: Run, loaded: Session) -> None:
    """`loaded` is the run over some of the bundle's pairs. A student has its teacher's text, so queries count too."""
    scorer, pairs = bundle.scorer, loaded.scorer.pairs
    fits = bool((scorer.vocabulary.locate(pairs, scorer.pairs) >= 0).all())
    fits = fits and _same_text(loaded.scorer, scorer.narrowed(pairs)).passed
    if fits and not bundle.manifest.has_own_queries:
        expected = bundle.expected()
        fits = loaded.preprocessing == bundle.manifest.framing and bool(
            query_errors(loaded.backend.infer(expected.pixels, True).require_queries(), expected.queries).max()
            <= QUERY_TOLERANCE["fp32"]
        )
    if not fits:
        raise CzslError(f"{bundle.folder} was not exported from {run.folder}. Give --run the one that it was.")


def _same_text(theirs: Scorer, ours: Scorer) -> Check:
    """A run's scorer against its bundle's."""
    primitives = [name for name in theirs.matrices if name != "pairs"]
    if (ours.fusion, ours.width, len(ours.pairs)) != (theirs.fusion, theirs.width, len(theirs.pairs)) or any(
        ours.matrices[name].shape != theirs.matrices[name].shape for name in primitives
    ):
        return Check("run's text", False, "the bundle was exported from another run")
    errors = [np.abs(ours.matrices[name] - theirs.matrices[name]).max() for name in primitives]
    for start in range(0, len(ours.pairs) if ours.fusion.pair_queries else 0, _COMPARED_AT_ONCE):
        columns = np.arange(start, min(start + _COMPARED_AT_ONCE, len(ours.pairs)))
        errors.append(np.abs(vectors(ours.matrices, ours.pairs, columns) - theirs.matrices["pairs"][columns]).max())
    return Check.at_most("run's text", np.max(errors), _MATRIX_TOLERANCE[ours.form])
