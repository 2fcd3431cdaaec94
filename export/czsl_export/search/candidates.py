"""The bundles that `optimize` made, as a folder that can be carried to a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from czsl_core.errors import CzslError
from czsl_core.io.folder_format import FolderFormat

BUNDLES = "bundles"
CANDIDATES_FORMAT = FolderFormat("search", 1, "candidates.json", (), folders=(BUNDLES,))


@dataclass(frozen=True)
class Budget:
    """In points. `max_recall_drop` is by state. With `confidence`, the AUC's budget must hold that surely."""

    max_auc_drop: float = 1.0
    max_recall_drop: dict[str, float] = field(default_factory=dict)
    confidence: float | None = None

    def __post_init__(self) -> None:
        if not all(points >= 0 for points in (self.max_auc_drop, *self.max_recall_drop.values())):
            raise CzslError("A budget must be 0 points or more.")
        if self.confidence is not None and not 0.5 <= self.confidence <= 0.99:
            raise CzslError(f"The confidence must be from 0.5 to 0.99, not {self.confidence}.")

    def changed(
        self, max_auc_drop: float | None, max_recall_drop: Mapping[str, float] | None, confidence: float | None
    ) -> "Budget":
        return Budget(
            self.max_auc_drop if max_auc_drop is None else max_auc_drop,
            {**self.max_recall_drop, **(max_recall_drop or {})},
            self.confidence if confidence is None else confidence,
        )


@dataclass(frozen=True)
class Candidate:
    """`folder` lies under bundles/. `milder` names the candidates that do all of this one's work, and more."""

    name: str
    folder: str
    milder: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidates:
    """The first is the run as it is, in fp32. `untried` gives the reason for each means that was left out."""

    backend: str
    budget: Budget
    candidates: tuple[Candidate, ...]
    untried: dict[str, str]
