"""The ways for a tower to do less work, and the order in which they are tried."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from czsl_train.backbones.token_merging import token_count
from czsl_train.model import Model

# Shares of the image's side, and of a ViT's blocks.
_SIDES = (0.86, 0.72, 0.57, 0.5, 0.43, 0.36, 0.29)
_FIRST_SIDE = 0.43
_DEPTHS = (0.75, 0.66, 0.58, 0.5)
_STUDENT_SIZE, _STUDENT_SIDES = 128, (0.875, 0.75, 0.5)
_SIDE_STEP, _MOST_GRID, _LEAST_PATCHES_TO_MERGE = 16, 4, 16


@dataclass(frozen=True)
class Variant:
    """`blocks` is None for all of them."""

    backbone: str
    image_size: int
    blocks: int | None = None
    merge_before: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        parts = [f"{self.image_size} px", *([f"depth {self.blocks}"] if self.blocks else [])]
        return ", ".join([*parts, *(["merged tokens"] if self.merge_before else [])])

    def settings(self) -> dict[str, Any]:
        return {**vars(self), "token_grid": _MOST_GRID}

    def is_milder_than(self, other: "Variant") -> bool:
        """Whether it does all the work that `other` does."""
        return (
            self.backbone == other.backbone
            and self.image_size >= other.image_size
            and (self.blocks or math.inf) >= (other.blocks or math.inf)
            and set(self.merge_before) <= set(other.merge_before)
        )


@dataclass(frozen=True)
class Shape:
    """A tower's `depth` in blocks, and the side of its `patch` in pixels if it is a plain ViT."""

    depth: int
    patch: int | None

    @classmethod
    def of(cls, model: Model) -> "Shape":
        blocks, size = model.tower.blocks(), model.backbone.preprocessing.size
        count = token_count(model.tower, blocks[0], size)
        return cls(len(blocks), size // math.isqrt(count) if count else None)


def explore(start: Variant, shape: Shape, drop_of: Callable[[Variant], float], budget: float) -> None:
    """Shrink the image, then drop blocks, then merge tokens, each for as long as the drop keeps to the budget.

    Resolution comes first because it saves the most. Blocks are dropped from the smallest size within the budget.
    """
    step = shape.patch or _SIDE_STEP
    sizes = {step * max(round(share * start.image_size / step), 2) for share in _SIDES}
    ladder = [dataclasses.replace(start, image_size=s) for s in sorted(sizes, reverse=True) if s < start.image_size]
    best, aim = start, _FIRST_SIDE * start.image_size
    middle = min(range(len(ladder)), key=lambda i: abs(ladder[i].image_size - aim), default=0)
    while ladder:  # a bisection, since each size costs a pass over all the photos
        if drop_of(ladder[middle]) <= budget:
            best, ladder = ladder[middle], ladder[middle + 1 :]
            middle = (len(ladder) - 1) // 2
        else:
            ladder = ladder[:middle]
            middle = len(ladder) // 2

    depths = {round(share * shape.depth) for share in _DEPTHS} if shape.patch else {shape.depth - 1}
    shallower = [dataclasses.replace(best, blocks=n) for n in sorted(depths, reverse=True) if 0 < n < shape.depth]
    best = _descend(best, shallower, drop_of, budget)

    if shape.patch and not best.merge_before and (best.image_size // shape.patch) ** 2 >= _LEAST_PATCHES_TO_MERGE:
        depth = best.blocks or shape.depth
        steps = dict.fromkeys([(2 * depth // 3,), tuple(sorted({depth // 3, 2 * depth // 3}))])
        _descend(best, [dataclasses.replace(best, merge_before=before) for before in steps], drop_of, budget)


def explore_student(
    backbone: str, largest: int, shape_of: Callable[[], Shape], drop_of: Callable[[Variant], float], budget: float
) -> None:
    """`shape_of` describes the tower that was last tried. A CNN's last stage often adds more cost than accuracy."""
    best = whole = Variant(backbone, min(_STUDENT_SIZE, largest))
    if math.isinf(drop := drop_of(whole)):
        return
    shape = shape_of()
    shallower = dataclasses.replace(whole, blocks=round(_DEPTHS[0] * shape.depth) if shape.patch else shape.depth - 1)
    if drop_of(shallower) <= budget:
        best = shallower
    elif drop > budget:
        return
    smaller = [dataclasses.replace(best, image_size=round(share * best.image_size)) for share in _STUDENT_SIDES]
    _descend(best, smaller, drop_of, budget)


def _descend(best: Variant, ladder: list[Variant], drop_of: Callable[[Variant], float], budget: float) -> Variant:
    for variant in ladder:
        if drop_of(variant) > budget:
            break
        best = variant
    return best
