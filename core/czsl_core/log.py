"""Logs and progress bars, both on standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from czsl_core.formatting import duration

T = TypeVar("T")

log = logging.getLogger("czsl")

_SAMPLE_SECONDS, _LONG_SECONDS = 5, 45


def is_main_process() -> bool:
    """Under a launcher, only one process speaks."""
    return os.environ.get("RANK", "0") == "0"


def log_time_estimate(items: Iterable[T], total: int, work: str, advice: str = "") -> Iterator[T]:
    """Yield `items`. If the first few show that the rest will take long, say how long."""
    start, is_known = time.monotonic(), False
    for done, item in enumerate(items, 1):
        yield item
        elapsed = time.monotonic() - start
        if not is_known and elapsed >= _SAMPLE_SECONDS:
            is_known = True
            if (left := elapsed * (total - done) / done) >= _LONG_SECONDS:
                log.info("%s", f"{work} will take about {duration(left)} more. {advice}".rstrip())


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, with a bar if a person is watching."""
    if not sys.stderr.isatty() or not is_main_process():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=description)
