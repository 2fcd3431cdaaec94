"""Every training setting. docs/settings.md describes them."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from czsl_core.data.csv_reader import lists_only_pairs
from czsl_core.errors import CzslError
from czsl_core.images.preprocess import Resize
from czsl_core.io.schema import read_record
from czsl_core.io.text import read_text
from czsl_core.limits import MAX_IMAGE_SIZE
from czsl_core.types import StrPath
from czsl_train.presets import preset_settings

_POSITIVE = (
    *("text_layers", "token_grid", "width", "temperature", "epochs", "batch_size", "learning_rate"),
    *("state_groups", "object_groups", "experts_per_image", "attention_heads", "image_size"),
    *("accumulate", "adapt_learning_rate", "lora_rank", "text_chunk", "blocks", "head_width"),
    "text_learning_rate",
)
_NOT_NEGATIVE = (
    *("seed", "depth_balance", "weight_decay", "loss_weight", "cache_gb", "keep_photos", "adapt_layers"),
    *("min_epoch_steps", "head_weight"),
)
_FRACTIONS = ("dropout", "word_dropout", "zeta", "graph_density", "pair_zeta", "mix_share", "enhance_share", "alpha")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """None means the backbone's or the method's own choice, which the run then records."""

    method: str = "hgrl"
    backbone: str = "google/siglip-base-patch16-224"
    text_tower: str | None = None
    text_layers: int | None = None
    image_size: int | None = None
    resize: Resize | None = None
    fast_decode: bool = True
    blocks: int | None = None
    merge_before: tuple[int, ...] = ()
    layers: tuple[int, ...] | None = None
    token_grid: int | None = None
    depth_balance: float = 1.0
    width: int | None = None
    temperature: float | None = None
    word_vectors: str | None = None

    text_tuning: Literal["soft", "residual"] | None = None
    zero_shot_start: bool | None = None
    tidy_labels: bool | None = None
    state_descriptions: dict[str, str] = field(default_factory=dict, hash=False)
    object_descriptions: dict[str, str] = field(default_factory=dict, hash=False)

    epochs: int = 10
    min_epoch_steps: int | None = None
    batch_size: int = 64
    accumulate: int = 1
    learning_rate: float | None = None
    text_learning_rate: float | None = None
    schedule: Literal["constant", "cosine"] = "cosine"
    weight_decay: float = 0.0
    dropout: float = 0.3
    word_dropout: float | None = None
    seed: int = 0

    augment: bool = False
    adapt: Literal["none", "lora", "unfreeze"] = "none"
    adapt_layers: int = 2
    adapt_learning_rate: float = 1e-4
    lora_rank: int = 8

    gavr: bool = True
    word_graph: bool = True
    dgp: bool = True
    gape: bool = True
    state_groups: int = 3
    object_groups: int = 3
    experts_per_image: int = 2
    attention_heads: int = 4
    swap_words: bool = True
    head_width: int = 64
    head_weight: float | None = None
    loss_weight: float = 1.0
    zeta: float | None = None
    graph_density: float = 0.05
    pair_zeta: float = 0.5
    mixing: Literal["compatible", "printed"] = "compatible"
    mix_share: float = 1.0
    enhance_share: float = 1.0
    fusion: Literal["probability", "log"] = "log"

    prompts: tuple[Literal["state", "object", "pair"], ...] = ("state", "object", "pair")
    alpha: float | None = None
    thing_word: str = "thing"
    the_word: str = "the"

    device: str = "auto"
    cache_gb: float = 20.0
    text_chunk: int = 1024
    keep_photos: int = 32

    def __post_init__(self) -> None:
        if not self.prompts:
            raise CzslError("The setting prompts must list at least one of state, object and pair.")
        if (self.image_size or 0) > MAX_IMAGE_SIZE:
            raise CzslError(f"The setting image_size is {self.image_size}, and the limit is {MAX_IMAGE_SIZE}.")
        for name, value in vars(self).items():
            if value is None:
                continue
            if name in _POSITIVE and value <= 0:
                raise CzslError(f"The setting {name} must be above 0, not {value}.")
            if name in _NOT_NEGATIVE and value < 0:
                raise CzslError(f"The setting {name} must be 0 or more, not {value}.")
            if name in _FRACTIONS and not 0 <= value <= 1:
                raise CzslError(f"The setting {name} must be from 0 to 1, not {value}.")

    @classmethod
    def from_preset(cls, name: str, method: str = "hgrl") -> "TrainConfig":
        """A paper's settings for `ut-zappos`, `mit-states` or `c-gqa`."""
        return cls(method=method, **preset_settings(name, method))

    def updated(self, settings: Mapping[str, Any], source: str = "Settings") -> "TrainConfig":
        """A copy with `settings` applied, after checking their names and types."""
        return read_record(TrainConfig, {**dataclasses.asdict(self), **settings}, source)


def default_config(data: StrPath) -> TrainConfig:
    """A CSV of pairs alone has nothing to train on, and gives the zero-shot model."""
    return TrainConfig(method="zero-shot") if lists_only_pairs(Path(data)) else TrainConfig()


def read_settings(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CzslError(f"{path} is not valid TOML: {error}.") from error


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` strings, whose values are TOML or else bare text."""
    import tomllib

    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise CzslError(f"A setting is written key=value, not '{assignment}'.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        settings[key.strip().replace("-", "_")] = value
    return settings
