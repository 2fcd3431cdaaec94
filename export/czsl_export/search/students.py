"""Trains the students of a search, and keeps them until it ends, so that the same command goes on where it stopped."""

import hashlib
import shutil
from pathlib import Path

from czsl_core.log import log
from czsl_train.adaptation.recipe import typical_aspect_ratio
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.config import TrainConfig
from czsl_train.run import Run
from czsl_train.training.distillation import Teacher
from czsl_train.training.trained_model import TrainedModel

_MAX_TOKEN_GRID = 4


class Students:
    """The runs of a search that was given `minutes`, in a hidden folder beside its bundle `out`, which it has claimed.

    A self-distilled student starts from the one before if that was milder, and otherwise from the teacher.
    """

    def __init__(self, teacher: Teacher, out: Path, minutes: float) -> None:
        self._teacher = teacher
        self._folder = out.with_name(f".{out.name}.students")
        self._search = (teacher.fingerprint, teacher.dataset and teacher.dataset.fingerprint(), minutes)
        self._parent = teacher.run

    def train(self, variant: EncoderSpec, deadline: float) -> TrainedModel:
        """Train a variant until about `deadline`, a `time.monotonic()`, or continue or reuse an earlier try's."""
        config = self._config(variant)
        if not EncoderSpec.of(self._parent.record.config).is_milder_than(variant):
            self._parent = self._teacher.run
        key = repr((self._search, self._parent.weights_checksum, config))
        folder = self._folder / hashlib.sha256(key.encode()).hexdigest()[:16]
        previous = Run.to_resume(folder)
        if previous:
            log.info("Going on from an earlier search, which had trained %d epochs", len(previous.record.history))
        if not (previous and previous.record.finished):
            self._teacher.teach(
                folder, previous.record.config if previous else config, previous, self._parent, deadline
            )
        run = Run.open(folder)
        if run.record.has_teachers_heads:
            self._parent = run
        return TrainedModel(run)

    def delete(self) -> None:
        """Delete all of them, with those of any other search for the same bundle."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _config(self, variant: EncoderSpec) -> TrainConfig:
        teacher = self._teacher
        config = teacher.student_config(vars(variant))
        if not teacher.lends_heads_to(config):
            return config.updated({"token_grid": _MAX_TOKEN_GRID})
        # A run that crops or pads has chosen its field of view.
        is_free = config.resize == "squash" and config.aspect_ratio == 1 and not config.merge_before
        if is_free and teacher.model.tower.takes_any_aspect_ratio:
            return config.updated({"aspect_ratio": typical_aspect_ratio(teacher.examples.paths, config.bit_depth)})
        return config
