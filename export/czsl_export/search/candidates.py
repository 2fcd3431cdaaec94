"""The folder of candidate bundles that `optimize` writes, and `pick` reads on the device."""

from dataclasses import dataclass
from typing import Any

from czsl_core.io.folder_format import FolderFormat
from czsl_core.options import Budget

BUNDLES = "bundles"


def upgrade(index: dict[str, Any], version: int) -> None:
    """Bring the contents of an earlier candidates.json up to date, so that `pick` judges as they were made to be."""
    if version < 2:
        index["budget"] |= {"world": "closed", "uses_expected_drop": False}


CANDIDATES_FORMAT = FolderFormat(
    kind="search", version=3, index="candidates.json", files=(), upgrade=upgrade, folders=(BUNDLES,)
)


@dataclass(frozen=True)
class Candidate:
    """One candidate bundle.

    Attributes:
        folder: Its folder's name under bundles/.
        milder: The names of the less reduced candidates, which do all of this one's computation and more.
        learned_labels: Whether it was trained on labels, and so may differ from the run and be no worse.
    """

    name: str
    folder: str
    milder: tuple[str, ...] = ()
    learned_labels: bool = False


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
