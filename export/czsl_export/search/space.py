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
# The steps of self-distillation: the points of AUC that each is likely to cost, and the shares that it keeps of the
# image's side and of the MLPs. For the same work, some of both loses less than much of either.
_SELF_STEPS = (
    (0.0, 0.72, 1.0),
    (1.0, 0.57, 1.0),
    (2.0, 0.5, 0.75),
    (4.0, 0.43, 0.5),
    (6.0, 0.36, 0.4),
    (9.0, 0.29, 0.3),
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
    start: EncoderSpec, shape: EncoderShape, try_variant: Callable[[EncoderSpec, int], bool | None], points: float
) -> None:
    """Self-distil to the step that a budget of `points` is likely to allow, and go on from there.

    If it passes, cheaper steps are tried until one fails. If it fails, milder ones are until one passes.
    `try_variant` is told how many more may follow.
    """
    assert start.image_size, "a run records it"
    costs: dict[EncoderSpec, float] = {}
    for cost, size_share, mlp_share in _SELF_STEPS:
        for size in shape.smaller_sizes(start.image_size, [size_share]):
            kept = mlp_share * start.mlp_share if shape.is_prunable else start.mlp_share
            costs.setdefault(dataclasses.replace(start, image_size=size, mlp_share=kept, adapt="lora-all"), cost)
    steps = list(costs)
    if not steps:
        return
    first = max(sum(cost <= points for cost in costs.values()) - 1, 0)

    verdict = try_variant(steps[first], len(steps) - 1)
    if verdict is None:
        return
    others = steps[first + 1 :] if verdict else steps[:first][::-1]
    for number, variant in enumerate(others, start=1):
        if try_variant(variant, len(others) - number) != verdict:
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
