"""Knowledge distillation: trains a cheaper image encoder to reproduce a run's queries.

The student keeps its teacher's text embeddings, so one scorer serves both.
"""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from czsl_core.data.csv_reader import lists_only_pairs
from czsl_core.data.dataset import Dataset, Split
from czsl_core.data.unlabelled import held_out_photos, is_unlabelled_folder
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_train.backbones import load_backbone
from czsl_train.config import TrainConfig
from czsl_train.devices import choose_device
from czsl_train.model import IMAGE_ENCODER_PREFIX, Model
from czsl_train.run import Epoch, Run, RunRecord
from czsl_train.training.distributed import Distributed
from czsl_train.training.features import FeatureSource
from czsl_train.training.fit import fit_model
from czsl_train.training.losses import UNLABELLED, DistillationLoss, SelfDistillationLoss, TeacherTargets
from czsl_train.training.resume import find_previous_run, resumed_record
from czsl_train.training.self_distillation import start_from

# Whatever the teacher was trained with, a student learns like this unless told otherwise.
_STUDENT_DEFAULTS: dict[str, Any] = {
    "epochs": 10,
    "patience": None,
    "batch_size": 64,
    "accumulate": 1,
    "learning_rate": 5e-4,
    "schedule": "cosine",
    "weight_decay": 0.0,
    "augment": False,
    "min_epoch_steps": 0,
}
# An image-text model that learns from itself starts close, and each step runs its whole encoder.
_SELF_DEFAULTS: dict[str, Any] = {
    "adapt": "self",
    "adapt_learning_rate": 7e-4,
    "lora_rank": 16,
    "epochs": 1,
    "batch_size": 8,
    "min_epoch_steps": 120,
    "dropout": 0.0,
}
# The teacher's values of these settings mean nothing for another backbone.
_NEW_BACKBONE_DEFAULTS: dict[str, Any] = {
    "image_size": None,
    "blocks": None,
    "merge_before": (),
    "layers": None,
    "adapt": "none",
    "skip_blocks": (),
    "mlp_share": 1.0,
}
# How many pairs' text embeddings are compared to tell whether two models share them.
_COMPARED_PAIRS = 8
_NO_PHOTOS = Split(paths=(), labels=np.empty((0, 2), np.int64), pairs=np.empty((0, 2), np.int64))


class TrainedModel:
    """A run, whose model is loaded when it is first needed."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def model(self) -> Model:
        """The run's model, on the CPU."""
        return Model.load(self.run)

    def queries(self, photos: Sequence[Path]) -> Array:
        """Embed photos as queries [N, Q, D], on a GPU if there is one and the run was not set to the CPU."""
        model = self.model
        config = self.run.record.config
        device_name = "cpu" if config.device == "cpu" else "auto"
        model.place(choose_device(device_name, Distributed.from_environment().local_rank))
        features = FeatureSource(model, config)
        features.prepare((), photos)
        queries = features.queries(photos)
        model.place(torch.device("cpu"))  # leaves the GPU's memory to the student
        return queries


class Teacher(TrainedModel):
    """A run and the photos to distill it on. Its targets are computed once, for any number of students.

    `dataset` has training and validation splits, or is None if there are only the folders of `unlabelled` photos.

    Attributes:
        train: The training split, in the run's vocabulary, as is `val`.
        held_out: The unlabelled photos that `hold_out` keeps from the students, to judge them on.
        photos: All that students learn from, the labelled ones first.
        fingerprint: Identifies the run's weights and the unlabelled photos. A student's record stores it.
    """

    def __init__(
        self, run: Run, dataset: Dataset | None, unlabelled: Sequence[StrPath] = (), hold_out: bool = False
    ) -> None:
        super().__init__(run)
        self.dataset = dataset
        self.train = run.split(dataset, "train") if dataset else _NO_PHOTOS
        self.val = run.split(dataset, "val") if dataset else _NO_PHOTOS

        found = _find_unlabelled_photos(unlabelled, dataset)
        self.held_out = held_out_photos(found, required=dataset is None) if hold_out else []
        excluded = set(self.held_out)
        self._unlabelled = [path for path in found if path not in excluded]
        self.photos = (*self.train.paths, *self._unlabelled)
        if not self.photos:
            raise CzslError("There are no photos to distill on. Give a folder of them as DATA, or as --unlabelled.")
        names = [path.name for path in self._unlabelled]
        identity = repr((run.weights_checksum, names))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    @classmethod
    def open(cls, run: StrPath, data: StrPath, unlabelled: Sequence[StrPath], hold_out: bool = False) -> "Teacher":
        """Open a run with `data` that is a labelled data set, a plain folder of photos, or a CSV of pairs alone."""
        source = Run.open(run)
        if is_unlabelled_folder(Path(data)):
            log.info("%s is a plain folder of photos, so no labels are used", data)
            return cls(source, None, [data, *unlabelled], hold_out)
        dataset = None if lists_only_pairs(Path(data)) else source.load_data(data)
        return cls(source, dataset, unlabelled, hold_out)

    @property
    def teaches_itself(self) -> bool:
        """Whether a student of the same backbone is self-distilled, instead of getting new heads."""
        config = self.run.record.config
        return config.adapt in ("none", "self") and self.model.backbone.aligned

    @cached_property
    def targets(self) -> TeacherTargets:
        """The teacher's queries for the training photos and the unlabelled ones."""
        paths = self.photos
        log.info("Computing teacher targets for %d photos, %d of them unlabelled", len(paths), len(self._unlabelled))
        no_labels = np.full((len(self._unlabelled), 2), UNLABELLED)
        labels = np.concatenate([self.train.labels, no_labels])
        return TeacherTargets(paths, self.queries(paths), labels)

    def student_config(self, settings: Mapping[str, Any]) -> TrainConfig:
        """Derive a student's config from the teacher's and from the `settings` in which it differs."""
        config = self.run.record.config
        defaults = dict(_STUDENT_DEFAULTS)
        blocks = settings.get("blocks")
        if settings.get("backbone", config.backbone) != config.backbone:
            defaults |= _NEW_BACKBONE_DEFAULTS
            defaults["text_tower"] = config.text_tower or config.backbone
        elif blocks is None and settings.get("adapt", "self") == "self" and self.teaches_itself:
            defaults |= _SELF_DEFAULTS
        elif isinstance(blocks, int) and config.layers and 0 < blocks <= config.layers[-1]:
            defaults["layers"] = _rescale_layers(config.layers, blocks)
        return config.updated(defaults).updated(settings)

    def teach(self, out: Path, config: TrainConfig, previous: Run | None = None, parent: Run | None = None) -> Epoch:
        """Train a student whose `config` came from `student_config`, write it as a run, and return its last epoch.

        `previous` is its unfinished run, to be continued. `parent` is an earlier student, whose weights a
        self-distilled one starts from in place of the teacher's.
        """
        distributed = Distributed.from_environment()
        device = choose_device(config.device, distributed.local_rank)
        distributed.init_process_group(device)
        with distributed.main_process_first():
            student, record = self._build_student(config, previous)
            is_self_distilled = config.adapt == "self"
            if is_self_distilled and not previous:
                start_from(student, parent or self.run, self.photos)
            targets = self.targets
        make_objective = partial(SelfDistillationLoss if is_self_distilled else DistillationLoss, student, targets)
        return fit_model(out, student, record, make_objective, self.val, previous, distributed, device)

    def _build_student(self, config: TrainConfig, previous: Run | None) -> tuple[Model, RunRecord]:
        """Build the student with all that it can take from the teacher, and the record of its run."""
        pinned_weights = (previous or self.run).record.towers
        backbone, config = load_backbone(config, pinned_weights)
        record = dataclasses.replace(
            self.run.record,
            config=config,
            framing=backbone.preprocessing,
            towers=backbone.sources,
            data_fingerprint=self.dataset.fingerprint() if self.dataset else self.fingerprint,
            history=(),
            teacher=self.fingerprint,
            untrained=None,
        )
        if previous:
            record = resumed_record(record, previous)

        torch.manual_seed(config.seed)
        task = self.model.task
        if task.folds:
            task = dataclasses.replace(task, folds=task.folds.for_student())
        student = Model(backbone, record, task)
        is_same_backbone = config.backbone == self.run.record.config.backbone
        _copy_method_weights(student, self.model, is_same_backbone)
        if is_same_backbone:
            _copy_finetuned_weights(student, self.run)
        return student, record


def distill_run(
    teacher: Teacher, out: Path, settings: Mapping[str, Any], resume: bool = False, force: bool = False
) -> Epoch:
    """Start or resume a student's run. This is the body of `czsl_train.distill`, which describes the arguments."""
    if out.resolve() == teacher.run.folder.resolve():
        raise CzslError("The student would replace its teacher. Choose another --out.")
    previous = find_previous_run(out, resume, force)
    config = previous.record.config.updated(settings) if previous else teacher.student_config(settings)
    return teacher.teach(out, config, previous)


def shares_text(student: Model, teacher: Model) -> bool:
    """Tell whether one scorer can serve two models in evaluation mode, judging by the embeddings of a few pairs."""
    if student.vocabulary != teacher.vocabulary:
        return False
    pairs = teacher.task.known_pairs[:_COMPARED_PAIRS]
    student_scorer = student.build_scorer(pairs)
    teacher_scorer = teacher.build_scorer(pairs)
    if student_scorer.fusion != teacher_scorer.fusion:
        return False
    for name, matrix in student_scorer.matrices.items():
        expected = teacher_scorer.matrices[name]
        if matrix.shape != expected.shape or not np.allclose(matrix, expected, atol=1e-5):
            return False
    return True


def _find_unlabelled_photos(folders: Sequence[StrPath], dataset: Dataset | None) -> list[Path]:
    """List the photos in `folders` without the data set's own, so that no validation or test photo is trained on."""
    if not folders:
        return []
    splits = dataset.splits.values() if dataset else ()
    labelled = {path.resolve() for split in splits for path in split.paths}
    photos = []
    for folder in folders:
        found = [path for path in find_photos(Path(folder)) if path.resolve() not in labelled]
        if not found:
            raise CzslError(f"{folder} holds no images besides the data set's. Give --unlabelled a folder of others.")
        photos.extend(found)
    return photos


def _rescale_layers(layers: Sequence[int], blocks: int) -> list[int]:
    """Move the layers that the heads read to the same relative depths in an image encoder of only `blocks` blocks."""
    old_blocks = layers[-1] + 1
    rescaled = set()
    for layer in layers:
        blocks_before_output = math.ceil((layer + 1) * blocks / old_blocks)
        rescaled.add(blocks_before_output - 1)
    return sorted(rescaled)


def _copy_method_weights(student: Model, teacher: Model, is_same_backbone: bool) -> None:
    """Copy and freeze what the text embeddings depend on. On the same backbone, the heads are copied too."""
    student_state = student.method.state_dict()
    teacher_state = teacher.method.state_dict()
    text_names = teacher.text_parameters()

    common_names = student_state.keys() & teacher_state.keys()
    copied_names = {name for name in common_names if student_state[name].shape == teacher_state[name].shape}
    if not is_same_backbone:
        buffer_names = {name for name, _ in teacher.method.named_buffers()}
        copied_names &= text_names | buffer_names
    student.method.load_state_dict({name: teacher_state[name] for name in copied_names}, strict=False)

    for name, parameter in student.method.named_parameters():
        parameter.requires_grad_(name not in text_names)
    if not shares_text(student.eval(), teacher):
        raise CzslError(
            "This student cannot keep its teacher's text matrices. Leave the settings of the method and the text "
            "encoder as they are. A probe's matrices also fix the width of the image encoder, so train a new probe."
        )


def _copy_finetuned_weights(student: Model, teacher: Run) -> None:
    """Start the image encoder's trainable blocks from the teacher's fine-tuned weights, where it has them."""
    weights = student.weights()
    for name, trained in teacher.weights().items():
        if name.startswith(IMAGE_ENCODER_PREFIX) and name in weights and weights[name].shape == trained.shape:
            weights[name] = trained
    student.set_weights(weights)
