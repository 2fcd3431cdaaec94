"""Formats numbers and names for messages, tables and CSV files."""

import re
from collections.abc import Sequence
from pathlib import Path

# Leading quotes count too, so that escaping a cell that already starts with one can be undone.
_FORMULA = re.compile(r"[' ]*[-=+@\t\r]")
# Control characters, the overrides of text direction, and the stand-ins for bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def percent(share: float | None, digits: int = 1) -> str:
    """Format a fraction as a percentage without the percent sign, and None as "n/a"."""
    return "n/a" if share is None else f"{100 * share:.{digits}f}"


def duration(seconds: float) -> str:
    """Format a duration roughly: in whole minutes, at least one, or in hours from two hours up."""
    minutes = max(round(seconds / 60), 1)
    if minutes >= 120:
        return f"{minutes / 60:.1f} hours"
    return "1 minute" if minutes == 1 else f"{minutes} minutes"


def portable_name(backbone: str) -> str:
    """Remove this machine's folders from a backbone's name, if that is an absolute path."""
    path = Path(backbone)
    return path.name if path.is_absolute() else backbone


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, or that cannot be encoded, as in a Python string."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened_list(names: Sequence[str], limit: int = 8) -> str:
    """Join the first `limit` names, and say how many more there are."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def escape_formula(cell: str) -> str:
    """Put a quote before a CSV cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Undo `escape_formula`."""
    is_escaped = cell.startswith("'") and _FORMULA.match(cell)
    return cell[1:] if is_escaped else cell
