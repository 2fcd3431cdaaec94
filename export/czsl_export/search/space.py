"""The search space: the ways to make an image encoder cheaper, and the order in which they are tried."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from czsl_train.adaptation.pruning import is_prunable
from czsl_train.adaptation.spec import EncoderSpec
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
_STUDENT_SIZE_SHARES = (0.875, 0.75, 0.66, 0.5)
# The steps of self-distillation. Image sizes come first, since they lose least for what they save: each share of the
# side has the points of AUC that it is likely to cost. Then come the share of the MLPs kept, and of the blocks skipped.
_SELF_SIZE_COSTS = {0.72: 0.0, 0.57: 1.0, 0.43: 2.0}
_SELF_PRUNING = ((0.5, 0.25), (0.25, 0.34))


@dataclass(frozen=True)
class EncoderShape:
    """What the search needs to know of an image encoder's architecture.

    Attributes:
        depth: Its number of blocks.
        patch: The side of a patch in pixels if it is a plain ViT, and otherwise None.
    """

    depth: int
    patch: int | None
    is_prunable: bool = False

    @classmethod
    def of(cls, model: Model) -> "EncoderShape":
        """Inspect a model's image encoder."""
        blocks = model.tower.blocks()
        size = model.backbone.preprocessing.size
        if model.tower.grid:
            return cls(len(blocks), size // model.tower.grid[0], is_prunable(model.tower))
        tokens = token_count(model.tower, blocks[0], size)
        patch = size // math.isqrt(tokens) if tokens else None
        return cls(len(blocks), patch, is_prunable(model.tower))

    def smaller_sizes(self, size: int, shares: Sequence[float]) -> list[int]:
        """Shrink an image's side by each share, to whole patches. List the distinct smaller sizes, largest first."""
        step = self.patch or _SIZE_STEP
        rounded = {step * max(round(share * size / step), 2) for share in shares}
        return sorted((smaller for smaller in rounded if smaller < size), reverse=True)


# Tries a variant, and tells whether it keeps to the budget. None means that it could not be tried.
TryVariant = Callable[[EncoderSpec], bool | None]


def explore(start: EncoderSpec, shape: EncoderShape, try_variant: TryVariant) -> None:
    """Fit new heads to a smaller image and then to fewer blocks, each for as long as that keeps to the budget.

    Resolution comes first because it saves the most. Blocks are dropped from the smallest size within the budget.
    """
    best = _bisect_image_sizes(start, shape, try_variant)
    _try_in_order(_shallower_variants(best, shape), try_variant)


def explore_self(
    start: EncoderSpec,
    shape: EncoderShape,
    try_variant: Callable[[EncoderSpec, int], bool | None],
    choose_blocks: Callable[[int], tuple[int, ...]],
    points: float,
) -> None:
    """Self-distil to the image size that a budget of `points` is likely to allow, and go on from there.

    If that size fails, larger ones are tried. If it passes, smaller ones are, and then pruning, until a step fails.
    `try_variant` must start each variant from the weights of the one before, and is told how many more may follow.
    `choose_blocks` picks a number of blocks that the last one can best do without.
    """
    assert start.image_size, "a run records it"
    sizes = shape.smaller_sizes(start.image_size, list(_SELF_SIZE_COSTS))
    likely = shape.smaller_sizes(
        start.image_size, [share for share, cost in _SELF_SIZE_COSTS.items() if cost <= points]
    )
    first = max(len(likely) - 1, 0)
    prunings = [step for step in _SELF_PRUNING if shape.is_prunable and step[0] < start.mlp_share]

    variant = dataclasses.replace(start, adapt="lora-all")
    for index in range(first, len(sizes)):
        variant = dataclasses.replace(variant, image_size=sizes[index])
        is_within = try_variant(variant, len(sizes) - 1 - index + len(prunings))
        if is_within is False and index == first:
            for larger in reversed(range(first)):
                if try_variant(dataclasses.replace(variant, image_size=sizes[larger]), larger) is not False:
                    break
        if not is_within:
            return

    for number, (mlp_share, skipped_share) in enumerate(prunings, start=1):
        more_blocks = math.floor(skipped_share * shape.depth) - len(variant.skip_blocks)
        skipped = variant.skip_blocks + (choose_blocks(more_blocks) if more_blocks > 0 else ())
        variant = dataclasses.replace(variant, mlp_share=mlp_share, skip_blocks=tuple(sorted(skipped)))
        if not try_variant(variant, len(prunings) - number):
            return


def explore_student(
    backbone: str, max_size: int, last_shape: Callable[[], EncoderShape], try_variant: TryVariant
) -> None:
    """Try a student backbone whole, then shallower, and then on smaller images.

    `max_size` is the teacher's image size. `last_shape` gives the shape of the encoder that was last tried.
    """
    size = min(_STUDENT_SIZE, max_size)
    whole = EncoderSpec(backbone, size)
    is_whole_within = try_variant(whole)
    if is_whole_within is None:
        return

    # This is tried even if the whole one fails: a CNN's last stage often adds more cost than accuracy.
    shape = last_shape()
    blocks = round(_DEPTH_SHARES[0] * shape.depth) if shape.patch else shape.depth - 1
    shallower = dataclasses.replace(whole, blocks=blocks)
    best = whole
    if try_variant(shallower):
        best = shallower
    elif not is_whole_within:
        return
    sizes = shape.smaller_sizes(size, _STUDENT_SIZE_SHARES)
    _try_in_order([dataclasses.replace(best, image_size=smaller) for smaller in sizes], try_variant)


def _bisect_image_sizes(start: EncoderSpec, shape: EncoderShape, try_variant: TryVariant) -> EncoderSpec:
    """Find the smallest image size within the budget. It bisects, since each size costs a pass over all photos."""
    assert start.image_size, "a run records it"
    sizes = shape.smaller_sizes(start.image_size, _SIZE_SHARES)
    first_size = _FIRST_SIZE_SHARE * start.image_size
    middle = min(range(len(sizes)), key=lambda index: abs(sizes[index] - first_size), default=0)
    best = start
    while sizes:
        variant = dataclasses.replace(start, image_size=sizes[middle])
        if try_variant(variant):
            best = variant
            sizes = sizes[middle + 1 :]
            middle = (len(sizes) - 1) // 2
        else:
            sizes = sizes[:middle]
            middle = len(sizes) // 2
    return best


def _shallower_variants(variant: EncoderSpec, shape: EncoderShape) -> list[EncoderSpec]:
    """List the variants with fewer blocks, deepest first. Only a ViT loses more than its last one."""
    depths = {shape.depth - 1}
    if shape.patch:
        depths = {round(share * shape.depth) for share in _DEPTH_SHARES}
    valid = [depth for depth in depths if 0 < depth < shape.depth]
    return [dataclasses.replace(variant, blocks=depth) for depth in sorted(valid, reverse=True)]


def _try_in_order(variants: list[EncoderSpec], try_variant: TryVariant) -> None:
    """Try variants until one leaves the budget."""
    for variant in variants:
        if not try_variant(variant):
            return
