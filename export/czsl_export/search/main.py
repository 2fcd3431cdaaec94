"""Runs the search for the fastest bundle, here or for a device."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.io.atomic_dir import scratch_folder
from czsl_core.io.locking import exclusive
from czsl_core.log import log
from czsl_core.options import Budget, Deployment
from czsl_export.bundle_writer import int8_form_for
from czsl_export.parity import Photos
from czsl_export.search.candidates import BUNDLES, CANDIDATES_FORMAT, Candidates
from czsl_export.search.generate import Search
from czsl_export.search.measure import CandidateMeasurer, rows_by_state
from czsl_export.search.select import Optimization, write_best
from czsl_export.search.students import Students
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import probe
from czsl_runtime.bundle import BUNDLE_FORMAT
from czsl_train.training.distillation import Teacher


def optimize_run(
    teacher: Teacher,
    out: Path,
    budget: Budget,
    *,
    backend: str | None,
    minutes: float,
    students: Sequence[str],
    deployment: Deployment,
    candidates: Path | None,
    seconds: float,
    engine: EngineOptions | None,
    force: bool,
) -> Optimization:
    """Carry out `czsl_export.optimize`, which documents the arguments, the result and the errors."""
    deadline = time.monotonic() + 60 * minutes
    if not (0 <= minutes < math.inf and 0 < seconds < math.inf):
        raise CzslError("The minutes must be 0 or more, and the seconds above 0.")
    is_for_any_backend = backend is None
    backend = backend or "onnx-cpu"
    # Refuse a bad backend or state before any work is done.
    int8_form_for(backend)
    if teacher.dataset is None:
        budget.check_without_labels()
    rows_by_state(budget, teacher.val.labels, teacher.run.record.vocabulary)

    runs_here = _runs_here(backend)
    if runs_here:
        BUNDLE_FORMAT.check_target(out, force)
    elif candidates is None:
        candidates = out.with_name(f"{out.name}-candidates")
    if candidates:
        CANDIDATES_FORMAT.check_target(candidates, force)
        if runs_here and out.resolve().is_relative_to(candidates.resolve()):
            raise CzslError("The bundle cannot be inside the folder of candidates. Choose another --out.")

    with ExitStack() as stack:
        if candidates:
            if candidates.resolve() != out.resolve():  # which is claimed already
                stack.enter_context(exclusive(candidates))
            folder = stack.enter_context(CANDIDATES_FORMAT.staging(candidates))
        else:
            folder = stack.enter_context(scratch_folder(out))
        (folder / BUNDLES).mkdir()
        measurer = None
        if runs_here:
            if teacher.dataset is None:
                measurer = CandidateMeasurer(
                    Photos("held-out photos", teacher.held_out), budget, backend, engine, seconds
                )
            else:
                measurer = CandidateMeasurer(
                    Photos.of(teacher.val, "val", teacher.run),
                    budget,
                    backend,
                    engine,
                    seconds,
                    teacher.held_out,
                )
            stack.enter_context(measurer)

        runs = Students(teacher, out, minutes)
        search = Search(teacher, runs, folder, backend, deployment, budget, deadline, measurer)
        search.run(students)
        CANDIDATES_FORMAT.write_index(folder, Candidates(backend, budget, search.candidates(), search.untried))
        if measurer is None:
            result = Optimization(
                backend, budget, trials=(), untried=search.untried, chosen=None, bundle=None, candidates=candidates
            )
        else:
            # A milder candidate may have been made after the one that it casts doubt on.
            measurer.update_candidates(search.candidates())
            add_gpu_encoder = search.add_gpu_encoder if is_for_any_backend else None
            result = write_best(measurer, out, search.untried, candidates, add_gpu_encoder)
    if not search.is_stopped:
        runs.delete()
    return result


def _runs_here(backend: str) -> bool:
    try:
        probe(backend)
    except CzslError as error:
        log.info("%s cannot run here, so the candidates will be measured on the device. %s", backend, error)
        return False
    return True
