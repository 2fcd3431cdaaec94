"""Figures and names as people read them."""

import re
from pathlib import Path

_FORMULA = re.compile(r"[' ]*[-=+@\t\r]")


def percent(share: float | None, digits: int = 1) -> str:
    return "n/a" if share is None else f"{100 * share:.{digits}f}"


def duration(seconds: float) -> str:
    """In whole minutes, or in hours if there are several."""
    minutes = max(round(seconds / 60), 1)
    return f"{minutes / 60:.1f} hours" if minutes >= 120 else f"{minutes} minute{'s' * (minutes > 1)}"


def portable_name(backbone: str) -> str:
    """Without the folders that it lies in on this machine."""
    return Path(backbone).name if Path(backbone).is_absolute() else backbone


def escape_formula(cell: str) -> str:
    """With a quote before what a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Undoes `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
