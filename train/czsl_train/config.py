"""The training settings, and how they are read from TOML files and the command line."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from czsl_core.data.csv_reader import lists_only_pairs
from czsl_core.errors import CzslError
from czsl_core.images.preprocess import Resize, check_bit_depth
from czsl_core.io.schema import read_record
from czsl_core.io.text import read_text
from czsl_core.limits import MAX_FOLDS, MAX_IMAGE_SIZE
from czsl_core.types import StrPath
from czsl_train.presets import preset_settings

Adaptation = Literal["none", "lora", "unfreeze", "lora-all"]


class _Range(NamedTuple):
    """What a setting must be, in words and as a test."""

    words: str
    holds: Callable[[float], bool]


T = TypeVar("T")
Positive = Annotated[T, _Range("above 0", lambda value: value > 0)]
NotNegative = Annotated[T, _Range("0 or more", lambda value: value >= 0)]
Fraction = Annotated[T, _Range("from 0 to 1", lambda value: 0 <= value <= 1)]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Every training setting. docs/settings.md describes each one.

    None leaves the choice to the backbone or the method, and the run then records the value that was used.

    Raises:
        CzslError: If a setting is out of range.
    """

    # Model
    method: str = "hgrl"
    backbone: str = "google/siglip-base-patch16-224"
    text_tower: str | None = None
    text_layers: Positive[int | None] = None
    image_size: Positive[int | None] = None
    aspect_ratio: Positive[float] = 1.0
    nearest_positions: bool | None = None
    resize: Resize | None = None
    fast_decode: bool = True
    fast_resize: bool | None = None
    to_srgb: bool | None = None
    bit_depth: int | None = None
    blocks: Positive[int | None] = None
    merge_before: tuple[int, ...] = ()
    skip_blocks: tuple[int, ...] = ()
    mlp_share: Fraction[Positive[float]] = 1.0
    layers: tuple[int, ...] | None = None
    token_grid: Positive[int | None] = None
    depth_balance: NotNegative[float] = 1.0
    width: Positive[int | None] = None
    temperature: Positive[float | None] = None
    word_vectors: str | None = None

    # Text
    text_tuning: Literal["soft", "residual"] | None = None
    freeze_text: bool = False
    zero_shot_start: bool | None = None
    tidy_labels: bool | None = None
    space_before_words: bool | None = None
    state_descriptions: dict[str, str] = field(default_factory=dict, hash=False)
    object_descriptions: dict[str, str] = field(default_factory=dict, hash=False)

    # Optimisation
    losses: dict[str, float] = field(default_factory=lambda: {"labels": 1.0}, hash=False)
    mixup: bool = False
    keep: Literal["best", "last"] = "best"
    epochs: Positive[int] = 10
    patience: Positive[int | None] = None
    photos_per_pair: Positive[int | None] = None
    min_epoch_steps: NotNegative[int | None] = None
    max_epoch_steps: Positive[int | None] = None
    batch_size: Positive[int] = 64
    accumulate: Positive[int] = 1
    learning_rate: Positive[float | None] = None
    text_learning_rate: Positive[float | None] = None
    schedule: Literal["constant", "cosine"] = "cosine"
    warmup_steps: NotNegative[int] = 0
    max_grad_norm: Positive[float | None] = None
    weight_decay: NotNegative[float] = 0.0
    dropout: Fraction[float] = 0.3
    word_dropout: Fraction[float | None] = None
    seed: NotNegative[int] = 0
    folds: int | None = None
    reject_poor_fit: bool | None = None
    reject_distant: bool | None = None

    # Fine-tuning the image encoder
    augment: bool = False
    adapt: Adaptation = "none"
    adapt_layers: NotNegative[int] = 2
    adapt_learning_rate: Positive[float] = 1e-4
    lora_rank: Positive[int] = 8

    # HGRL
    gavr: bool = False
    word_graph: bool = False
    dgp: bool = False
    gape: bool = True
    state_groups: Positive[int] = 3
    object_groups: Positive[int] = 3
    experts_per_image: Positive[int] = 2
    attention_heads: Positive[int] = 4
    residual_attention: bool = False
    swap_words: bool = True
    head_width: Positive[int] = 64
    head_weight: NotNegative[float | None] = None
    loss_weight: NotNegative[float] = 1.0
    zeta: Fraction[float | None] = None
    graph_density: Fraction[float] = 0.05
    pair_zeta: Fraction[float] = 0.5
    mixing: Literal["compatible", "printed"] = "compatible"
    mix_share: Fraction[float] = 1.0
    enhance_share: Fraction[float] = 0.0
    fusion: Literal["probability", "log"] = "log"

    # HPL
    prompts: tuple[Literal["state", "object", "pair"], ...] = ("state", "object", "pair")
    alpha: Fraction[float | None] = None
    thing_word: str = "thing"
    the_word: str = "the"

    # Resources
    device: str = "auto"
    feature_precision: Literal["auto", "fp32"] | None = None
    cache_gb: NotNegative[float] = 20.0
    text_chunk: Positive[int] = 1024
    keep_photos: NotNegative[int] = 0

    def __post_init__(self) -> None:
        if not self.prompts:
            raise CzslError("The setting prompts must list at least one of state, object and pair.")
        if self.image_size is not None and self.image_size > MAX_IMAGE_SIZE:
            raise CzslError(f"The setting image_size is {self.image_size}, and the limit is {MAX_IMAGE_SIZE}.")
        if self.aspect_ratio != 1 and self.image_size is None:
            raise CzslError("aspect_ratio reshapes a square of image_size pixels. Add --image-size.")
        if self.folds is not None and not 0 <= self.folds <= MAX_FOLDS:
            raise CzslError(f"The setting folds must be from 0 to {MAX_FOLDS}, such as 5, not {self.folds}.")
        if self.patience and self.keep == "last":
            raise CzslError("patience counts the epochs since the best one, so it rules out keep = last.")
        check_bit_depth(self.bit_depth)
        for name, limit in _RANGES:
            value = getattr(self, name)
            if value is not None and not limit.holds(value):
                raise CzslError(f"The setting {name} must be {limit.words}, not {value}.")
        if not self.losses or not all(weight > 0 for weight in self.losses.values()):
            raise CzslError("The setting losses must give at least one loss, and each a weight above 0.")

    @classmethod
    def from_preset(cls, name: str, method: str = "hgrl") -> "TrainConfig":
        """Make a config with a paper's settings for a benchmark.

        Args:
            name: "ut-zappos", "mit-states" or "c-gqa".
            method: The method to train, which decides whose paper is followed.

        Returns:
            The config.

        Raises:
            CzslError: If there is no such preset.
        """
        return cls(method=method, **preset_settings(name, method))

    def updated(self, settings: Mapping[str, Any], source: str = "Settings") -> "TrainConfig":
        """Copy this config with some settings changed, and check the names and types of all.

        Args:
            settings: New values by name.
            source: Where they came from, for error messages.

        Returns:
            The changed copy.

        Raises:
            CzslError: If a name is unknown, or a value has the wrong type or is out of range.
        """
        return read_record(TrainConfig, {**dataclasses.asdict(self), **settings}, source)


_RANGES = [
    (each.name, limit) for each in dataclasses.fields(TrainConfig) for limit in getattr(each.type, "__metadata__", ())
]


def default_config(data: StrPath) -> TrainConfig:
    """Choose the default settings. A CSV of pairs alone has nothing to train on, so its method is zero-shot."""
    if lists_only_pairs(Path(data)):
        return TrainConfig(method="zero-shot")
    return TrainConfig()


def unset_settings(config: TrainConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick those of the fallback `values` whose setting is None in `config`."""
    return {name: value for name, value in values.items() if getattr(config, name) is None}


def read_settings(path: Path) -> dict[str, Any]:
    """Read settings from a TOML file, without checking them."""
    import tomllib  # not at the top, since Python 3.10 lacks it and must still import this module

    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CzslError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise CzslError(f"{path} is nested too deeply to be a file of settings.") from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the `key=value` arguments of `--set`, without checking them.

    A value that is not valid TOML is taken as plain text, and hyphens in names become underscores.
    """
    import tomllib

    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise CzslError(f"A setting is written key=value, not '{assignment}'.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = text
        name = key.strip().replace("-", "_")
        settings[name] = value
    return settings
