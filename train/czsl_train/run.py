"""A run on disk. Reading one needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from czsl_core.data.dataset import Dataset, Split
from czsl_core.errors import CzslError
from czsl_core.images.preprocess import Preprocessing
from czsl_core.io.files import sha256
from czsl_core.io.folder_format import FolderFormat
from czsl_core.io.tensors import save_arrays
from czsl_core.log import log
from czsl_core.metrics import Metrics
from czsl_core.types import Array, StrPath
from czsl_core.vocabulary import Vocabulary
from czsl_train.config import TrainConfig

_WEIGHTS, _TASK, _VALIDATION, _RESUME = (f"{n}.safetensors" for n in ("weights", "task", "validation", "resume"))
RUN_FORMAT = FolderFormat("run", 2, "run.json", (_WEIGHTS, _TASK, _VALIDATION), (_RESUME,))
# How a run of format 1, which lacks these settings, was trained.
_FORMAT_1_SETTINGS = {
    "text_tuning": "soft",
    "zero_shot_start": False,
    "tidy_labels": False,
    "word_dropout": 0.0,
    "min_epoch_steps": 0,
}


@dataclass(frozen=True)
class WeightsSource:
    """Pretrained weights, which a run refers to and does not copy. `config_file` tells which library's they are."""

    name: str
    revision: str | None
    checksum: str
    config_file: str | None = None


@dataclass(frozen=True)
class Epoch:
    """Mean training losses, and closed-world validation metrics as fractions."""

    epoch: int
    losses: dict[str, float]
    auc: float | None
    exact_auc: float | None
    best_hm: float | None
    pair_accuracy: float | None
    seconds: float

    @classmethod
    def of(cls, epoch: int, losses: dict[str, float], metrics: Metrics | None, seconds: float) -> "Epoch":
        if metrics is None:
            return cls(epoch, losses, None, None, None, None, seconds)
        return cls(epoch, losses, metrics.auc, metrics.exact_auc, metrics.best_hm, metrics.pair_accuracy, seconds)

    @property
    def merit(self) -> float:
        """What the best epoch is chosen by."""
        return (self.pair_accuracy or 0.0) if self.exact_auc is None else self.exact_auc


@dataclass(frozen=True)
class RunRecord:
    """`method_code` is the source of a method from the user's own file, so that the run stands alone.

    `teacher` identifies what a distilled run learned from. `untrained` is the zero-shot start, as epoch 0.
    """

    config: TrainConfig
    vocabulary: Vocabulary
    framing: Preprocessing
    towers: tuple[WeightsSource, ...]
    method_code: str | None
    data_fingerprint: str
    history: tuple[Epoch, ...]
    teacher: str | None = None
    untrained: Epoch | None = None

    @property
    def best(self) -> Epoch:
        """A student keeps its last epoch, so that validation stays a fair judge of what distilling cost."""
        if self.teacher:
            return self.history[-1]
        return max(filter(None, (self.untrained, *self.history)), key=lambda epoch: epoch.merit)

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.config.epochs


@dataclass(frozen=True, eq=False)
class Task:
    """The training pairs and all pairs of the data set, each [N, 2], and word cosines [S, S] and [O, O].

    `training_photos` [n] are short checksums, by which a later split is seen to test on them.
    """

    seen_pairs: Array
    known_pairs: Array
    state_similarity: Array
    object_similarity: Array
    training_photos: Array = field(default_factory=lambda: short_checksums(()))


@dataclass(frozen=True, eq=False)
class Validation:
    """The best epoch's queries [N, Q, D], their labels [N, 2], and a few photos [n, H, W, 3] for export."""

    queries: Array
    labels: Array
    pixels: Array


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    record: RunRecord
    weights_checksum: str

    @classmethod
    def open(cls, folder: StrPath) -> "Run":
        run = cls._read(Path(folder))
        if not run.record.history:
            raise CzslError(f"{folder} was stopped before its first epoch ended. Go on with --resume.")
        return run

    @classmethod
    def to_resume(cls, folder: Path) -> "Run | None":
        """None if training never got as far as writing it."""
        return cls._read(folder) if RUN_FORMAT.matches(folder) else None

    @classmethod
    def _read(cls, folder: Path) -> "Run":
        record, checksums = RUN_FORMAT.open(folder, RunRecord)
        lacking = {name: value for name, value in _FORMAT_1_SETTINGS.items() if getattr(record.config, name) is None}
        return cls(folder, replace(record, config=record.config.updated(lacking)), checksums[_WEIGHTS])

    def held_out(self, dataset: Dataset, name: str) -> Split:
        """A split in this run's vocabulary, with a warning if it is meant to be held out and is not."""
        return self.checked(dataset.split(name, self.record.vocabulary), name)

    def checked(self, split: Split, name: str) -> Split:
        if name != "train" and (known := np.isin(short_checksums(split.paths), self.task().training_photos).sum()):
            log.warning(
                "%s was trained on %d of these %d %s photos, so their figures flatter it. Use the split that it "
                "was trained with, and run czsl-export check.",
                *(self.folder, known, len(split.paths), name),
            )
        return split

    def weights(self) -> dict[str, Array]:
        return load_file(self.folder / _WEIGHTS)

    def task(self) -> Task:
        return Task(**load_file(self.folder / _TASK))

    def validation(self) -> Validation:
        return Validation(**load_file(self.folder / _VALIDATION))

    def resume_state(self) -> dict[str, Array]:
        return load_file(self.folder / _RESUME)


def short_checksums(photos: Sequence[Path]) -> Array:
    return np.array([int(sha256(photo)[:15], 16) for photo in photos], dtype=np.int64)


def write_run(
    folder: Path,
    record: RunRecord,
    weights: Mapping[str, Array],
    task: Task,
    validation: Validation,
    resume_state: Mapping[str, Array],
) -> None:
    """Replace the run in `folder` in one step."""
    files = {_WEIGHTS: weights, _TASK: vars(task), _VALIDATION: vars(validation)}
    if not record.finished:
        files[_RESUME] = resume_state
    with RUN_FORMAT.staging(folder) as staging:
        for name, arrays in files.items():
            save_arrays(staging / name, arrays)
        RUN_FORMAT.write_index(staging, record)
