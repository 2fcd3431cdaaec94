"""The folder of candidate bundles that `optimize` writes, and `pick` reads on the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from czsl_core.errors import CzslError
from czsl_core.io.folder_format import FolderFormat
from czsl_core.types import World

BUNDLES = "bundles"
CANDIDATES_FORMAT = FolderFormat(kind="search", version=2, index="candidates.json", files=(), folders=(BUNDLES,))


@dataclass(frozen=True)
class Budget:
    """How much accuracy a candidate may lose on validation.

    Attributes:
        max_auc_drop: The AUC that may be lost, in points.
        max_recall_drop: The recall that may be lost, in points, by state.
        confidence: If set, the AUC budget must hold at this confidence level.
        min_agreement: If set, the least share of held-out photos whose top pair is the run's.
        world: The world of the AUC. Candidates of format 1 have None, and are judged as they were made to be: in the
            closed world, and with no expected drop.
    """

    max_auc_drop: float = 1.0
    max_recall_drop: dict[str, float] = field(default_factory=dict)
    confidence: float | None = None
    min_agreement: float | None = None
    world: World | None = None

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

    def changed(
        self,
        max_auc_drop: float | None,
        max_recall_drop: Mapping[str, float] | None,
        confidence: float | None,
        min_agreement: float | None,
    ) -> "Budget":
        """Copy the budget with the values that are not None. States not in `max_recall_drop` keep their budgets."""
        return Budget(
            self.max_auc_drop if max_auc_drop is None else max_auc_drop,
            {**self.max_recall_drop, **(max_recall_drop or {})},
            self.confidence if confidence is None else confidence,
            self.min_agreement if min_agreement is None else min_agreement,
            self.world,
        )


@dataclass(frozen=True)
class Candidate:
    """One candidate bundle.

    Attributes:
        folder: Its folder's name under bundles/.
        milder: The names of the less reduced candidates, which do all of this one's computation and more.
    """

    name: str
    folder: str
    milder: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidates:
    """The contents of candidates.json.

    Attributes:
        candidates: The first is the reference: the run as trained, in fp32.
        untried: Why each candidate that was left out was not made, by name.
    """

    backend: str
    budget: Budget
    candidates: tuple[Candidate, ...]
    untried: dict[str, str]
