"""Measures the latency and validation accuracy of candidate bundles, and checks them against a budget."""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.metrics import BiasSweep
from czsl_core.metrics.bootstrap import AucDrop, bootstrap_auc_drops
from czsl_core.options import Budget
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, label_key
from czsl_export.parity import Answers, Photos
from czsl_export.search.candidates import Candidate
from czsl_export.search.estimates import expected_drop, soft_merit
from czsl_runtime import EngineOptions
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import Calibration, calibrate
from czsl_runtime.session import Session
from czsl_runtime.timing import measure_interleaved

# A drop that exceeds its budget by no more than this is rounding error.
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Trial:
    """One candidate's results, relative to the reference. AUCs, drops and the agreement are fractions.

    Without labelled photos, the AUC and its drops are None.

    Attributes:
        name: The candidate's name.
        milliseconds: Its median latency at batch 1.
        speed_up: The reference's latency over its own.
        megabytes: The size of its bundle.
        auc: Its exact AUC on validation, in the budget's world.
        drop: The AUC that it loses, with a confidence interval.
        guarded_drop: A cautious estimate of that loss, which must keep to the budget too.
        recall_drop: The recall that it loses, for each state that has a budget.
        refused: Why it cannot be selected, or None if it can.
        agreement: The share of held-out photos, labelled or not, whose top pair is the reference's.
        expected_drop: The loss of AUC that its disagreements stand for and, if it learned labels, its confidence.
    """

    name: str
    milliseconds: float
    speed_up: float
    megabytes: float
    auc: float | None
    drop: AucDrop | None
    guarded_drop: float | None
    recall_drop: dict[str, float]
    refused: str | None
    agreement: float
    expected_drop: float | None


@dataclass(frozen=True, eq=False)
class Measurement:
    """What was measured of one candidate, before it is compared with the others in a `Trial`.

    Attributes:
        predictions: Its predictions for all photos, the labelled ones first.
        calibration: Its operating point, set on its own queries if there are labels.
        sweep: Its evaluation on the labelled photos, if there are any.
        has_own_queries: Whether its graph gave the predictions, and not the PyTorch model that it was traced from.
    """

    candidate: Candidate
    bundle: Bundle
    predictions: Answers
    calibration: Calibration
    sweep: BiasSweep | None
    milliseconds: float
    speed_up: float
    has_own_queries: bool = True


class CandidateMeasurer(ExitStack):
    """Measures the latency and accuracy of candidates. Use it as a context manager.

    The first candidate is the reference. It stays open, and each other is timed in turns with it for `seconds`.
    `photos` are the validation photos or, if there are none, held-out ones without labels. `unlabelled` are further
    held-out photos, which count towards agreement.

    Attributes:
        measurements: The candidates that ran, by name, in the order in which they were added.
        failed: The error of each that did not, by name.
    """

    def __init__(
        self,
        photos: Photos,
        budget: Budget,
        backend: str,
        engine: EngineOptions | None,
        seconds: float,
        unlabelled: Sequence[Path] = (),
    ) -> None:
        super().__init__()
        self.photos = photos
        self._images = [*photos.images, *unlabelled]
        self.budget = budget
        self.backend = backend
        self._engine = engine
        self._seconds = seconds
        self._reference: Session | None = None
        self.measurements: dict[str, Measurement] = {}
        self.failed: dict[str, str] = {}

    def add(self, candidate: Candidate, bundle: Bundle, queries: Array | None = None) -> None:
        """Measure a candidate, with its `queries` for all photos if they are known already.

        One that does not run here is recorded in `failed`, unless it is the reference, whose error is raised.
        """
        log.info("Measuring %s on %s", candidate.name, self.backend)
        if self._reference is None:
            self._reference = self.enter_context(closing(Session.of(bundle, self.backend, self._engine)))
            self._measure(candidate, bundle, self._reference, queries)
            return
        try:
            with closing(Session.of(bundle, self.backend, self._engine)) as session:
                self._measure(candidate, bundle, session, queries)
        except CzslError as error:
            self.failed[candidate.name] = str(error)

    def run_on_photos(self, name: str) -> None:
        """Measure a candidate's accuracy again with its own graph, in place of the queries that it was added with."""
        earlier = self.measurements[name]
        log.info("Running %s on the validation photos", name)
        with closing(Session.of(earlier.bundle, self.backend, self._engine)) as session:
            queries = session.infer_all(self._images).require_queries()
        predictions, calibration, sweep = self._evaluate(earlier.bundle, queries)
        self.measurements[name] = dataclasses.replace(
            earlier, predictions=predictions, calibration=calibration, sweep=sweep, has_own_queries=True
        )

    def update_candidates(self, candidates: Iterable[Candidate]) -> None:
        """Replace the records of measured candidates, whose lists of milder ones may have grown."""
        for candidate in candidates:
            if candidate.name in self.measurements:
                measurement = self.measurements[candidate.name]
                self.measurements[candidate.name] = dataclasses.replace(measurement, candidate=candidate)

    def trials(self) -> list[Trial]:
        """Compare each measured candidate with the reference, which comes first, and with the budget."""
        reference = next(iter(self.measurements.values()))
        drops = {}
        for name, measurement in self.measurements.items():
            if reference.sweep and measurement.sweep:
                drops[name] = AucDrop.between(reference.sweep, measurement.sweep)

        trials = []
        for name, measurement in self.measurements.items():
            expected = self._expected_drop(reference, measurement)
            trial = Trial(
                name=name,
                milliseconds=measurement.milliseconds,
                speed_up=measurement.speed_up,
                megabytes=sum(path.stat().st_size for path in measurement.bundle.folder.iterdir()) / 1e6,
                auc=measurement.sweep.metrics().merit if measurement.sweep else None,
                drop=drops.get(name),
                guarded_drop=self._guarded_drop(reference, measurement, drops, expected),
                recall_drop=self._recall_drops(reference, measurement),
                refused=None,
                agreement=measurement.predictions.agreement(reference.predictions),
                expected_drop=expected,
            )
            trials.append(dataclasses.replace(trial, refused=self._reason_to_refuse(trial)))
        return trials

    def _measure(self, candidate: Candidate, bundle: Bundle, session: Session, queries: Array | None) -> None:
        has_own_queries = queries is None
        if queries is None:
            queries = session.infer_all(self._images).require_queries()
        predictions, calibration, sweep = self._evaluate(bundle, queries)
        milliseconds, speed_up = self._time(session)
        self.measurements[candidate.name] = Measurement(
            candidate, bundle, predictions, calibration, sweep, milliseconds, speed_up, has_own_queries
        )

    def _evaluate(self, bundle: Bundle, queries: Array) -> tuple[Answers, Calibration, BiasSweep | None]:
        split = self.photos.split
        if split is None:
            return Answers.ranked(self.backend, bundle.scorer, queries), bundle.manifest.calibration, None
        labelled_count = len(split.labels)
        held_out = self.photos.held_out(queries[:labelled_count])
        scorer, calibration = calibrate(bundle.scorer, held_out, bundle.manifest.calibration.goal)
        predictions = Answers.ranked(self.backend, scorer, queries)
        sweep = predictions.first(labelled_count).sweep(self.photos, self.budget.world)
        return predictions, calibration, sweep

    def _time(self, session: Session) -> tuple[float, float]:
        """Measure a candidate's median milliseconds at batch 1, and its speed-up over the reference."""
        reference = self._reference
        assert reference is not None
        photo = self.photos.images[0]
        batch = session.preprocessing.load(photo)[None]
        reference_batch = reference.preprocessing.load(photo)[None]
        calls = {"reference": lambda: reference.backend.infer(reference_batch)}
        if session is not reference:
            calls["candidate"] = lambda: session.backend.infer(batch)
        latencies = measure_interleaved(calls, self._seconds)
        milliseconds = latencies.get("candidate", latencies["reference"]).median
        return milliseconds, latencies["reference"].median / milliseconds

    def _expected_drop(self, reference: Measurement, measurement: Measurement) -> float | None:
        if reference.sweep is None or not self.budget.uses_expected_drop:
            return None
        run = reference.predictions
        metrics = reference.sweep.metrics()
        by_changes = expected_drop(run.scorer, metrics, run.queries, measurement.predictions.queries)
        if not measurement.candidate.learned_labels:
            return by_changes
        before, after = (self._soft_merit(each.predictions) for each in (reference, measurement))
        by_confidence = metrics.merit * (1 - after / before) if before else 0.0
        # Labels let it change answers at no cost, but they also raise its confidence more than its AUC.
        return (by_changes + by_confidence) / 2

    def _soft_merit(self, predictions: Answers) -> float:
        return soft_merit(predictions.scorer, self.photos.held_out(predictions.queries[: len(self.photos.images)]))

    def _guarded_drop(
        self, reference: Measurement, measurement: Measurement, drops: dict[str, AucDrop], expected: float | None
    ) -> float | None:
        """Estimate a candidate's loss cautiously, since the best of many may owe its score to chance."""
        if reference.sweep is None or measurement.sweep is None:
            return None
        if measurement is reference:  # it loses nothing by definition, so some candidate always qualifies
            return 0.0
        candidate = measurement.candidate
        drop = drops[candidate.name].value
        # Less computation does not make a model better, so one that beats milder candidates is averaged with them.
        milder_drops = [drops[name].value for name in candidate.milder if name in drops]
        larger_drops = [other for other in milder_drops if other > drop]
        estimates = [float(np.mean([drop, *larger_drops]))]
        if expected is not None:
            # The measured drop is noisy and the expected one may be biased, so neither is trusted alone.
            estimates.append((drop + expected) / 2)
        if self.budget.confidence is not None:
            resampled = bootstrap_auc_drops(reference.sweep, measurement.sweep)
            estimates.append(float(np.quantile(resampled, self.budget.confidence)))
        return max(estimates)

    def _recall_drops(self, reference: Measurement, measurement: Measurement) -> dict[str, float]:
        """For each state with a budget, compare the shares of its photos whose top pair, as deployed, has it."""
        if self.photos.split is None:
            return {}
        labels = self.photos.split.labels
        drops = {}
        for state, rows in rows_by_state(self.budget, labels, reference.bundle.scorer.vocabulary).items():
            before, after = (
                (each.predictions.top[rows, 0] == labels[rows, 0]).mean() for each in (reference, measurement)
            )
            drops[state] = float(before - after)
        return drops

    def _reason_to_refuse(self, trial: Trial) -> str | None:
        if trial.agreement < (self.budget.min_agreement or 0) - _TOLERANCE:
            return "agrees too rarely"
        if trial.drop is None or trial.guarded_drop is None:
            return None
        max_drop = self.budget.max_auc_drop / 100 + _TOLERANCE
        if trial.drop.value > max_drop:
            return "over budget"
        for state, drop in trial.recall_drop.items():
            if drop > self.budget.max_recall_drop[state] / 100 + _TOLERANCE:
                return f"loses recall of {state}"
        if trial.guarded_drop > max_drop:
            return "may be lucky"
        return None


def rows_by_state(budget: Budget, labels: Array, vocabulary: Vocabulary) -> dict[str, Array]:
    """Find the rows of validation `labels` [N, 2] for each state with a recall budget, as the budget spells it."""
    indices = {label_key(name): index for index, name in enumerate(vocabulary.states)}
    rows = {}
    for state in budget.max_recall_drop:
        if label_key(state) not in indices:
            raise CzslError(f"The model has no state '{state}'. Its states are: {', '.join(vocabulary.states[:20])}.")
        rows[state] = np.flatnonzero(labels[:, 0] == indices[label_key(state)])
        if not len(rows[state]):
            raise CzslError(f"No validation photo shows '{state}', so its recall cannot be bounded. Add some.")
    return rows
