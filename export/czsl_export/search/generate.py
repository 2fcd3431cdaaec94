"""Makes ever cheaper candidates from a run, until they leave the budget or time runs out."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from czsl_core.errors import CheckFailed, CzslError
from czsl_core.formatting import portable_name
from czsl_core.io.atomic_dir import staged_folder
from czsl_core.log import log
from czsl_core.options import Budget, Deployment
from czsl_core.types import Array
from czsl_export.bundle_writer import BundleWriter, int8_form_for
from czsl_export.gpu_encoder import Reference
from czsl_export.inference.deployment import deployed_scorer, with_background
from czsl_export.parity import Answers, Photos
from czsl_export.quantization.scorer_compression import compress
from czsl_export.search.candidates import BUNDLES, Candidate
from czsl_export.search.measure import CandidateMeasurer
from czsl_export.search.space import EncoderShape, explore, explore_self, explore_student
from czsl_export.search.students import Students
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import calibrate
from czsl_runtime.manifest import Int8Form, Precision
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Run
from czsl_train.training.distillation import Teacher, shares_text
from czsl_train.training.time_limit import OutOfTime
from czsl_train.training.trained_model import TrainedModel

# The precisions that a backend is fast in, by its kind of int8.
_FAST_PRECISIONS: dict[Int8Form | None, tuple[Precision, ...]] = {
    "cpu": ("fp32", "int8"),
    "tensorrt": ("fp16", "int8"),
    None: ("fp16",),
}
# From this many values, the pair matrix no longer fits a cache, and reading it is worth saving.
_LARGE_MATRIX = 1 << 22
# The share of the time left that a variant may train for, if others may follow.
_TIME_SHARE = 0.6
_STOPPING = "Stopping the search, and choosing among the candidates so far. To go on later, run it again with --force."
_STOPPED = "The search was stopped."


@dataclass(frozen=True, eq=False)
class _WrittenBundle:
    name: str
    folder: str
    variant: EncoderSpec
    precision: Precision
    run: Run
    queries: Array

    def is_milder_than(self, other: "_WrittenBundle") -> bool:
        precisions = get_args(Precision)  # from the most exact
        is_as_exact = precisions.index(self.precision) <= precisions.index(other.precision)
        return is_as_exact and self.variant.is_milder_than(other.variant)


class Search:
    """Fits cheaper variants of a run, and writes each as candidate bundles into the empty bundles/ of `folder`.

    The last variant should be done by `deadline`, a `time.monotonic()`. `measurer` measures each bundle as soon as it
    is written, so that the time limit covers that too. It is None if the backend cannot run here.

    Attributes:
        untried: Why each candidate that was left out was not made, by name.
        is_stopped: Whether Ctrl-C ended it.
    """

    def __init__(
        self,
        teacher: Teacher,
        students: Students,
        folder: Path,
        backend: str,
        deployment: Deployment,
        budget: Budget,
        deadline: float,
        measurer: CandidateMeasurer | None,
    ) -> None:
        self._teacher = teacher
        self._folder = folder / BUNDLES
        self._students = students
        self._backend = backend
        self._deployment = deployment
        self._budget = budget
        self._deadline = deadline
        self._measurer = measurer

        self.untried: dict[str, str] = {}
        self._written: list[_WrittenBundle] = []
        self.is_stopped = False
        # Of the variant that was last tried. An encoder that is fine-tuned plans its own time, and counts for none.
        self._training_seconds = 0.0
        self._export_seconds = 0.0
        self._last_shape = EncoderShape.of(teacher.model)

        needs_background = len(teacher.model.task.background_photos) and deadline > time.monotonic()
        if needs_background and not (teacher.examples.background or deployment.background):
            raise CzslError("A candidate must embed the run's background photos, which have moved. Add --background.")
        self._dense, self._calibration = deployed_scorer(teacher.run, teacher.model, deployment)
        if not teacher.val.paths and self._calibration.rejection:
            # Without labelled photos it cannot be fitted again, and it would take another encoder's noise for distance.
            rejection = dataclasses.replace(self._calibration.rejection, distance=None)
            self._calibration = dataclasses.replace(self._calibration, rejection=rejection)
            self._dense = self._calibration.applied_to(self._dense)
        self._val = Photos.of(teacher.val, "val", teacher.run)
        self._original = EncoderSpec.of(teacher.run.record.config)
        self._photos = [*teacher.val.paths, *teacher.held_out]
        self._original_queries = teacher.queries(self._photos)
        self._scorer_form = self._choose_scorer_form()

    def run(self, students: Sequence[str]) -> None:
        """Write the run as trained, then any distilled students, and then ever cheaper variants.

        `students` are the folders of distilled runs, or backbones to distil into.
        """
        teacher = self._teacher
        distilled = []
        backbones = []
        for name in students:
            if RUN_FORMAT.matches(Path(name)):
                distilled.append(self._open_student(name))
            else:
                backbones.append(name)

        self._write_bundles(self._original, "as trained", teacher.run, teacher.model, self._original_queries)
        self._export_seconds /= 2  # a variant is much smaller
        for student in distilled:
            folder = student.run.folder.resolve()
            queries = student.queries(self._photos)
            variant = EncoderSpec(str(folder), student.run.record.framing.size)
            self._write_bundles(variant, f"student {folder.name}", student.run, student.model, queries)

        try:
            if teacher.teaches_itself:
                # Without labels a student loses more, and the budget does not say how much it may.
                points = self._budget.max_auc_drop if self._val.images and not self._budget.min_agreement else 0
                explore_self(self._original, self._last_shape, self._try_variant, points)
            else:
                explore(self._original, self._last_shape, self._try_variant)
            for backbone in backbones:
                explore_student(backbone, teacher.run.record.framing.size, lambda: self._last_shape, self._try_variant)
        except KeyboardInterrupt:  # between two variants
            log.warning(_STOPPING)
            self.is_stopped = True

    def add_gpu_encoder(self, name: str, bundle: Bundle, photos: Photos, run_answers: Answers) -> None:
        """Give a candidate's staged copy an encoder for GPUs, and record its parity on the first held-out `photos`."""
        written = next(written for written in self._written if written.name == name)
        writer = self._bundle_writer(written.run, Model.load(written.run))
        writer.add_gpu_encoder(bundle, Reference(photos, written.queries[: len(photos.images)], run_answers))

    def candidates(self) -> tuple[Candidate, ...]:
        """List the bundles written so far, the reference first."""
        return tuple(self._as_candidate(written) for written in self._written)

    def _try_variant(self, variant: EncoderSpec, followers: int = 0) -> bool | None:
        """Train the variant, write its bundles, and tell whether it keeps to the budget in fp32.

        It leaves time for the `followers` that may come after it.
        """
        name = variant.name
        if variant.backbone != self._original.backbone:
            name = f"{portable_name(variant.backbone)}, {name}"
        if self.is_stopped:
            self.untried[name] = _STOPPED
            return None
        if self._training_time() < self._training_seconds:
            self.untried[name] = str(OutOfTime())
            return None

        log.info("Trying %s, with %.0f minutes of the search left", name, (self._deadline - time.monotonic()) / 60)
        try:
            self._teacher.queries(self._teacher.examples.paths)  # once, and before the time is shared out
            start = time.monotonic()
            student = self._train(variant, _TIME_SHARE if followers else 1)
            self._training_seconds = time.monotonic() - start if variant.adapt == "none" else 0.0
            queries = np.concatenate([student.run.validation().queries, student.queries(self._teacher.held_out)])
            self._write_bundles(variant, name, student.run, student.model, queries)
        except CzslError as error:
            self.untried[name] = str(error)
            return None
        except KeyboardInterrupt:
            log.warning(_STOPPING)
            self.untried[name] = _STOPPED
            self.is_stopped = True
            return None

        self._last_shape = EncoderShape.of(student.model)
        return self._is_within_budget(name, queries)

    def _training_time(self) -> float:
        """Count the seconds left, less those for one more variant's bundles and for writing the selected one."""
        return self._deadline - time.monotonic() - 2 * self._export_seconds

    def _train(self, variant: EncoderSpec, share: float) -> TrainedModel:
        """Train for a `share` of the time left, or for all of it if that would be too short."""
        try:
            return self._students.train(variant, time.monotonic() + share * self._training_time())
        except OutOfTime:
            if share == 1:
                raise
            return self._train(variant, 1)

    def _is_within_budget(self, name: str, queries: Array) -> bool:
        """Judge the queries of the held-out photos roughly, only to tell whether a cheaper variant is worth trying."""
        run = Answers.ranked(self._backend, self._dense, self._original_queries)
        variant = Answers.ranked(self._backend, self._dense, queries)
        agreement = variant.agreement(run)
        log.info("%s agrees with the run for %.1f%% of the photos in fp32", name, 100 * agreement)
        if agreement < (self._budget.min_agreement or 0):
            return False

        val = self._val
        if not val.images:
            return True
        before, after = (
            each.first(len(val.images)).sweep(val, self._budget.world).metrics().merit for each in (run, variant)
        )
        drop = 100 * (before - after)
        log.info("It loses %.2f points", drop)
        return drop <= self._budget.max_auc_drop

    def _open_student(self, folder: str) -> TrainedModel:
        student = TrainedModel(Run.open(folder))
        if not shares_text(student.model, self._teacher.model):
            raise CzslError(
                f"{folder} was not distilled from {self._teacher.run.folder} with a frozen text side. Use distill."
            )
        teacher = self._teacher
        learned = student.run.learned()
        own = np.setdiff1d(learned.checksums, teacher.run.learned().checksums)
        if student.run.is_memorised(teacher.val).any() or np.isin(learned.identify(teacher.held_out), own).any():
            raise CzslError(f"{folder} learned from photos that it would be judged on. Distill it without them.")
        return student

    def _write_bundles(self, variant: EncoderSpec, name: str, run: Run, model: Model, queries: Array) -> None:
        """Write and measure a variant's bundle in each precision that the backend is fast in."""
        start = time.monotonic()
        writer = self._bundle_writer(run, model)
        int8_form = int8_form_for(self._backend)
        for precision, scorer_form in self._formats(int8_form):
            number = len(self._written) + 1
            written = _WrittenBundle(
                self._unique_name(name, precision, scorer_form), f"{number:02}", variant, precision, run, queries
            )
            folder = self._folder / written.folder
            try:
                with staged_folder(folder, ()) as staging:
                    staged = writer.write(staging, precision, scorer_form, int8_form)
            except CzslError as error:
                if not self._written:  # nothing can be measured without the reference
                    raise
                self.untried[written.name] = str(error)
                continue
            self._written.append(written)
            if self._measurer:
                bundle = dataclasses.replace(staged, folder=folder.absolute())
                has_same_queries = precision == "fp32" and self._backend == "onnx-cpu"
                self._measurer.add(self._as_candidate(written), bundle, queries if has_same_queries else None)
        self._export_seconds = time.monotonic() - start

    def _bundle_writer(self, run: Run, model: Model) -> BundleWriter:
        """All variants share the teacher's text embeddings, but each encoder needs an operating point of its own."""
        scorer = self._dense
        calibration = self._calibration
        held_out = run.calibration_photos()
        if run is not self._teacher.run and len(held_out.labels):  # with no labels, the teacher's has to do
            scorer = with_background(scorer, run, model, self._deployment)
            scorer, calibration = calibrate(scorer, held_out, calibration.goal)
        return BundleWriter(run, model, scorer, calibration, self._deployment, self._teacher.examples.paths)

    def _formats(self, int8_form: Int8Form | None) -> list[tuple[Precision, ScorerForm]]:
        """List the precision and scorer form of each bundle of a variant. The first of all is the plain reference."""
        formats = [(precision, self._scorer_form) for precision in _FAST_PRECISIONS[int8_form]]
        if not self._written and ("fp32", "dense") not in formats:
            formats.insert(0, ("fp32", "dense"))
        return formats

    def _unique_name(self, variant_name: str, precision: Precision, scorer_form: ScorerForm) -> str:
        name = f"{variant_name}, {precision}"
        if scorer_form != "dense":
            name += f", {scorer_form} scorer"
        if any(written.name == name for written in self._written):
            name += f" ({len(self._written) + 1})"
        return name

    def _as_candidate(self, written: _WrittenBundle) -> Candidate:
        milder = [other.name for other in self._written if other is not written and other.is_milder_than(written)]
        record = written.run.record
        learned_labels = written.run is not self._teacher.run and "labels" in record.config.losses
        return Candidate(written.name, written.folder, tuple(milder), learned_labels)

    def _choose_scorer_form(self) -> ScorerForm:
        """Choose the fastest form that keeps the top pairs, if the matrix is large enough to matter."""
        fusion = self._dense.fusion
        if not fusion.pair_queries or len(self._dense.pairs) * self._dense.width < _LARGE_MATRIX:
            return "dense"
        forms: list[ScorerForm] = []
        if fusion.space == "log":
            forms.append("shortlist")
        forms.append("int8" if int8_form_for(self._backend) else "fp16")
        for form in forms:
            try:
                compress(self._dense, form, self._original_queries)
            except CheckFailed as error:
                self.untried[f"{form} scorer"] = str(error)
            else:
                return form
        return "dense"
