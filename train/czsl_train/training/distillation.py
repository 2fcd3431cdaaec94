"""Knowledge distillation: trains a cheaper image encoder to reproduce a run's queries.

By default the student keeps its teacher's text embeddings, so one scorer serves both.
"""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from czsl_core.data.csv_reader import lists_only_pairs
from czsl_core.data.dataset import Dataset, Split
from czsl_core.data.unlabelled import find_unlabelled_photos, fingerprint, held_out_photos, is_unlabelled_folder
from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_train.adaptation.recipe import LORA_SETTINGS
from czsl_train.adaptation.spec import EncoderSpec
from czsl_train.backbones import load_backbone
from czsl_train.config import TrainConfig
from czsl_train.devices import choose_device
from czsl_train.model import IMAGE_ENCODER_PREFIX, Model
from czsl_train.run import Epoch, Run
from czsl_train.training.channel_pruning import prune_channels
from czsl_train.training.distributed import Distributed
from czsl_train.training.examples import Examples
from czsl_train.training.fit import fit
from czsl_train.training.losses import check_losses
from czsl_train.training.resume import find_previous_run, resumed_record
from czsl_train.training.time_limit import schedule_until
from czsl_train.training.trained_model import TrainedModel
from czsl_train.training.warm_start import start_from

# Whatever the teacher was trained with, a student learns like this unless told otherwise.
_STUDENT_DEFAULTS: dict[str, Any] = {
    "losses": {"labels": 1.0, "scores": 1.0, "queries": 1.0},
    "mixup": True,
    "freeze_text": True,
    "keep": "last",  # so that validation stays an unbiased measure of what distillation cost
    "folds": None,
    "epochs": 10,
    "patience": None,
    "batch_size": 64,
    "accumulate": 1,
    "learning_rate": 5e-4,
    "schedule": "cosine",
    "weight_decay": 0.0,
    "augment": False,
    "min_epoch_steps": 0,
    "max_epoch_steps": None,
    "warmup_steps": 0,
    "max_grad_norm": None,
}
# An image-text model that learns from itself starts close, and each step runs its whole encoder.
_SELF_DEFAULTS: dict[str, Any] = {
    "adapt": "lora-all",
    "losses": {"scores": 0.1, "queries": 1.0},
    "mixup": False,
    "adapt_learning_rate": 7e-4,
    "lora_rank": 16,
    "epochs": 1,
    "batch_size": 8,
    "min_epoch_steps": 120,
    "dropout": 0.0,
}
# With labelled photos to validate on, it learns the task, for as long as that pays.
_VALIDATED_SELF_DEFAULTS: dict[str, Any] = LORA_SETTINGS | {
    "losses": {"labels": 0.3, "scores": 1.0, "queries": 5.0},
    "keep": "best",
    "epochs": 6,
    "patience": 3,
    "batch_size": 16,
    "min_epoch_steps": 60,
    "adapt_learning_rate": 5e-4,
}
# How many pairs' text embeddings are compared to tell whether two models share them.
_COMPARED_PAIRS = 8
_MIRRORED_PHOTOS = 32
_MIN_MIRRORED_AGREEMENT = 0.75
_NO_PHOTOS = Split(paths=(), labels=np.empty((0, 2), np.int64), pairs=np.empty((0, 2), np.int64))


class Teacher(TrainedModel):
    """A run and the photos to distill it on. Its targets are computed once, for any number of students.

    `dataset` has training and validation splits, or is None if there are only the folders of `unlabelled` photos.

    Attributes:
        val: The validation split, in the run's vocabulary.
        held_out: The unlabelled photos that `hold_out` keeps from the students, to judge them on.
        examples: All that students learn from.
        fingerprint: Identifies the run's weights and the unlabelled photos. A student's record stores it.
    """

    def __init__(
        self, run: Run, dataset: Dataset | None, unlabelled: Sequence[StrPath] = (), hold_out: bool = False
    ) -> None:
        super().__init__(run)
        self.dataset = dataset
        train = run.split(dataset, "train") if dataset else _NO_PHOTOS
        self.val = run.split(dataset, "val") if dataset else _NO_PHOTOS

        found = find_unlabelled_photos(unlabelled, dataset)
        self.held_out = held_out_photos(found, required=dataset is None) if hold_out else []
        excluded = set(self.held_out)
        self.examples = Examples(
            train, [path for path in found if path not in excluded], self, run.task().find_background()
        )
        if not self.examples.paths:
            raise CzslError("There are no photos to distill on. Give a folder of them as DATA, or as --unlabelled.")
        self.fingerprint = fingerprint(run.weights_checksum, self.examples.unlabelled)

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
        return config.adapt == "lora-all" or (config.adapt == "none" and self.model.backbone.aligned)

    def lends_heads_to(self, config: TrainConfig) -> bool:
        """Tell whether a student is self-distilled: only its encoder differs, and learns to feed the same heads."""
        own = self.run.record.config
        is_same_encoder = (config.backbone, config.blocks) == (own.backbone, own.blocks)
        return is_same_encoder and config.adapt == "lora-all" and self.teaches_itself

    def student_config(self, settings: Mapping[str, Any]) -> TrainConfig:
        """Derive a student's config from the teacher's and from the `settings` in which it differs."""
        config = self.run.record.config
        defaults = dict(_STUDENT_DEFAULTS)
        blocks = settings.get("blocks")
        if settings.get("backbone", config.backbone) != config.backbone:
            defaults |= vars(EncoderSpec(config.backbone))
            defaults |= {"aspect_ratio": 1.0, "layers": None, "text_tower": config.text_tower or config.backbone}
        elif blocks is None and settings.get("adapt", "lora-all") == "lora-all" and self.teaches_itself:
            defaults |= _SELF_DEFAULTS | (_VALIDATED_SELF_DEFAULTS if self.val.paths else {})
            if self.val.paths and "augment" not in settings:
                defaults["augment"] = self._ignores_mirroring
            if config.adapt == "lora-all":  # the student continues its updates
                defaults["lora_rank"] = config.lora_rank
        elif isinstance(blocks, int) and config.layers and 0 < blocks <= config.layers[-1]:
            defaults["layers"] = _rescale_layers(config.layers, blocks)
        if self.run.has_folds:
            defaults["losses"] = {name: weight for name, weight in defaults["losses"].items() if name != "labels"}
        if settings.get("keep") == "last":
            defaults["patience"] = None
        return config.updated(defaults).updated(settings)

    def teach(
        self,
        out: Path,
        config: TrainConfig,
        previous: Run | None = None,
        parent: Run | None = None,
        deadline: float | None = None,
    ) -> Epoch:
        """Train a student whose `config` came from `student_config`, write it as a run, and return the kept epoch.

        `previous` is its unfinished run, to be continued. `parent` is an earlier student, whose weights a
        self-distilled one starts from in place of the teacher's. A new student that fine-tunes its encoder plans to end
        by `deadline`, a `time.monotonic()`.
        """
        if previous is None:
            self._check(config)
        distributed = Distributed.from_environment()
        distributed.init_process_group(choose_device(config.device, distributed.local_rank))
        with distributed.main_process_first():
            student = self._build_student(config, previous)
            if previous is None:
                self._start(student, parent or self.run)
        if deadline is not None and previous is None and config.adapt != "none":
            self.queries(self.examples.paths)  # the teacher's pass takes part of the time
            config = schedule_until(deadline, student, self.examples, len(self.val.paths))
            student.record = dataclasses.replace(student.record, config=config)
        return fit(out, student, self.examples, self.val, previous)

    @cached_property
    def _ignores_mirroring(self) -> bool:
        """Whether its top pair mostly survives mirroring, without which augmentation would teach wrong answers."""
        paths = self.examples.paths
        sample = paths[:: math.ceil(len(paths) / _MIRRORED_PHOTOS)]
        pixels = np.stack([self.run.record.framing.load(path) for path in sample])
        scorer = self.model.build_scorer(self.model.task.known_pairs)
        plain, mirrored = (scorer.rank(self.model.encode(each), 1)[1] for each in (pixels, pixels[:, :, ::-1].copy()))
        return bool((plain == mirrored).mean() >= _MIN_MIRRORED_AGREEMENT)

    def _check(self, config: TrainConfig) -> None:
        check_losses(config, has_teacher=True, has_unlabelled=bool(self.examples.unlabelled))
        if config.folds:
            raise CzslError(
                "The teacher may have learned from the photos that a fold holds out, so a student takes no folds. "
                "Distill a run that has folds, or use train with the loss embedding."
            )
        if self.run.has_folds and not config.freeze_text:
            raise CzslError("A student is calibrated on its teacher's folds, so it must keep freeze_text = true.")
        if self.run.has_folds and "labels" in config.losses:
            raise CzslError(
                "Labels would teach a student the pairs that its teacher's folds count as unseen, and flatter it. "
                "Remove labels from the setting losses, or train the teacher with --holdout pairs."
            )
        if config.keep == "best" and not self.val.paths:
            raise CzslError("Without labelled photos no epoch is the best. Remove the setting keep.")

    def _start(self, student: Model, parent: Run) -> None:
        """Give a new student's image encoder the best weights that are at hand."""
        config, own = student.record.config, self.run.record.config
        if not student.record.has_new_heads:
            start_from(student, parent, self.examples.paths)
        elif (config.backbone, config.mlp_share) == (own.backbone, own.mlp_share):
            _copy_finetuned_weights(student, self.run)
        prune_channels(student, self.examples.paths)

    def _build_student(self, config: TrainConfig, previous: Run | None) -> Model:
        """Build the student, with the teacher's text embeddings."""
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
            has_new_heads=previous.record.has_new_heads if previous else not self.lends_heads_to(config),
            untrained=None,
        )
        if previous:
            record = resumed_record(record, previous)

        torch.manual_seed(config.seed)
        task = self.model.task
        folds = task.folds and task.folds.for_student(task.learned.identify(self.examples.paths))
        task = dataclasses.replace(task, learned=task.learned.joined(self.examples.paths), folds=folds)
        student = Model(backbone, record, task)
        is_same_backbone = config.backbone == self.run.record.config.backbone
        _copy_method_weights(student, self.model, is_same_backbone)
        return student


def distill_run(
    teacher: Teacher, out: Path, settings: Mapping[str, Any], resume: bool, force: bool, minutes: float | None
) -> Epoch:
    """Start or resume a student's run. This is the body of `czsl_train.distill`, which describes the arguments."""
    if out.resolve() == teacher.run.folder.resolve():
        raise CzslError("The student would replace its teacher. Choose another --out.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise CzslError(f"The minutes must be above 0, not {minutes}.")
    deadline = None if minutes is None else time.monotonic() + 60 * minutes
    previous = find_previous_run(out, resume, force)
    config = previous.record.config.updated(settings) if previous else teacher.student_config(settings)
    if minutes and config.adapt == "none":
        raise CzslError("This student's encoder is frozen, so --minutes has nothing to shorten. Use --epochs.")
    return teacher.teach(out, config, previous, deadline=deadline)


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


def _rescale_layers(layers: Sequence[int], blocks: int) -> list[int]:
    """Move the layers that the heads read to the same relative depths in an image encoder of only `blocks` blocks."""
    old_blocks = layers[-1] + 1
    rescaled = set()
    for layer in layers:
        blocks_before_output = math.ceil((layer + 1) * blocks / old_blocks)
        rescaled.add(blocks_before_output - 1)
    return sorted(rescaled)


def _copy_method_weights(student: Model, teacher: Model, is_same_backbone: bool) -> None:
    """Copy what the text embeddings depend on. On the same backbone, the heads are copied too."""
    student_state = student.method.state_dict()
    teacher_state = teacher.method.state_dict()
    text_names = teacher.text_parameters()

    common_names = student_state.keys() & teacher_state.keys()
    copied_names = {name for name in common_names if student_state[name].shape == teacher_state[name].shape}
    if not is_same_backbone:
        buffer_names = {name for name, _ in teacher.method.named_buffers()}
        copied_names &= text_names | buffer_names
    student.method.load_state_dict({name: teacher_state[name] for name in copied_names}, strict=False)

    if not shares_text(student.eval(), teacher):
        raise CzslError(
            "This student cannot keep its teacher's text matrices. Leave the settings of the method and the text "
            "encoder as they are. A probe's matrices also fix the width of the image encoder, so train a new probe."
        )


def _copy_finetuned_weights(student: Model, teacher: Run) -> None:
    """Start the image encoder's trainable blocks from the teacher's fine-tuned weights, where it has them."""
    trained_weights = teacher.weights()
    student.match_widths(trained_weights)
    weights = student.weights()
    for name, trained in trained_weights.items():
        if name.startswith(IMAGE_ENCODER_PREFIX) and name in weights and weights[name].shape == trained.shape:
            weights[name] = trained
    student.set_weights(weights)
