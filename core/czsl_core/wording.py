"""Figures and names as people read them."""

from pathlib import Path


def percent(share: float | None, digits: int = 1) -> str:
    return "n/a" if share is None else f"{100 * share:.{digits}f}"


def portable(backbone: str) -> str:
    """Without the folders that it lies in on this machine."""
    return Path(backbone).name if Path(backbone).is_absolute() else backbone
