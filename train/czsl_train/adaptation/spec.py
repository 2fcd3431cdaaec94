"""What an image encoder is, as one value."""

import math
from dataclasses import dataclass, fields

from czsl_train.config import Adaptation, TrainConfig


@dataclass(frozen=True)
class EncoderSpec:
    """The settings of `TrainConfig` that shape the image encoder. By default it is whole, at full size, and frozen."""

    backbone: str
    image_size: int | None = None
    blocks: int | None = None
    merge_before: tuple[int, ...] = ()
    skip_blocks: tuple[int, ...] = ()
    mlp_share: float = 1.0
    adapt: Adaptation = "none"

    @classmethod
    def of(cls, config: TrainConfig) -> "EncoderSpec":
        """Take the settings from a config. `config.updated(vars(spec))` puts them back."""
        return cls(**{field.name: getattr(config, field.name) for field in fields(cls)})

    @property
    def name(self) -> str:
        """A short description, such as "98 px, depth 9"."""
        parts = [f"{self.image_size} px"]
        if self.blocks:
            parts.append(f"depth {self.blocks}")
        if self.merge_before:
            parts.append("merged tokens")
        if self.mlp_share < 1:
            parts.append(f"{self.mlp_share:.0%} MLP")
        if self.skip_blocks:
            parts.append(f"{len(self.skip_blocks)} of the blocks skipped")
        return ", ".join(parts)

    def is_milder_than(self, other: "EncoderSpec") -> bool:
        """Tell whether this encoder is reduced no further than another, in any respect."""
        return (
            self.backbone == other.backbone
            and (self.image_size or math.inf) >= (other.image_size or math.inf)
            and (self.blocks or math.inf) >= (other.blocks or math.inf)
            and set(self.merge_before) <= set(other.merge_before)
            and set(self.skip_blocks) <= set(other.skip_blocks)
            and self.mlp_share >= other.mlp_share
        )
