"""A bundle on disk. docs/formats.md describes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors.numpy import load_file

from czsl_core.files import StrPath, save_arrays
from czsl_core.images import Framing
from czsl_core.store import FolderFormat
from czsl_core.vocabulary import Array, Vocabulary, World
from czsl_runtime.scoring import Calibration, Fusion, Scorer

Precision = Literal["fp32", "fp16"]

ENCODER, ENCODER_DATA, SCORER = "encoder.onnx", "encoder.onnx.data", "scorer.onnx"
_MATRICES, _EXPECTED = "matrices.safetensors", "expected.safetensors"
BUNDLE_FORMAT = FolderFormat("bundle", 1, "manifest.json", (ENCODER, SCORER, _MATRICES, _EXPECTED), (ENCODER_DATA,))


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


@dataclass(frozen=True)
class Manifest:
    method: str
    backbone: str
    world: World
    feasibility: float | None
    precision: Precision
    framing: Framing
    fusion: Fusion
    top_k: int
    calibration: Calibration
    overflow_layers: tuple[str, ...]
    parity: Parity | None
    vocabulary: Vocabulary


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
        arrays = load_file(path / _MATRICES)
        pairs, seen, bias = arrays.pop("candidates"), arrays.pop("seen"), manifest.calibration.validation.bias
        scorer = Scorer(manifest.fusion, manifest.vocabulary, pairs, seen, arrays, bias, manifest.feasibility)
        return cls(path, manifest, checksums, scorer)

    def expected(self) -> Expected:
        return Expected(**load_file(self.folder / _EXPECTED))


def write_arrays(folder: Path, scorer: Scorer, expected: Expected) -> None:
    save_arrays(folder / _MATRICES, {**scorer.matrices, "candidates": scorer.pairs, "seen": scorer.seen})
    save_arrays(folder / _EXPECTED, vars(expected))
