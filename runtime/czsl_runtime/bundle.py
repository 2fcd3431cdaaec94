"""Reads a bundle from disk, and checks it. docs/formats.md describes the files."""

import mmap
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from czsl_core.errors import CorruptFileError, CzslError
from czsl_core.images.known_photos import KnownPhotos
from czsl_core.io.atomic_dir import recover_interrupted_replace
from czsl_core.io.folder_format import FolderFormat, Stamp
from czsl_core.io.tensors import map_arrays, save_arrays
from czsl_core.types import Array, StrPath
from czsl_runtime.calibration import FOLDS, PHOTOS, Folds, HeldOut, StoredModel
from czsl_runtime.manifest import Manifest, upgrade
from czsl_runtime.scoring.scorer import Scorer

ENCODER = "encoder.onnx"
GPU_ENCODER = "encoder-gpu.onnx"
# Weights that do not fit in a graph's own file.
DATA_SUFFIX = ".data"
ENCODER_FILES = tuple(graph + suffix for graph in (ENCODER, GPU_ENCODER) for suffix in ("", DATA_SUFFIX))
SCORER = "scorer.onnx"
CPU_SCORER = "scorer-cpu.onnx"
MATRICES = "matrices.safetensors"
VALIDATION = "validation.safetensors"
FRONT = "front.svg"
_EXPECTED = "expected.safetensors"
# Up to format 3, a frame size came with this graph. It is verified, and not run.
_RESIZER = "resizer.onnx"

# What precedes an external data file's name in ONNX's protobuf: the key "location", and the tag of its value.
_LOCATION = b"\x0a\x08location\x12"
# Far above any fitted value, and far enough below the largest float32 that a product of two is finite.
_LARGEST_CALIBRATION = 1e18

BUNDLE_FORMAT = FolderFormat(
    kind="bundle",
    version=4,
    index="manifest.json",
    files=(ENCODER, SCORER, MATRICES, _EXPECTED),
    optional_files=(*ENCODER_FILES[1:], CPU_SCORER, _RESIZER, FRONT, VALIDATION, FOLDS, PHOTOS),
    upgrade=upgrade,
)


@dataclass(frozen=True, eq=False)
class Expected:
    """The golden outputs that a backend is checked against.

    Attributes:
        pixels: Synthetic images [n, H, W, 3].
        queries: The run's embeddings of them [n, Q, D].
        scores: The run's scores for them [n, C], including the unseen bias.
        gpu_queries: The run's embeddings, if `queries` are an int8 encoder's and a GPU has an encoder of its own.
    """

    pixels: Array
    queries: Array
    scores: Array
    gpu_queries: Array | None = None

    def queries_of(self, encoder: str) -> Array:
        """Return the embeddings that one of the bundle's encoders must give."""
        return self.gpu_queries if encoder == GPU_ENCODER and self.gpu_queries is not None else self.queries

    def save(self, folder: Path) -> None:
        """Write them to a bundle's staging folder."""
        save_arrays(folder / _EXPECTED, {name: array for name, array in vars(self).items() if array is not None})


@dataclass(frozen=True, eq=False)
class Bundle(StoredModel):
    """An exported model whose files have been verified.

    Attributes:
        checksums: Each file's SHA-256, by name.
        stamp: What its files were before they were verified. None while it is being written.
        encoder: The file of the image encoder that `manifest` describes.
        id: What its answers give as their `model`. None while it is being written.
    """

    folder: Path
    manifest: Manifest
    checksums: dict[str, str]
    scorer: Scorer
    stamp: Stamp | None = None
    encoder: str = ENCODER
    id: str | None = None

    @classmethod
    def open(cls, folder: StrPath) -> "Bundle":
        """Read a bundle, and verify its checksums and that no graph refers to a file outside it."""
        path = Path(folder).absolute()
        recover_interrupted_replace(path)
        stamp = BUNDLE_FORMAT.stamp(path)
        manifest, checksums = BUNDLE_FORMAT.open(Path(folder), Manifest)
        if manifest.gpu_encoder and GPU_ENCODER not in checksums:
            raise CorruptFileError(f"{path} describes an encoder for GPUs, and has no {GPU_ENCODER}. Export it again.")
        if manifest.has_folds and FOLDS not in checksums:
            raise CorruptFileError(f"{path} is from a run with folds, and has no {FOLDS}. Export it again.")
        for name in checksums:
            if not name.endswith(".onnx"):
                continue
            foreign = _external_data_files(path / name) - checksums.keys()
            if foreign:
                raise CorruptFileError(
                    f"{path / name} reads '{min(foreign)}', which is not part of the bundle. Export it again."
                )
        try:
            bundle = cls(
                path, manifest, checksums, _load_scorer(path, manifest), stamp, id=BUNDLE_FORMAT.identify(path)
            )
        finally:
            _require_stamp(path, stamp)
        if problem := _impossible_value(manifest, bundle.scorer):
            raise CorruptFileError(f"{path / BUNDLE_FORMAT.index} {problem}. Export the bundle again.")
        return bundle

    def for_gpu(self) -> "Bundle":
        """View the bundle as a GPU runs it. If it has an encoder for GPUs, the view's manifest describes only that."""
        gpu = self.manifest.gpu_encoder
        if gpu is None:
            return self
        return replace(
            self, manifest=replace(self.manifest, **vars(gpu), int8=None, gpu_encoder=None), encoder=GPU_ENCODER
        )

    def require_unchanged(self) -> None:
        """Raise CorruptFileError if a file has been replaced or written to since the bundle was verified."""
        if self.stamp is not None:
            _require_stamp(self.folder, self.stamp)

    def expected(self) -> Expected:
        """Load the golden outputs."""
        return Expected(**load_file(self.folder / _EXPECTED))

    @property
    def has_folds(self) -> bool:
        """Whether its run was trained with folds."""
        return self.manifest.has_folds

    def folds(self) -> Folds | None:
        """Load the out-of-fold scores of the run's training photos, if the run had folds."""
        return Folds.read(self.folder, self.manifest.trained_vocabulary) if self.manifest.has_folds else None

    def learned(self) -> KnownPhotos:
        """Load what is kept of the photos that the run learned from. Up to format 3, only its folds name any."""
        if PHOTOS in self.checksums:
            return KnownPhotos(**load_file(self.folder / PHOTOS))
        folds = self.folds()
        return KnownPhotos.of_checksums(folds.photos) if folds else KnownPhotos.of(())

    def validation(self) -> HeldOut | None:
        """Load any stored validation embeddings, from this bundle's own encoder, labelled in the run's vocabulary."""
        if VALIDATION not in self.checksums:
            return None
        arrays = load_file(self.folder / VALIDATION)
        return HeldOut.of(arrays["queries"].astype(np.float32), arrays["labels"], self.folds(), arrays.get("checksums"))

    def copy_with_manifest(self, folder: Path, manifest: Manifest, validation: HeldOut | None = None) -> "Bundle":
        """Write the same graphs and matrices under another manifest, whose operating point may differ.

        `folder` is a staging folder, and may be this bundle's own. `validation` holds the photos that the operating
        point was set on, whose embeddings and labels are stored with it.
        """
        if folder.absolute() != self.folder:
            for name in self.checksums.keys() - {_EXPECTED, _RESIZER}:
                shutil.copyfile(self.folder / name, folder / name)

        expected = self.expected()
        new_offsets = manifest.calibration.applied_to(self.scorer).offsets()
        scores = expected.scores + (new_offsets - self.scorer.offsets())
        replace(expected, scores=scores).save(folder)

        if validation:
            save_arrays(folder / VALIDATION, _validation_arrays(validation))
        BUNDLE_FORMAT.write_index(folder, manifest)
        return Bundle.open(folder)


def write_arrays(folder: Path, scorer: Scorer, expected: Expected) -> None:
    """Write a scorer's matrices and candidates, and the golden outputs, to a bundle's staging folder."""
    save_arrays(folder / MATRICES, {**scorer.matrices, "candidates": scorer.pairs, "seen": scorer.seen})
    expected.save(folder)


def _validation_arrays(validation: HeldOut) -> dict[str, Array]:
    """Keep one row of each photo, from which `HeldOut.of` makes the others again."""
    _, rows = np.unique(validation.photos, return_index=True)
    queries = validation.queries[rows].astype(np.float16)
    return {"queries": queries, "labels": validation.labels[rows], "checksums": validation.checksums[rows]}


def _load_scorer(folder: Path, manifest: Manifest) -> Scorer:
    compression = manifest.compression
    # A compressed scorer reads little or nothing of its largest matrix through numpy, so that is memory-mapped.
    arrays = map_arrays(folder / MATRICES) if compression else load_file(folder / MATRICES)
    pairs = arrays.pop("candidates")
    seen = arrays.pop("seen")
    word_biases = None
    if manifest.added_words:
        word_biases = manifest.added_words.biases(manifest.vocabulary, manifest.trained_vocabulary)
    scorer = Scorer(
        fusion=manifest.fusion,
        vocabulary=manifest.vocabulary,
        pairs=pairs,
        seen=seen,
        matrices=arrays,
        feasibility=manifest.feasibility,
        shortlist=compression.shortlist if compression else None,
        word_biases=word_biases,
        listed=manifest.listed_pairs,
    )
    try:
        return manifest.calibration.applied_to(scorer)
    except CzslError:
        raise CorruptFileError(f"{folder} requires the recall of a state that it lacks. Export it again.") from None


def _require_stamp(folder: Path, stamp: Stamp) -> None:
    if BUNDLE_FORMAT.stamp(folder) != stamp:
        raise CorruptFileError(f"{folder} was replaced while it was being opened. Open it again.")


def _impossible_value(manifest: Manifest, scorer: Scorer) -> str | None:
    """Describe a value that no export writes. Checksums cannot tell, since whoever edits a file can redo them."""
    word_counts = (len(manifest.vocabulary.states), len(manifest.vocabulary.objects))
    if not len(scorer.pairs) or (scorer.pairs < 0).any() or (scorer.pairs >= word_counts).any():
        return "lacks some of the states or objects of its pairs"
    if not 1 <= manifest.top_k <= len(scorer.pairs):
        return f"has a top_k of {manifest.top_k}, for {len(scorer.pairs)} pairs"
    if scorer.rejection and not scorer.rejection.suits(scorer.width):
        return "has a rejection that does not fit its embeddings"
    if manifest.appearance and not manifest.appearance.is_whole:
        return "has an incomplete appearance"
    numbers = {"bias": scorer.bias, **(vars(scorer.confidence) if scorer.confidence else {})}
    numbers |= {f"recall offset for {recall.state}": recall.offset for recall in manifest.calibration.recalls}
    for name, number in numbers.items():
        if number is not None and abs(number) > _LARGEST_CALIBRATION:
            return f"has a {name} of {number:g}"
    return None


def _external_data_files(graph: Path) -> set[str]:
    """List the files that a graph reads weights from. This searches its bytes, since a device has no onnx package."""
    names: set[str] = set()
    if not graph.stat().st_size:
        return names
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        position = data.find(_LOCATION)
        while position >= 0:
            length_at = position + len(_LOCATION)
            name_at = length_at + 1
            length = data[length_at] if length_at < len(data) else 0
            names.add(data[name_at : name_at + length].decode(errors="replace"))
            position = data.find(_LOCATION, name_at)
    return names
