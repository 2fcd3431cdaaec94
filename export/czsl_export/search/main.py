"""Runs the search for the fastest bundle, here or for a device."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import World
from czsl_core.vocabulary import check_world
from czsl_export.bundle_writer import int8_form
from czsl_export.parity import Photos
from czsl_export.search.candidates import BUNDLES, CANDIDATES_FORMAT, Budget, Candidates
from czsl_export.search.generate import Search
from czsl_export.search.measure import CandidateMeasurer, state_rows
from czsl_export.search.select import Optimization, write_best
from czsl_runtime import EngineOptions
from czsl_runtime.backends.registry import probe
from czsl_runtime.bundle import BUNDLE_FORMAT
from czsl_train.training.distillation import Teacher

_DEFAULT_STUDENT, _ITS_PARAMETERS = "small", 12e6


def optimize_run(
    teacher: Teacher,
    out: Path,
    budget: Budget,
    *,
    backend: str,
    minutes: float,
    students: Sequence[str] | None,
    world: World,
    feasible: bool,
    candidates: Path | None,
    seconds: float,
    engine: EngineOptions | None,
    force: bool,
) -> Optimization:
    deadline, vocabulary = time.monotonic() + 60 * minutes, teacher.run.record.vocabulary
    if not minutes >= 0 or not seconds > 0:
        raise CzslError("The minutes must be 0 or more, and the seconds above 0.")
    check_world(world, feasible)
    int8_form(backend)
    state_rows(budget, teacher.val.labels, vocabulary)
    runs_here = _runs_here(backend)
    if runs_here:
        BUNDLE_FORMAT.check_target(out, force)
    else:
        candidates = candidates or out.with_name(f"{out.name}-candidates")
    if candidates:
        CANDIDATES_FORMAT.check_target(candidates, force)
        if runs_here and out.resolve().is_relative_to(candidates.resolve()):
            raise CzslError("The bundle cannot lie among its candidates. Choose another --out.")
    if students is None:
        is_larger = sum(parameter.numel() for parameter in teacher.model.tower.parameters()) > _ITS_PARAMETERS
        students = [_DEFAULT_STUDENT] if is_larger else []

    out.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if candidates:
            folder = stack.enter_context(CANDIDATES_FORMAT.staging(candidates))
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent)))
        (folder / BUNDLES).mkdir()
        photos = Photos.of(teacher.val, "val")
        judge = stack.enter_context(CandidateMeasurer(photos, budget, backend, engine, seconds)) if runs_here else None
        search = Search(teacher, folder, backend, world, feasible, budget, deadline, judge)
        search.run(students)
        CANDIDATES_FORMAT.write_index(folder, Candidates(backend, budget, search.candidates(), search.untried))
        if judge is None:
            return Optimization(backend, budget, (), search.untried, None, None, candidates)
        # A milder candidate may have been made after the one that it casts doubt on.
        for candidate in search.candidates():
            if candidate.name in judge.scored:
                judge.scored[candidate.name] = dataclasses.replace(judge.scored[candidate.name], candidate=candidate)
        return write_best(judge, out, search.untried, candidates)


def _runs_here(backend: str) -> bool:
    try:
        probe(backend)
    except CzslError as error:
        log.info("%s cannot run here, so the candidates will be measured on the device. %s", backend, error)
        return False
    return True
