"""The records of a bundle's manifest.json. Their field names are its keys."""

from dataclasses import dataclass
from typing import Any, Literal

from czsl_core.images.preprocess import Preprocessing
from czsl_core.metrics.bootstrap import AucDrop
from czsl_core.types import Array, World
from czsl_core.vocabulary import Descriptions, Vocabulary
from czsl_runtime.calibration import Calibration
from czsl_runtime.calibration.appearance import Appearance
from czsl_runtime.frame_size import FrameSize
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Fusion

Precision = Literal["fp32", "fp16", "int8"]
Int8Form = Literal["cpu", "tensorrt"]


@dataclass(frozen=True)
class Parity:
    """How closely a bundle follows its run on the same photos. Agreements and AUCs are fractions.

    The AUCs are those of the closed world, but for `open_auc_drop`, which a bundle of the open world has.
    """

    backend: str
    photos: int
    source: str
    top1_agreement: float
    median_query_error: float
    run_auc: float | None
    bundle_auc: float | None
    exact_auc_gap: float | None
    auc_drop: AucDrop | None = None
    open_auc_drop: AucDrop | None = None


@dataclass(frozen=True)
class Int8:
    """How the image encoder was quantized.

    Attributes:
        form: The runtime that the quantization scheme suits.
        layers: How many layers are int8.
        float_layers: The layers that stay in float, usually because they are too sensitive.
    """

    form: Int8Form
    layers: int
    float_layers: tuple[str, ...]


@dataclass(frozen=True)
class GpuEncoder:
    """A second image encoder, which GPUs run. Its fields take the place of the manifest's own there."""

    precision: Precision
    overflow_layers: tuple[str, ...]
    parity: Parity | None = None


@dataclass(frozen=True)
class Compression:
    """How the pair matrix was compressed. `top1_agreement` is with the dense scorer, on validation."""

    form: ScorerForm
    shortlist: int | None
    top1_agreement: float | None


@dataclass(frozen=True)
class Optimized:
    """What `optimize` chose. The drops and the agreement are fractions.

    Attributes:
        candidate: The chosen candidate's name.
        backend: Where it was measured.
        max_auc_drop: The AUC that it was allowed to lose.
        auc_drop: What it lost on validation, or None if there were no labels.
        speed_up: Its speed over that of the run in fp32.
        world: The world of that AUC.
        min_agreement: How often its top pair had to be the run's, if that was part of the budget.
    """

    candidate: str
    backend: str
    max_auc_drop: float
    auc_drop: float | None
    speed_up: float
    world: World
    min_agreement: float | None = None


@dataclass(frozen=True)
class Relabelled:
    """How `relabel` changed the label set.

    Attributes:
        trained: The run's own vocabulary.
        photos: How many validation photos show one of the new label set's pairs.
        borrowed: Whether those could not set the unseen bias, so that it was calibrated with the other photos' pairs
            added to the candidates.
    """

    trained: Vocabulary
    photos: int
    borrowed: bool


@dataclass(frozen=True)
class AddedWords:
    """The states and objects that were added without training.

    Attributes:
        state_bias: What is added to the score of a pair with an untrained state.
        object_bias: The same for an untrained object.
        descriptions: How the words were described to the text encoder.
    """

    state_bias: float
    object_bias: float
    descriptions: Descriptions

    def biases(self, vocabulary: Vocabulary, trained: Vocabulary) -> tuple[Array, Array]:
        """Return the biases of the states [S] and of the objects [O], which are 0 for the words in `trained`."""
        is_new_state, is_new_object = vocabulary.not_in(trained)
        return self.state_bias * is_new_state, self.object_bias * is_new_object


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`. Field names are its keys, and `framing` holds the preprocessing."""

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
    scorer_version: int
    int8: Int8 | None = None
    compression: Compression | None = None
    optimized: Optimized | None = None
    relabelled: Relabelled | None = None
    added_words: AddedWords | None = None
    frame_size: FrameSize | None = None
    listed_pairs: bool = False
    has_folds: bool = False
    gpu_encoder: GpuEncoder | None = None
    appearance: Appearance | None = None

    @property
    def trained_vocabulary(self) -> Vocabulary:
        """The run's vocabulary, even if the bundle has been relabelled."""
        return self.relabelled.trained if self.relabelled else self.vocabulary

    @property
    def has_own_queries(self) -> bool:
        """Whether the embeddings differ from the run's by enough to need their own bias and confidence calibration."""
        return bool(self.int8 or self.optimized)


def upgrade(manifest: dict[str, Any], version: int) -> None:
    """Bring the contents of an earlier manifest.json up to date. Any version may lack the keys that were unset."""
    manifest.setdefault("scorer_version", 1)
    manifest["calibration"].setdefault("goal", {})
    if manifest.get("optimized"):
        manifest["optimized"].setdefault("world", "closed")
