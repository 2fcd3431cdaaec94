"""A bundle on disk. docs/formats.md describes it."""

import mmap
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import load_file

from czsl_core.errors import CorruptFileError
from czsl_core.images.preprocess import Preprocessing
from czsl_core.io.folder_format import FolderFormat
from czsl_core.io.tensors import map_arrays, save_arrays
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.types import Array, StrPath, World
from czsl_core.vocabulary import Descriptions, Vocabulary
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Calibration, Fusion, Scorer

Precision = Literal["fp32", "fp16", "int8"]
Int8Form = Literal["cpu", "tensorrt"]
ENCODER, ENCODER_DATA, SCORER, CPU_SCORER = "encoder.onnx", "encoder.onnx.data", "scorer.onnx", "scorer-cpu.onnx"
MATRICES, _EXPECTED, FRONT = "matrices.safetensors", "expected.safetensors", "front.svg"
VALIDATION = "validation.safetensors"
# How ONNX's protobuf starts the name of a file of weights: the key "location", and the tag of its value.
_LOCATION = b"\x0a\x08location\x12"
BUNDLE_FORMAT = FolderFormat(
    kind="bundle",
    version=2,
    index="manifest.json",
    files=(ENCODER, SCORER, MATRICES, _EXPECTED),
    optional_files=(ENCODER_DATA, CPU_SCORER, FRONT, VALIDATION),
    added_keys={"added_words": 2},
)


@dataclass(frozen=True)
class Parity:
    """A bundle against its run on the same photos. Shares and AUCs are fractions."""

    backend: str
    photos: int
    source: str
    top1_agreement: float
    median_query_error: float
    run_auc: float | None
    bundle_auc: float | None
    exact_auc_gap: float | None
    auc_drop: AucDrop | None = None


@dataclass(frozen=True)
class Int8:
    """`layers` were rounded, and `float_layers` were too sensitive."""

    form: Int8Form
    layers: int
    float_layers: tuple[str, ...]


@dataclass(frozen=True)
class Compression:
    """A compact scorer. `top1_agreement` is with the dense one, on validation."""

    form: ScorerForm
    shortlist: int | None
    top1_agreement: float | None


@dataclass(frozen=True)
class Optimized:
    """What `optimize` chose on `backend`. The drops are fractions, and `auc_drop` is on validation."""

    candidate: str
    backend: str
    max_auc_drop: float
    auc_drop: float
    speed_up: float


@dataclass(frozen=True)
class Relabelled:
    """`trained` is the run's vocabulary. `photos` validation photos show one of the pairs.

    Where those could not set the bias, it is `borrowed` from a calibration with the other photos' pairs added.
    """

    trained: Vocabulary
    photos: int
    borrowed: bool


@dataclass(frozen=True)
class AddedWords:
    """What a pair's score gains for an untrained state and for an untrained object, and how those were described."""

    state_bias: float
    object_bias: float
    descriptions: Descriptions

    def biases(self, vocabulary: Vocabulary, trained: Vocabulary) -> tuple[Array, Array]:
        """For each state [S] and each object [O] of `vocabulary`."""
        states, objects = vocabulary.not_in(trained)
        return self.state_bias * states, self.object_bias * objects


@dataclass(frozen=True)
class Manifest:
    method: str
    backbone: str
    world: World
    feasibility: float | None
    precision: Precision
    framing: Preprocessing
    fusion: Fusion
    top_k: int
    calibration: Calibration
    overflow_layers: tuple[str, ...]
    parity: Parity | None
    vocabulary: Vocabulary
    int8: Int8 | None = None
    compression: Compression | None = None
    optimized: Optimized | None = None
    relabelled: Relabelled | None = None
    added_words: AddedWords | None = None

    @property
    def trained_vocabulary(self) -> Vocabulary:
        return self.relabelled.trained if self.relabelled else self.vocabulary

    @property
    def has_own_queries(self) -> bool:
        """Whether the encoder differs from the run's by more than its calibration can ignore."""
        return bool(self.int8 or self.optimized)


@dataclass(frozen=True, eq=False)
class Expected:
    """Synthetic pixels [n, H, W, 3], and the run's queries [n, Q, D] and biased scores [n, C] for them."""

    pixels: Array
    queries: Array
    scores: Array


@dataclass(frozen=True, eq=False)
class Bundle:
    folder: Path
    manifest: Manifest
    checksums: dict[str, str]
    scorer: Scorer

    @classmethod
    def open(cls, folder: StrPath) -> "Bundle":
        """Refuses a bundle with any file that is missing or changed."""
        path = Path(folder).absolute()
        manifest, checksums = BUNDLE_FORMAT.open(Path(folder), Manifest)
        for graph in (name for name in checksums if name.endswith(".onnx")):
            if foreign := _external_files(path / graph) - checksums.keys():
                raise CorruptFileError(
                    f"{path / graph} reads '{min(foreign)}', which is no part of the bundle. Export it anew."
                )
        compression, added = manifest.compression, manifest.added_words
        # A compact scorer reads little or nothing of its largest matrix through numpy.
        arrays = map_arrays(path / MATRICES) if compression else load_file(path / MATRICES)
        scorer = Scorer(
            fusion=manifest.fusion,
            vocabulary=manifest.vocabulary,
            pairs=arrays.pop("candidates"),
            seen=arrays.pop("seen"),
            matrices=arrays,
            bias=manifest.calibration.validation.bias,
            feasibility=manifest.feasibility,
            shortlist=compression.shortlist if compression else None,
            confidence=manifest.calibration.confidence,
            word_biases=added.biases(manifest.vocabulary, manifest.trained_vocabulary) if added else None,
        )
        return cls(path, manifest, checksums, scorer)

    def expected(self) -> Expected:
        return Expected(**load_file(self.folder / _EXPECTED))

    def validation(self) -> tuple[Array, Array] | None:
        """The encoder's own queries [N, Q, D], and their labels [N, 2] in the run's vocabulary, if it keeps them."""
        if VALIDATION not in self.checksums:
            return None
        arrays = load_file(self.folder / VALIDATION)
        return arrays["queries"].astype(np.float32), arrays["labels"]

    def copy_with_manifest(
        self, folder: Path, manifest: Manifest, validation: tuple[Array, Array] | None = None
    ) -> "Bundle":
        """The same graphs and matrices under `manifest`, whose bias may differ. `folder` is one being staged.

        `validation` holds the queries and labels that the bias now comes from.
        """
        for name in self.checksums.keys() - {_EXPECTED} if folder.absolute() != self.folder else ():
            shutil.copyfile(self.folder / name, folder / name)
        expected, shift = self.expected(), manifest.calibration.validation.bias - self.scorer.bias
        save_arrays(folder / _EXPECTED, {**vars(expected), "scores": expected.scores + shift * ~self.scorer.seen})
        if validation:
            save_arrays(folder / VALIDATION, {"queries": validation[0].astype(np.float16), "labels": validation[1]})
        BUNDLE_FORMAT.write_index(folder, manifest)
        return Bundle.open(folder)


def write_arrays(folder: Path, scorer: Scorer, expected: Expected) -> None:
    save_arrays(folder / MATRICES, {**scorer.matrices, "candidates": scorer.pairs, "seen": scorer.seen})
    save_arrays(folder / _EXPECTED, vars(expected))


def _external_files(graph: Path) -> set[str]:
    """Found in the bytes, since a device has no onnx package to parse them with."""
    names: set[str] = set()
    if not graph.stat().st_size:
        return names
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = 0
        while (start := data.find(_LOCATION, end)) >= 0:
            end = start + len(_LOCATION) + 1
            names.add(data[end : end + sum(data[end - 1 : end])].decode(errors="replace"))
    return names
