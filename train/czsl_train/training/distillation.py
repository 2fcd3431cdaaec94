"""Trains a cheaper image side to give a run's queries, while the run's text side stays as it is."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from czsl_core.data.dataset import Dataset
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_train.backbones import load_backbone
from czsl_train.config import TrainConfig
from czsl_train.devices import choose_device
from czsl_train.model import Model
from czsl_train.run import RUN_FORMAT, Epoch, Run
from czsl_train.training.distributed import Distributed
from czsl_train.training.features import FeatureSource
from czsl_train.training.fit import check_resumable, run_epochs
from czsl_train.training.losses import UNLABELLED, DistillationLoss, TeacherTargets

# Whatever the teacher was trained with, a student learns like this unless told otherwise.
_LEARNING: dict[str, Any] = {
    **{"epochs": 10, "batch_size": 64, "accumulate": 1, "learning_rate": 5e-4, "schedule": "cosine"},
    **{"weight_decay": 0.0, "augment": False, "min_epoch_steps": 0},
}
_NEW_TOWER: dict[str, Any] = {"image_size": None, "blocks": None, "merge_before": (), "layers": None, "adapt": "none"}
_CPU = torch.device("cpu")


class Teacher:
    """A run and the photos that it teaches with. Its queries are computed once, for any number of students."""

    def __init__(self, run: Run, dataset: Dataset, unlabelled: Sequence[StrPath] = ()) -> None:
        self.run, self.dataset = run, dataset
        self.train, self.val = (run.held_out(dataset, name) for name in ("train", "val"))
        self._unlabelled = _unlabelled_photos(unlabelled, dataset)
        names = [path.name for path in self._unlabelled]
        self.fingerprint = hashlib.sha256(repr((run.weights_checksum, names)).encode()).hexdigest()

    @cached_property
    def model(self) -> Model:
        return Model.load(self.run)

    @cached_property
    def lesson(self) -> TeacherTargets:
        paths = (*self.train.paths, *self._unlabelled)
        log.info("The teacher looks at %d photos, %d of them unlabelled", len(paths), len(self._unlabelled))
        unknown = np.full((len(self._unlabelled), 2), UNLABELLED)
        return TeacherTargets(paths, self.queries(paths), np.concatenate([self.train.labels, unknown]))

    def queries(self, photos: Sequence[Path]) -> Array:
        model, config = self.model, self.run.record.config
        model.place(
            choose_device(local_rank=Distributed.from_environment().local_rank) if config.device != "cpu" else _CPU
        )
        features = FeatureSource(model, config)
        features.prepare((), photos)
        queries = features.queries(photos)
        model.place(_CPU)
        return queries

    def student_config(self, settings: Mapping[str, Any]) -> TrainConfig:
        config = self.run.record.config
        start = dict(_LEARNING)
        if settings.get("backbone", config.backbone) != config.backbone:
            start |= {**_NEW_TOWER, "text_tower": config.text_tower or config.backbone}
        elif isinstance(blocks := settings.get("blocks"), int) and config.layers and 0 < blocks <= config.layers[-1]:
            # The depths that are read move up in step.
            start["layers"] = sorted({-(-(n + 1) * blocks // (config.layers[-1] + 1)) - 1 for n in config.layers})
        return config.updated(start).updated(settings)

    def teach(self, out: Path, config: TrainConfig, previous: Run | None = None) -> Epoch:
        team, source = Distributed.from_environment(), self.run.record
        device = choose_device(config.device, team.local_rank)
        team.join(device)
        with team.main_process_first():
            backbone, config = load_backbone(config, (previous or self.run).record.towers)
            record = dataclasses.replace(
                source,
                config=config,
                framing=backbone.preprocessing,
                towers=backbone.sources,
                data_fingerprint=self.dataset.fingerprint(),
                history=(),
                teacher=self.fingerprint,
                untrained=None,
            )
            if previous:
                record = check_resumable(record, previous)
            torch.manual_seed(config.seed)
            student = Model(backbone, record, self.model.task)
            is_same_tower = config.backbone == source.config.backbone
            _adopt_text(student, self.model, is_same_tower)
            if is_same_tower:
                _adopt_adaptation(student, self.run)
            lesson = self.lesson
        return run_epochs(
            out, student, record, lambda: DistillationLoss(student, lesson), self.val, previous, team, device
        )


def distill_run(
    teacher: Teacher, out: Path, settings: Mapping[str, Any], resume: bool = False, force: bool = False
) -> Epoch:
    if out.resolve() == teacher.run.folder.resolve():
        raise CzslError("The student would replace its teacher. Choose another --out.")
    previous = Run.to_resume(out) if resume else None
    if previous is None:
        RUN_FORMAT.check_target(out, force)
    config = previous.record.config.updated(settings) if previous else teacher.student_config(settings)
    return teacher.teach(out, config, previous)


def shares_text(student: Model, teacher: Model) -> bool:
    if student.vocabulary != teacher.vocabulary:
        return False
    ours, theirs = (model.build_scorer(teacher.task.known_pairs[:8]) for model in (student, teacher))
    return ours.fusion == theirs.fusion and all(
        matrix.shape == theirs.matrices[name].shape and np.allclose(matrix, theirs.matrices[name], atol=1e-5)
        for name, matrix in ours.matrices.items()
    )


def _unlabelled_photos(folders: Sequence[StrPath], dataset: Dataset) -> list[Path]:
    """Without the data set's own, so that no validation or test photo is trained on."""
    own = {path.resolve() for split in dataset.splits.values() for path in split.paths} if folders else set()
    photos = []
    for folder in folders:
        if not (found := [path for path in find_photos(Path(folder)) if path.resolve() not in own]):
            raise CzslError(f"{folder} holds no images besides the data set's. Give --unlabelled a folder of others.")
        photos += found
    return photos


def _adopt_text(student: Model, teacher: Model, is_same_tower: bool) -> None:
    """Copy and freeze what the text matrices depend on. On the same tower, the heads start as the teacher's too."""
    ours, theirs, text = student.method.state_dict(), teacher.method.state_dict(), teacher.text_parameters()
    shared = {name for name, value in theirs.items() if name in ours and ours[name].shape == value.shape}
    if not is_same_tower:
        shared &= text | {name for name, _ in teacher.method.named_buffers()}
    student.method.load_state_dict({name: theirs[name] for name in shared}, strict=False)
    for name, parameter in student.method.named_parameters():
        parameter.requires_grad_(name not in text)
    if not shares_text(student.eval(), teacher):
        raise CzslError(
            "This student cannot keep its teacher's text matrices. Leave the settings of the method and the text tower "
            "as they are. A probe's matrices also fix the width of the tower, so train that anew."
        )


def _adopt_adaptation(student: Model, teacher: Run) -> None:
    """Start from what the teacher's tower learned, in the blocks that learn again."""
    ours, theirs = student.weights(), teacher.weights()
    adapted = (name for name in ours.keys() & theirs.keys() if name.startswith("tower."))
    student.set_weights(ours | {name: theirs[name] for name in adapted if theirs[name].shape == ours[name].shape})
