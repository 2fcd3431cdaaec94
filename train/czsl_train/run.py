"""Reads and writes a run: the folder that training produces. Reading one needs no torch.

run.json                 `RunRecord`, and a checksum of each file
weights.safetensors      The trained weights of the best epoch
task.safetensors         `Task`
validation.safetensors   `Validation`
photos.safetensors       `KnownPhotos` of all that it learned from
folds.safetensors        `Folds`, if it was trained with folds
suspects.csv             The photos whose labels look wrong, likewise
resume.safetensors       The latest weights and the optimiser's state, or the folds so far, until training has finished
unfinished/              The checkpoint of a run with folds that is to replace this one
"""

import itertools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from czsl_core.data.dataset import Dataset, Split
from czsl_core.errors import CzslError
from czsl_core.formatting import percent
from czsl_core.images.checksum import short_checksums
from czsl_core.images.decoding import ImageSource
from czsl_core.images.known_photos import KnownPhotos
from czsl_core.images.preprocess import Preprocessing
from czsl_core.io.folder_format import FolderFormat
from czsl_core.io.tensors import save_arrays
from czsl_core.metrics import Metrics
from czsl_core.types import Array, Decide, StrPath
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.calibration import FOLDS, PHOTOS, Folds, HeldOut, StoredModel
from czsl_train.config import TrainConfig
from czsl_train.photo_paths import recall_photos, remember_photos
from czsl_train.upgrade import upgrade

_WEIGHTS = "weights.safetensors"
_TASK = "task.safetensors"
_VALIDATION = "validation.safetensors"
_RESUME = "resume.safetensors"
SUSPECTS = "suspects.csv"
UNFINISHED = "unfinished"
_SAMPLE_PHOTOS = 32
RUN_FORMAT = FolderFormat(
    kind="run",
    version=4,
    index="run.json",
    files=(_WEIGHTS, _TASK, _VALIDATION),
    upgrade=upgrade,
    optional_files=(_RESUME, FOLDS, PHOTOS),
    folders=(UNFINISHED,),
    notes=(SUSPECTS,),
)


@dataclass(frozen=True)
class WeightsSource:
    """Identifies pretrained weights, which a run refers to and does not copy.

    Attributes:
        name: The hub id or the folder that they were loaded from.
        revision: The hub's commit, if they came from the hub.
        checksum: The SHA-256 by which any other weights are refused.
        config_file: The name of their config file, which tells which library loads them.
    """

    name: str
    revision: str | None
    checksum: str
    config_file: str | None = None


@dataclass(frozen=True)
class Epoch:
    """The results of one epoch.

    The metrics are those of closed-world validation, as fractions. One that the photos cannot give is None. With
    folds, they are out of fold and in the open world.

    Attributes:
        epoch: Counts from 1. Epoch 0 is the model before training.
        losses: The mean of each training loss, by name.
        auc: The area under the curve of seen against unseen accuracy, as the published protocol samples it.
        exact_auc: The same area, over every value of the unseen bias.
        best_hm: The best harmonic mean of seen and unseen accuracy.
        pair_accuracy: The share of photos whose state and object are both right.
        seconds: The time taken by training and validation together.
    """

    epoch: int
    losses: dict[str, float]
    auc: float | None
    exact_auc: float | None
    best_hm: float | None
    pair_accuracy: float | None
    seconds: float

    @classmethod
    def of(cls, epoch: int, losses: dict[str, float], metrics: Metrics | None, seconds: float) -> "Epoch":
        """Record an epoch with the few validation metrics that a run stores.

        Args:
            epoch: Its number.
            losses: The mean of each training loss.
            metrics: None if there are no validation photos.
            seconds: How long it took.

        Returns:
            The epoch's results.
        """
        if metrics is None:
            return cls(epoch, losses, None, None, None, None, seconds)
        return cls(epoch, losses, metrics.auc, metrics.exact_auc, metrics.best_hm, metrics.pair_accuracy, seconds)

    @property
    def merit(self) -> float:
        """The metric that selects the best epoch: the exact AUC, or the pair accuracy where there is no AUC."""
        if self.exact_auc is not None:
            return self.exact_auc
        return self.pair_accuracy or 0.0

    def describe(self) -> str:
        """Name that metric, with its value."""
        if self.pair_accuracy is None:
            return "skipped for lack of labels"
        return f"accuracy {percent(self.merit)}" if self.auc is None else f"AUC {percent(self.auc)}"


@dataclass(frozen=True)
class RunRecord:
    """The contents of run.json: how the run was trained, and how each epoch went.

    Attributes:
        config: The settings, with the backbone's and the method's choices filled in.
        towers: The pretrained weights of the image encoder and the text encoder.
        method_code: The source of a method from the user's own file, so that the run stands alone.
        data_fingerprint: Identifies the data set, so that training resumes only on the same one.
        teacher: Identifies the run and the unlabelled photos that a student was distilled from.
        has_new_heads: Whether it is a student whose heads must make up for another encoder than its teacher's.
        untrained: Epoch 0, if the zero-shot model was validated before training.
        decide: What its bundles decide on, unless export says otherwise. None means the pair.
    """

    config: TrainConfig
    vocabulary: Vocabulary
    framing: Preprocessing
    towers: tuple[WeightsSource, ...]
    method_code: str | None
    data_fingerprint: str
    history: tuple[Epoch, ...]
    teacher: str | None = None
    has_new_heads: bool = False
    untrained: Epoch | None = None
    decide: Decide | None = None

    @property
    def has_teachers_heads(self) -> bool:
        """Whether it is a student whose encoder learns to feed its teacher's heads."""
        return self.teacher is not None and not self.has_new_heads

    @property
    def best(self) -> Epoch:
        """The epoch whose weights the run keeps."""
        if self.config.keep == "last":
            return self.history[-1]
        epochs = self.history if self.untrained is None else (self.untrained, *self.history)
        return max(epochs, key=lambda epoch: epoch.merit)

    @property
    def finished(self) -> bool:
        """Whether all epochs have been trained, or `patience` of them since the best one."""
        patience = self.config.patience
        has_stalled = bool(patience and self.history and len(self.history) - self.best.epoch >= patience)
        return has_stalled or len(self.history) >= self.config.epochs

    def sample_photos(self, split: Split, checksums: Array) -> Array:
        """Note where a few validation photos are, for export, and preprocess the `keep_photos` [n, H, W, 3] to keep.

        `checksums` are those that the run will store of the split.
        """
        paths = [split.paths[index] for index in np.random.default_rng(0).permutation(len(split.paths))]
        remember_photos(checksums, paths[:_SAMPLE_PHOTOS])
        pixels = np.array([self.framing.load(path) for path in paths[: self.config.keep_photos]], dtype=np.uint8)
        return pixels.reshape(-1, *self.framing.shape, 3)  # four axes even with no photos


@dataclass(frozen=True, eq=False)
class Task:
    """What a run keeps of its data set, so that it can be loaded and exported without it.

    Attributes:
        seen_pairs: [N, 2] state and object indices of the training pairs.
        known_pairs: [M, 2] the pairs of all splits.
        state_similarity: [S, S] cosines between the states' word vectors.
        object_similarity: [O, O] the same for objects.
        training_photos: [n] short checksums of the labelled photos that it trained on, in order.
        listed_pairs: [L, 2] the pairs that can exist, or none if the user gave no list.
        background: [n, H, W, 3] preprocessed photos of nothing relevant, which runs up to format 3 keep.
        background_photos: [n] short checksums of the photos of nothing relevant, if the user gave any.
        learned: Every photo that it or its teacher learned from.
        folds: The out-of-fold scores of the training photos, once a run with folds has finished.
    """

    seen_pairs: Array
    known_pairs: Array
    state_similarity: Array
    object_similarity: Array
    training_photos: Array = field(default_factory=lambda: short_checksums(()))
    listed_pairs: Array = field(default_factory=lambda: np.empty((0, 2), np.int32))
    background: Array = field(default_factory=lambda: np.empty((0, 0, 0, 3), np.uint8))
    background_photos: Array = field(default_factory=lambda: short_checksums(()))
    learned: KnownPhotos = field(default_factory=lambda: KnownPhotos.of(()))
    folds: Folds | None = None

    @property
    def similarities(self) -> tuple[Array, Array]:
        """The states' cosines, and the objects'."""
        return self.state_similarity, self.object_similarity

    def with_background(self, photos: Sequence[Path]) -> "Task":
        """Replace the photos of nothing relevant, and note where they are."""
        checksums = short_checksums(photos)
        remember_photos(checksums, photos)
        return replace(self, background=self.background[:0], background_photos=checksums)

    def find_background(self) -> list[Path]:
        """List the photos of nothing relevant that are still where they were."""
        return recall_photos(self.background_photos) if len(self.background_photos) else []


@dataclass(frozen=True, eq=False)
class Validation:
    """What a run keeps of its validation split, so that export can calibrate and check without the data.

    With folds, these are training photos, and only `Run.calibration_photos` scores them honestly.

    Attributes:
        queries: [N, Q, D] the best epoch's embeddings of the validation photos.
        labels: [N, 2] their state and object indices.
        pixels: [n, H, W, 3] the `keep_photos` photos, preprocessed, as uint8.
        checksums: [N] the photos' short checksums, by which their folds are found. Earlier formats have none.
        background_queries: [n, Q, D] the same epoch's embeddings of the photos of nothing relevant.
        appearance: [N, F] what `measure_photos` gives of them, from which drift is told. Earlier formats have none.
    """

    queries: Array
    labels: Array
    pixels: Array
    checksums: Array = field(default_factory=lambda: short_checksums(()))
    background_queries: Array = field(default_factory=lambda: np.empty(0, np.float32))
    appearance: Array = field(default_factory=lambda: np.empty(0, np.float32))


@dataclass(frozen=True, eq=False)
class Run(StoredModel):
    """A run on disk whose checksums have been verified. Its arrays are read on demand.

    `weights_checksum` is the SHA-256 of its weights file, which identifies the trained model.
    """

    folder: Path
    record: RunRecord
    weights_checksum: str
    has_folds: bool = False
    has_photos_file: bool = False

    @classmethod
    def open(cls, folder: StrPath) -> "Run":
        """Open a run for inference, which needs at least one finished epoch."""
        run = cls.read(Path(folder))
        if not run.record.history:
            unfinished = "its final model was trained" if run.record.config.folds else "its first epoch ended"
            raise CzslError(f"{folder} was stopped before {unfinished}. Continue it with --resume.")
        return run

    @classmethod
    def to_resume(cls, folder: Path) -> "Run | None":
        """Open a run to continue its training, even if no epoch has finished. Return None if none was written."""
        return next((cls.read(each) for each in (folder / UNFINISHED, folder) if RUN_FORMAT.matches(each)), None)

    @classmethod
    def read(cls, folder: Path) -> "Run":
        """Open a run, even if no epoch has finished."""
        record, checksums = RUN_FORMAT.open(folder, RunRecord)
        return cls(folder, record, checksums[_WEIGHTS], FOLDS in checksums, PHOTOS in checksums)

    def split(self, dataset: Dataset, name: str) -> Split:
        """Take the split "train", "val" or "test" in this run's vocabulary, and pass it through `checked`."""
        return self.checked(dataset.split(name, self.record.vocabulary), name)

    def weights(self) -> dict[str, Array]:
        """Read the weights of the best epoch, as `Model.weights` gave them."""
        return load_file(self.folder / _WEIGHTS)

    def task(self) -> Task:
        """Read what the run keeps of its data set."""
        return Task(**load_file(self.folder / _TASK), learned=self.learned(), folds=self.folds())

    def learned(self) -> KnownPhotos:
        """Read what the run keeps of the photos that it learned from."""
        if self.has_photos_file:
            return KnownPhotos(**load_file(self.folder / PHOTOS))
        return KnownPhotos.of_checksums(load_file(self.folder / _TASK).get("training_photos", short_checksums(())))

    def sample_photos(self) -> Sequence[ImageSource]:
        """List a few validation photos: those that the run keeps, or else those that are still where they were."""
        validation = self.validation()
        return list(validation.pixels) or recall_photos(validation.checksums)

    def folds(self) -> Folds | None:
        """Read the out-of-fold scores of the training photos, if the run has any."""
        return Folds.read(self.folder, self.record.vocabulary) if self.has_folds else None

    def calibration_photos(self) -> HeldOut:
        """Read the photos that an operating point is set on: the validation split's, or the folds'."""
        validation = self.validation()
        return HeldOut.of(validation.queries, validation.labels, self.folds(), validation.checksums)

    def validation(self) -> Validation:
        """Read what the run keeps of its validation split."""
        return Validation(**load_file(self.folder / _VALIDATION))

    def resume_state(self) -> dict[str, Array]:
        """Read an unfinished run's checkpoint: what `Trainer.state` gave, or the folds so far."""
        return load_file(self.folder / _RESUME)


def write_run(
    folder: Path,
    record: RunRecord,
    weights: Mapping[str, Array],
    task: Task,
    validation: Validation,
    resume_state: Mapping[str, Array],
    suspects: str | None = None,
) -> None:
    """Write a run, atomically replacing the one that is there.

    `resume_state` is left out once the run has finished. `suspects` is the text of suspects.csv. An earlier one
    may have been edited, so it is kept under a numbered name.
    """
    task_arrays = {name: value for name, value in vars(task).items() if name not in ("learned", "folds")}
    files = {_WEIGHTS: weights, _TASK: task_arrays, _VALIDATION: vars(validation), PHOTOS: vars(task.learned)}
    if task.folds:
        files[FOLDS] = task.folds.arrays()
    if not record.finished:
        files[_RESUME] = resume_state
    with RUN_FORMAT.staging(folder) as staging:
        for name, arrays in files.items():
            save_arrays(staging / name, arrays)
        if (folder / SUSPECTS).is_file():
            numbered = (SUSPECTS.replace(".", f"-{number}.") for number in itertools.count(1))
            shutil.copy2(folder / SUSPECTS, staging / next(name for name in numbered if not (folder / name).exists()))
        if suspects is not None:
            (staging / SUSPECTS).write_text(suspects, encoding="utf-8")
        RUN_FORMAT.write_index(staging, record)
