"""What a user asks of a bundle: the pairs that it chooses among, and its operating point."""

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, get_args

from czsl_core.errors import CzslError
from czsl_core.options.flags import Flag
from czsl_core.types import Decide, StrPath, World

# Larger than any difference of scores, and small enough for fp32 to keep their order.
_MAX_BIAS = 1000


@dataclass(frozen=True)
class Goal:
    """What the operating point is set for. By default, it is the best harmonic mean of seen and unseen accuracy.

    With `reject_poor_fit`, a low top score means that an image shows none of the pairs. With `reject_distant`, so does
    an embedding that is far from those of the labelled photos.
    """

    unseen_share: Annotated[
        float | None, Flag("The share of images in use whose pair had no training photos. It sets the bias.", "P")
    ] = None
    bias: Annotated[float | None, Flag("The bias on unseen pairs' scores, to use as it is.", "B")] = None
    recall: Annotated[
        dict[str, float], Flag("The recall that a state must have, as in rotten=0.95. May be repeated.", "STATE=R")
    ] = field(default_factory=dict)
    decide: Annotated[Decide | None, Flag("What is acted on. Unsure answers and the report are about it.")] = None
    reject_poor_fit: bool = False
    reject_distant: bool = False

    def __post_init__(self) -> None:
        check_decide(self.decide)
        if self.unseen_share is not None and self.bias is not None:
            raise CzslError("--unseen-share chooses the bias, so it rules out --bias. Give one of them.")
        if self.unseen_share is not None and not 0 <= self.unseen_share <= 1:
            raise CzslError(f"The unseen share must be from 0 to 1, such as 0.1, not {self.unseen_share}.")
        if self.bias is not None and not abs(self.bias) <= _MAX_BIAS:
            raise CzslError(f"The bias must be from -{_MAX_BIAS} to {_MAX_BIAS}, not {self.bias}.")
        object.__setattr__(self, "recall", dict(self.recall))  # any mapping may be given
        for state, recall in self.recall.items():
            if not 0 < recall < 1:
                raise CzslError(f"The recall of '{state}' must be between 0 and 1, such as 0.95, not {recall}.")

    def changed(self, other: "Goal") -> "Goal":
        """Override what `other` sets: its share or bias replaces both of these, and its recalls replace all these."""
        goal = replace(self, recall=other.recall or self.recall, decide=other.decide or self.decide)
        if other.unseen_share is None and other.bias is None:
            return goal
        return replace(goal, unseen_share=other.unseen_share, bias=other.bias)


@dataclass(frozen=True, kw_only=True)
class Deployment(Goal):
    """The options of `export` and `optimize` that decide what a bundle answers. What is left out comes from the run."""

    world: Annotated[World, Flag("closed: the data set's pairs. open: every state with every object.")] = "open"
    feasible: Annotated[bool, Flag("Drop implausible pairs from the open world.")] = False
    pairs: Annotated[StrPath | None, Flag("A CSV of state,object: the pairs that can exist.", "FILE")] = None
    background: Annotated[
        StrPath | None, Flag("Photos of nothing relevant, such as an empty belt, to reject.", "DIR")
    ] = None
    frame_size: Annotated[tuple[int, int] | None, Flag("Have one ONNX file take whole frames of this size.", "WxH")] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_world(self.world, self.feasible)
        if self.pairs is not None and (self.world == "closed" or self.feasible):
            raise CzslError("--pairs says which pairs can exist, so it rules out --world closed and --feasible.")

    @property
    def goal(self) -> Goal:
        """The part that a bundle stores with its operating point."""
        return Goal(**{each.name: getattr(self, each.name) for each in fields(Goal)})


def check_decide(decide: str | None) -> None:
    """Validate the `--decide` option, if it is given."""
    if decide is not None and decide not in get_args(Decide):
        raise CzslError(f"--decide must be pair, state or object, not '{decide}'.")


def check_world(world: str, feasible: bool) -> None:
    """Validate the `--world` and `--feasible` options."""
    if feasible and world == "closed":
        raise CzslError("--feasible filters the open world. Add --world open.")
    if world not in ("closed", "open"):
        raise CzslError(f"The world must be closed or open, not '{world}'.")
