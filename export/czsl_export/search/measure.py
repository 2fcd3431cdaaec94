"""Times and scores candidate bundles on validation photos, and says which of them keep to a budget."""

import dataclasses
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop, bootstrap_auc_drops
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, label_key
from czsl_export.parity import Answers, Photos
from czsl_export.search.candidates import Budget, Candidate
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.scoring.scorer import Calibration
from czsl_runtime.session import Session
from czsl_runtime.timing import measure_interleaved

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Trial:
    """One candidate against the first, at batch 1. Shares are fractions, and `auc` is the exact closed-world one.

    `guarded_drop` is what is held to the budget. `refused` says why it cannot be chosen, if it cannot.
    """

    name: str
    milliseconds: float
    speed_up: float
    megabytes: float
    auc: float
    drop: AucDrop
    guarded_drop: float
    recall_drop: dict[str, float]
    refused: str | None


@dataclass(frozen=True, eq=False)
class Scored:
    candidate: Candidate
    bundle: Bundle
    answers: Answers
    calibration: Calibration
    sweep: BiasSweep
    milliseconds: float
    speed_up: float


class CandidateMeasurer(ExitStack):
    """The first candidate is the reference. It stays open, and each other is timed in turns with it."""

    def __init__(
        self, photos: Photos, budget: Budget, backend: str, engine: EngineOptions | None, seconds: float
    ) -> None:
        super().__init__()
        assert photos.split is not None
        self.photos, self.budget, self.backend, self.split = photos, budget, backend, photos.split
        self._engine, self._seconds = engine, seconds
        self._reference: Session | None = None
        self.scored: dict[str, Scored] = {}
        self.failed: dict[str, str] = {}

    def add(self, candidate: Candidate, bundle: Bundle, queries: Array | None = None) -> None:
        """`queries` spare running it on the photos. A candidate that does not run here is noted, and passed over."""
        log.info("Measuring %s on %s", candidate.name, self.backend)
        if self._reference is None:
            self._reference = self.enter_context(closing(Session.of(bundle, self.backend, self._engine)))
            self._score(candidate, bundle, self._reference, queries)
            return
        try:
            with closing(Session.of(bundle, self.backend, self._engine)) as model:
                self._score(candidate, bundle, model, queries)
        except CzslError as error:
            self.failed[candidate.name] = str(error)

    def trials(self) -> list[Trial]:
        reference = next(iter(self.scored.values()))
        drops = {name: AucDrop.between(reference.sweep, scored.sweep) for name, scored in self.scored.items()}
        states = state_rows(self.budget, self.split.labels, reference.bundle.scorer.vocabulary)
        trials = []
        for name, scored in self.scored.items():
            milder = [drops[other].value for other in scored.candidate.milder if other in drops]
            guarded = guard(drops[name].value, milder)
            if self.budget.confidence is not None:
                bound = np.quantile(bootstrap_auc_drops(reference.sweep, scored.sweep), self.budget.confidence)
                guarded = max(guarded, float(bound))
            recall = {s: self._recall(reference, rows) - self._recall(scored, rows) for s, rows in states.items()}
            size = sum(path.stat().st_size for path in scored.bundle.folder.iterdir()) / 1e6
            auc, timing = scored.sweep.metrics().merit, (scored.milliseconds, scored.speed_up)
            trial = Trial(name, *timing, size, auc, drops[name], guarded, recall, None)
            trials.append(dataclasses.replace(trial, refused=self._objection(trial)))
        return trials

    def _score(self, candidate: Candidate, bundle: Bundle, model: Session, queries: Array | None) -> None:
        assert self._reference is not None
        if queries is None:
            queries = model.infer_all(self.photos.images).require_queries()
        scorer, calibration = bundle.scorer.calibrated(queries, self.split.labels)
        answers = Answers.ranked(self.backend, scorer, queries)
        reference, photo = self._reference, self.photos.images[0]
        ours, theirs = model.preprocessing.load(photo)[None], reference.preprocessing.load(photo)[None]
        calls = {"reference": lambda: reference.backend.infer(theirs)}
        if model is not reference:
            calls["ours"] = lambda: model.backend.infer(ours)
        medians = [latency.median for latency in measure_interleaved(calls, self._seconds).values()]
        sweep = answers.closed_sweep(self.split)
        self.scored[candidate.name] = Scored(
            candidate, bundle, answers, calibration, sweep, medians[-1], medians[0] / medians[-1]
        )

    def _recall(self, scored: Scored, rows: Array) -> float:
        """As deployed: the share of these photos whose top pair has their state."""
        return float((scored.answers.top[rows, 0] == self.split.labels[rows, 0]).mean())

    def _objection(self, trial: Trial) -> str | None:
        limit = self.budget.max_auc_drop / 100 + _ROUNDING
        if trial.drop.value > limit:
            return "over budget"
        for state, drop in trial.recall_drop.items():
            if drop > self.budget.max_recall_drop[state] / 100 + _ROUNDING:
                return f"loses recall of {state}"
        return "may be lucky" if trial.guarded_drop > limit else None


def guard(drop: float, milder: list[float]) -> float:
    """Doing less work does not make a model better, so one that beats its milder kin is averaged with them."""
    return float(np.mean([drop, *(other for other in milder if other > drop)]))


def state_rows(budget: Budget, labels: Array, vocabulary: Vocabulary) -> dict[str, Array]:
    """The validation photos of each state whose recall is bounded."""
    positions, rows = {label_key(name): i for i, name in enumerate(vocabulary.states)}, {}
    for state in budget.max_recall_drop:
        if label_key(state) not in positions:
            raise CzslError(f"The model knows no state '{state}'. Its states are: {', '.join(vocabulary.states[:20])}.")
        rows[state] = np.flatnonzero(labels[:, 0] == positions[label_key(state)])
        if not len(rows[state]):
            raise CzslError(f"No validation photo shows '{state}', so its recall cannot be bounded. Add some.")
    return rows
