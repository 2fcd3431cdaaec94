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

from czsl_core.data.dataset import Dataset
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
from czsl_train.training.losses import UNLABELLED, DistillationLoss, TeacherTargets
from czsl_train.training.resume import find_previous_run, resumed_record

# Whatever the teacher was trained with, a student learns like this unless told otherwise.
_STUDENT_DEFAULTS: dict[str, Any] = {
    "epochs": 10,
    "batch_size": 64,
    "accumulate": 1,
    "learning_rate": 5e-4,
    "schedule": "cosine",
    "weight_decay": 0.0,
    "augment": False,
    "min_epoch_steps": 0,
}
# The teacher's values of these settings mean nothing for another backbone.
_NEW_BACKBONE_DEFAULTS: dict[str, Any] = {
    "image_size": None,
    "blocks": None,
    "merge_before": (),
    "layers": None,
    "adapt": "none",
}
# How many pairs' text embeddings are compared to tell whether two models share them.
_COMPARED_PAIRS = 8


class Teacher:
    """A run and the photos to distill it on. Its targets are computed once, for any number of students.

    Args:
        run: The trained run.
        dataset: Labelled photos, with training and validation splits.
        unlabelled: Folders of further photos.

    Attributes:
        train: The training split, in the run's vocabulary.
        val: The validation split, likewise.
        fingerprint: Identifies the run's weights and the unlabelled photos. A student's record stores it.

    Raises:
        CzslError: If a split cannot be used, or a folder has no photos besides the data set's.
    """

    def __init__(self, run: Run, dataset: Dataset, unlabelled: Sequence[StrPath] = ()) -> None:
        self.run = run
        self.dataset = dataset
        self.train = run.held_out(dataset, "train")
        self.val = run.held_out(dataset, "val")
        self._unlabelled = _find_unlabelled_photos(unlabelled, dataset)
        names = [path.name for path in self._unlabelled]
        identity = repr((run.weights_checksum, names))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    @cached_property
    def model(self) -> Model:
        """The teacher's model, on the CPU."""
        return Model.load(self.run)

    @cached_property
    def targets(self) -> TeacherTargets:
        """The teacher's queries for the training photos and the unlabelled ones."""
        paths = (*self.train.paths, *self._unlabelled)
        log.info("Computing teacher targets for %d photos, %d of them unlabelled", len(paths), len(self._unlabelled))
        no_labels = np.full((len(self._unlabelled), 2), UNLABELLED)
        labels = np.concatenate([self.train.labels, no_labels])
        return TeacherTargets(paths, self.queries(paths), labels)

    def queries(self, photos: Sequence[Path]) -> Array:
        """Embed photos with the teacher, on a GPU if there is one and the run was not set to the CPU.

        Args:
            photos: N photos.

        Returns:
            [N, Q, D] queries.
        """
        model = self.model
        config = self.run.record.config
        device_name = "cpu" if config.device == "cpu" else "auto"
        model.place(choose_device(device_name, Distributed.from_environment().local_rank))
        features = FeatureSource(model, config)
        features.prepare((), photos)
        queries = features.queries(photos)
        model.place(torch.device("cpu"))  # leaves the GPU's memory to the student
        return queries

    def student_config(self, settings: Mapping[str, Any]) -> TrainConfig:
        """Derive a student's settings from the teacher's.

        Args:
            settings: How the student differs, such as its `backbone`, `image_size` or `blocks`.

        Returns:
            The student's config.

        Raises:
            CzslError: If a setting is unknown or invalid.
        """
        config = self.run.record.config
        defaults = dict(_STUDENT_DEFAULTS)
        blocks = settings.get("blocks")
        if settings.get("backbone", config.backbone) != config.backbone:
            defaults |= _NEW_BACKBONE_DEFAULTS
            defaults["text_tower"] = config.text_tower or config.backbone
        elif isinstance(blocks, int) and config.layers and 0 < blocks <= config.layers[-1]:
            defaults["layers"] = _rescale_layers(config.layers, blocks)
        return config.updated(defaults).updated(settings)

    def teach(self, out: Path, config: TrainConfig, previous: Run | None = None) -> Epoch:
        """Train a student and write it as a run.

        Args:
            out: The folder of the student's run.
            config: The student's settings, as `student_config` gives them.
            previous: The student's unfinished run, to continue it.

        Returns:
            The student's last epoch.

        Raises:
            CzslError: If the student cannot share the teacher's text embeddings, or training fails.
            Interrupted: After Ctrl-C or SIGTERM.
        """
        distributed = Distributed.from_environment()
        device = choose_device(config.device, distributed.local_rank)
        distributed.init_process_group(device)
        with distributed.main_process_first():
            student, record = self._build_student(config, previous)
            targets = self.targets
        make_objective = partial(DistillationLoss, student, targets)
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
            data_fingerprint=self.dataset.fingerprint(),
            history=(),
            teacher=self.fingerprint,
            untrained=None,
        )
        if previous:
            record = resumed_record(record, previous)

        torch.manual_seed(config.seed)
        student = Model(backbone, record, self.model.task)
        is_same_backbone = config.backbone == self.run.record.config.backbone
        _copy_method_weights(student, self.model, is_same_backbone)
        if is_same_backbone:
            _copy_finetuned_weights(student, self.run)
        return student, record


def distill_run(
    teacher: Teacher, out: Path, settings: Mapping[str, Any], resume: bool = False, force: bool = False
) -> Epoch:
    """Start or resume a student's run. This is the body of `czsl_train.distill`.

    Args:
        teacher: The run and the photos to learn from.
        out: The folder of the student's run.
        settings: How the student differs from the teacher.
        resume: Whether to continue a run in `out`.
        force: Whether to replace a run in `out`.

    Returns:
        The student's last epoch.

    Raises:
        CzslError: If `out` or the settings cannot be used, or training fails.
        Interrupted: After Ctrl-C or SIGTERM.
    """
    if out.resolve() == teacher.run.folder.resolve():
        raise CzslError("The student would replace its teacher. Choose another --out.")
    previous = find_previous_run(out, resume, force)
    config = previous.record.config.updated(settings) if previous else teacher.student_config(settings)
    return teacher.teach(out, config, previous)


def shares_text(student: Model, teacher: Model) -> bool:
    """Tell whether one scorer can serve both models, judging by the text embeddings of a few pairs.

    Args:
        student: A model in evaluation mode.
        teacher: Another.

    Returns:
        Whether their vocabulary, their fusion of scores and their text embeddings agree.
    """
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


def _find_unlabelled_photos(folders: Sequence[StrPath], dataset: Dataset) -> list[Path]:
    """List the photos in `folders` without the data set's own, so that no validation or test photo is trained on."""
    if not folders:
        return []
    labelled = {path.resolve() for split in dataset.splits.values() for path in split.paths}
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
