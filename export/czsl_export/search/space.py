"""The search space: the ways to make an image encoder cheaper, and the order in which they are tried."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from czsl_train.backbones.token_merging import token_count
from czsl_train.model import Model

# Image sizes to try, as shares of the original's side, and the share to try first.
_SIZE_SHARES = (0.86, 0.72, 0.57, 0.5, 0.43, 0.36, 0.29)
_FIRST_SIZE_SHARE = 0.43
# Sizes are multiples of a ViT's patch, and otherwise of this.
_SIZE_STEP = 16
# Depths to try, as shares of a ViT's blocks.
_DEPTH_SHARES = (0.75, 0.66, 0.58, 0.5)
_STUDENT_SIZE = 128
_STUDENT_SIZE_SHARES = (0.875, 0.75, 0.5)
_MAX_TOKEN_GRID = 4
_MIN_PATCHES_TO_MERGE = 16


@dataclass(frozen=True)
class Variant:
    """One configuration of the image encoder.

    Attributes:
        backbone: The backbone's name or folder.
        image_size: The input's side, in pixels.
        blocks: How many blocks are kept, or None for all.
        merge_before: The blocks before which tokens are merged.
    """

    backbone: str
    image_size: int
    blocks: int | None = None
    merge_before: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """A short description, such as "98 px, depth 9"."""
        parts = [f"{self.image_size} px"]
        if self.blocks:
            parts.append(f"depth {self.blocks}")
        if self.merge_before:
            parts.append("merged tokens")
        return ", ".join(parts)

    def settings(self) -> dict[str, Any]:
        """Translate the variant into training settings.

        Returns:
            Fields of `TrainConfig`, by name.
        """
        return {**vars(self), "token_grid": _MAX_TOKEN_GRID}

    def is_milder_than(self, other: "Variant") -> bool:
        """Tell whether this variant is reduced no further than another, in any respect.

        Args:
            other: The variant to compare with.

        Returns:
            Whether this one does all the computation that `other` does.
        """
        return (
            self.backbone == other.backbone
            and self.image_size >= other.image_size
            and (self.blocks or math.inf) >= (other.blocks or math.inf)
            and set(self.merge_before) <= set(other.merge_before)
        )


@dataclass(frozen=True)
class EncoderShape:
    """What the search needs to know of an image encoder's architecture.

    Attributes:
        depth: Its number of blocks.
        patch: The side of a patch in pixels if it is a plain ViT, and otherwise None.
    """

    depth: int
    patch: int | None

    @classmethod
    def of(cls, model: Model) -> "EncoderShape":
        """Inspect a model's image encoder.

        Args:
            model: The model.

        Returns:
            Its encoder's shape.
        """
        blocks = model.tower.blocks()
        size = model.backbone.preprocessing.size
        tokens = token_count(model.tower, blocks[0], size)
        patch = size // math.isqrt(tokens) if tokens else None
        return cls(len(blocks), patch)


# Tries a variant, and returns the AUC that it loses as a fraction, or infinity if it could not be tried.
TryVariant = Callable[[Variant], float]


def explore(start: Variant, shape: EncoderShape, try_variant: TryVariant, budget: float) -> None:
    """Shrink the image, then drop blocks, then merge tokens, each for as long as the drop keeps to the budget.

    Resolution comes first because it saves the most. Blocks are dropped from the smallest size within the budget.

    Args:
        start: The run as it was trained.
        shape: Its encoder's shape.
        try_variant: Called for each variant. It is the caller's to keep the results.
        budget: The AUC that may be lost, as a fraction.
    """
    best = _bisect_image_sizes(start, shape, try_variant, budget)
    best = _try_in_order(best, _shallower_variants(best, shape), try_variant, budget)
    _try_in_order(best, _merged_variants(best, shape), try_variant, budget)


def explore_student(
    backbone: str, max_size: int, last_shape: Callable[[], EncoderShape], try_variant: TryVariant, budget: float
) -> None:
    """Try a student backbone whole, then shallower, and then on smaller images.

    Args:
        backbone: The student's backbone.
        max_size: The teacher's image size, which the student does not exceed.
        last_shape: Gives the shape of the encoder that was last tried.
        try_variant: Called for each variant. It is the caller's to keep the results.
        budget: The AUC that may be lost, as a fraction.
    """
    whole = Variant(backbone, min(_STUDENT_SIZE, max_size))
    whole_drop = try_variant(whole)
    if math.isinf(whole_drop):
        return

    # This is tried even if the whole one fails: a CNN's last stage often adds more cost than accuracy.
    shape = last_shape()
    blocks = round(_DEPTH_SHARES[0] * shape.depth) if shape.patch else shape.depth - 1
    shallower = dataclasses.replace(whole, blocks=blocks)
    best = whole
    if try_variant(shallower) <= budget:
        best = shallower
    elif whole_drop > budget:
        return
    smaller = [dataclasses.replace(best, image_size=round(share * best.image_size)) for share in _STUDENT_SIZE_SHARES]
    _try_in_order(best, smaller, try_variant, budget)


def _bisect_image_sizes(start: Variant, shape: EncoderShape, try_variant: TryVariant, budget: float) -> Variant:
    """Find the smallest image size within the budget. It bisects, since each size costs a pass over all photos."""
    step = shape.patch or _SIZE_STEP
    rounded = {step * max(round(share * start.image_size / step), 2) for share in _SIZE_SHARES}
    sizes = sorted((size for size in rounded if size < start.image_size), reverse=True)
    first_size = _FIRST_SIZE_SHARE * start.image_size
    middle = min(range(len(sizes)), key=lambda index: abs(sizes[index] - first_size), default=0)
    best = start
    while sizes:
        variant = dataclasses.replace(start, image_size=sizes[middle])
        if try_variant(variant) <= budget:
            best = variant
            sizes = sizes[middle + 1 :]
            middle = (len(sizes) - 1) // 2
        else:
            sizes = sizes[:middle]
            middle = len(sizes) // 2
    return best


def _shallower_variants(variant: Variant, shape: EncoderShape) -> list[Variant]:
    """List the variants with fewer blocks, deepest first. Only a ViT loses more than its last one."""
    depths = {shape.depth - 1}
    if shape.patch:
        depths = {round(share * shape.depth) for share in _DEPTH_SHARES}
    valid = [depth for depth in depths if 0 < depth < shape.depth]
    return [dataclasses.replace(variant, blocks=depth) for depth in sorted(valid, reverse=True)]


def _merged_variants(variant: Variant, shape: EncoderShape) -> list[Variant]:
    """List the variants of a ViT that merge tokens: at two thirds of its depth, and then at one third too."""
    if not shape.patch or variant.merge_before:
        return []
    patches = (variant.image_size // shape.patch) ** 2
    if patches < _MIN_PATCHES_TO_MERGE:
        return []
    depth = variant.blocks or shape.depth
    early = depth // 3
    late = 2 * depth // 3
    variants = [dataclasses.replace(variant, merge_before=(late,))]
    if early != late:
        variants.append(dataclasses.replace(variant, merge_before=(early, late)))
    return variants


def _try_in_order(best: Variant, variants: list[Variant], try_variant: TryVariant, budget: float) -> Variant:
    """Try variants until one exceeds the budget. Return the last that did not, or `best` if there is none."""
    for variant in variants:
        if try_variant(variant) > budget:
            break
        best = variant
    return best
