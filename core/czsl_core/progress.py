"""Logs and progress bars, both on standard error."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("czsl")


def is_first_process() -> bool:
    """Under a launcher, only one process speaks."""
    return os.environ.get("RANK", "0") == "0"


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, with a bar if a person is watching."""
    if not sys.stderr.isatty() or not is_first_process():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=description)
