"""The accuracy that `optimize` and `pick` may give up for speed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from czsl_core.errors import CzslError
from czsl_core.options.flags import Flag
from czsl_core.types import World


@dataclass(frozen=True)
class Budget:
    """How much accuracy a candidate may lose on validation.

    Attributes:
        world: The world of the AUC.
        uses_expected_drop: Whether a candidate's disagreements with the run count against it too.
    """

    max_auc_drop: Annotated[
        float, Flag("The largest allowed drop in validation AUC, in the bundle's world.", "POINTS")
    ] = 1.0
    max_recall_drop: Annotated[
        dict[str, float],
        Flag("The largest allowed drop in a state's recall, as in rotten=2. May be repeated.", "STATE=POINTS"),
    ] = field(default_factory=dict)
    confidence: Annotated[
        float | None, Flag("Require the AUC budget to hold at this confidence level, such as 0.9.")
    ] = None
    min_agreement: Annotated[
        float | None, Flag("How often the top pair must be the run's. The budget if there are no labels.", "SHARE")
    ] = None
    world: World = "open"
    uses_expected_drop: bool = True

    def __post_init__(self) -> None:
        if not all(points >= 0 for points in (self.max_auc_drop, *self.max_recall_drop.values())):
            raise CzslError("A budget must be 0 points or more.")
        if self.confidence is not None and not 0.5 <= self.confidence <= 0.99:
            raise CzslError(f"The confidence must be from 0.5 to 0.99, not {self.confidence}.")
        if self.min_agreement is not None and not 0 < self.min_agreement <= 1:
            raise CzslError(f"The agreement is a share above 0 and up to 1, such as 0.95, not {self.min_agreement}.")

    def check_without_labels(self) -> None:
        """Check that unlabelled photos are enough to judge by this budget."""
        if self.min_agreement is None:
            raise CzslError("Without labels there is no AUC to bound. Add --min-agreement, such as 0.95.")
        if self.max_recall_drop or self.confidence is not None or self.max_auc_drop != Budget.max_auc_drop:
            raise CzslError("--max-auc-drop, --max-recall-drop and --confidence need labelled photos.")

    def changed(self, options: Mapping[str, Any]) -> "Budget":
        """Copy the budget with other values. States that `options` does not name keep their budgets."""
        recall_drops = {**self.max_recall_drop, **options.get("max_recall_drop", {})}
        return replace(self, **{**options, "max_recall_drop": recall_drops})
