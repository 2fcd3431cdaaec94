"""Makes ever cheaper candidates from a run, until they leave the budget or time runs out."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from czsl_core.errors import CheckFailed, CzslError
from czsl_core.formatting import portable_name
from czsl_core.io.atomic_dir import staged_folder
from czsl_core.log import log
from czsl_core.metrics import BiasSweep
from czsl_core.types import Array, World
from czsl_export.bundle_writer import Bundler, int8_form
from czsl_export.quantization.scorer_compression import compress
from czsl_export.search.candidates import BUNDLES, Budget, Candidate
from czsl_export.search.measure import CandidateMeasurer
from czsl_export.search.space import Shape, Variant, explore, explore_student
from czsl_runtime.bundle import Bundle, Int8Form, Precision
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import protocol_scorer
from czsl_train.inference.torch_backend import deployed_scorer
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Run
from czsl_train.training.distillation import Teacher, shares_text

_FAST_IN: dict[Int8Form | None, tuple[Precision, ...]] = {
    "cpu": ("fp32", "int8"),
    "tensorrt": ("fp16", "int8"),
    None: ("fp16",),
}
# From this many values, the pair matrix no longer fits a cache, and reading it is worth saving.
_LARGE_MATRIX = 1 << 22


@dataclass(frozen=True)
class _Made:
    name: str
    folder: str
    variant: Variant
    precision: Precision


class Search:
    """Writes bundles under `folder`. A `judge` measures each at once, so that the time limit covers that too."""

    def __init__(
        self,
        teacher: Teacher,
        folder: Path,
        backend: str,
        world: World,
        feasible: bool,
        budget: Budget,
        deadline: float,
        judge: CandidateMeasurer | None,
    ) -> None:
        self._teacher, self._folder, self._world, self._judge = teacher, folder / BUNDLES, world, judge
        self._backend, self._budget, self._deadline = backend, budget.max_auc_drop / 100, deadline
        self._made: list[_Made] = []
        self._last_seconds, self._last_shape = 0.0, Shape.of(teacher.model)
        self.untried: dict[str, str] = {}
        model, config = teacher.model, teacher.run.record.config
        self._dense = deployed_scorer(teacher.run, model.build_scorer(model.candidates(world)), feasible)[0]
        self._original = Variant(config.backbone, model.backbone.preprocessing.size, config.blocks, config.merge_before)
        self._queries = teacher.queries(teacher.val.paths)
        self._merit, self._scorer_form = self._sweep(self._queries).metrics().merit, self._choose_scorer()

    def candidates(self) -> tuple[Candidate, ...]:
        return tuple(map(self._candidate, self._made))

    def run(self, students: Sequence[str]) -> None:
        """`students` are distilled runs, or backbones to distil into."""
        teacher = self._teacher
        distilled = [self._open_student(student) for student in students if RUN_FORMAT.matches(Path(student))]
        self._write(self._original, "", teacher.run, teacher.model, self._queries)
        for student in distilled:
            folder, queries = student.run.folder.resolve(), student.queries(teacher.val.paths)
            variant = Variant(str(folder), student.run.record.framing.size)
            self._write(variant, f"student {folder.name}", student.run, student.model, queries)
        explore(self._original, self._last_shape, self._refit, self._budget)
        for backbone in (student for student in students if not RUN_FORMAT.matches(Path(student))):
            explore_student(backbone, self._original.image_size, lambda: self._last_shape, self._refit, self._budget)

    def _refit(self, variant: Variant) -> float:
        """Fit heads to the variant, write its bundles, and return the AUC that it loses in fp32."""
        teacher, start = self._teacher, time.monotonic()
        is_own = variant.backbone == self._original.backbone
        name = variant.name if is_own else f"{portable_name(variant.backbone)}, {variant.name}"
        if start + self._last_seconds > self._deadline:
            self.untried[name] = "The search was stopped." if self._deadline < 0 else "The time limit was reached."
            return math.inf
        log.info("Trying %s", name)
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                teacher.teach(Path(folder) / "run", teacher.student_config(variant.settings()))
                run = Run.open(Path(folder) / "run")
                model, queries = Model.load(run), run.validation().queries
                self._write(variant, name, run, model, queries)
        except CzslError as error:
            self.untried[name] = str(error)
            return math.inf
        except KeyboardInterrupt:
            log.warning("Stopping the search, and choosing among the candidates so far.")
            self.untried[name], self._deadline = "The search was stopped.", -math.inf
            return math.inf
        self._last_seconds, self._last_shape = time.monotonic() - start, Shape.of(model)
        drop = self._merit - self._sweep(queries).metrics().merit
        log.info("%s loses %.2f points in fp32", name, 100 * drop)
        return drop

    def _open_student(self, folder: str) -> Teacher:
        student = Teacher(Run.open(folder), self._teacher.dataset)
        if not shares_text(student.model, self._teacher.model):
            raise CzslError(f"{folder} was not distilled from {self._teacher.run.folder}. Make it with distill.")
        return student

    def _write(self, variant: Variant, name: str, run: Run, model: Model, queries: Array) -> None:
        """A bundle in each precision that the backend is fast in. The first of all is the plain reference."""
        form = int8_form(self._backend)
        bundler = Bundler(run, model, self._dense, self._world, self._teacher.train.paths)
        kinds: list[tuple[Precision, ScorerForm]] = [(precision, self._scorer_form) for precision in _FAST_IN[form]]
        if not self._made:
            kinds = list(dict.fromkeys([("fp32", "dense"), *kinds]))
        for precision, scorer in kinds:
            label = ", ".join([name or "as trained", precision, *([f"{scorer} scorer"] if scorer != "dense" else [])])
            if any(made.name == label for made in self._made):
                label += f" ({len(self._made) + 1})"
            made, folder = _Made(label, f"{len(self._made) + 1:02}", variant, precision), self._folder
            try:
                with staged_folder(folder / made.folder, ()) as staging:
                    bundler.write(staging, precision, scorer, form)
            except CzslError as error:
                if not self._made:
                    raise
                self.untried[label] = str(error)
                continue
            self._made.append(made)
            if self._judge:
                is_known = precision == "fp32" and self._backend == "onnx-cpu"
                self._judge.add(self._candidate(made), Bundle.open(folder / made.folder), queries if is_known else None)

    def _candidate(self, made: _Made) -> Candidate:
        rank = get_args(Precision).index  # from the most exact
        milder = (
            other.name
            for other in self._made
            if other is not made
            and other.variant.is_milder_than(made.variant)
            and rank(other.precision) <= rank(made.precision)
        )
        return Candidate(made.name, made.folder, tuple(milder))

    def _sweep(self, queries: Array) -> BiasSweep:
        val = self._teacher.val
        return protocol_scorer(self._dense, "closed", val.pairs).sweep(queries, val.labels)

    def _choose_scorer(self) -> ScorerForm:
        """The fastest form that keeps the top pairs, if the matrix is large enough to matter."""
        fusion, forms = self._dense.fusion, list[ScorerForm]()
        if fusion.pair_queries and len(self._dense.pairs) * self._dense.width >= _LARGE_MATRIX:
            forms += ["shortlist"] if fusion.space == "log" else []
            forms += ["fp16"] if self._backend == "onnx-cuda" else ["int8"]
        for form in forms:
            try:
                compress(self._dense, form, self._queries)
            except CheckFailed as error:
                self.untried[f"{form} scorer"] = str(error)
            else:
                return form
        return "dense"
