"""The project's logger, progress bars and time estimates. All of them write to standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from czsl_core.formatting import duration

T = TypeVar("T")

log = logging.getLogger("czsl")

_SAMPLE_SECONDS = 5  # how long to watch before estimating
_LONG_SECONDS = 45  # a shorter wait is not worth a message


def is_main_process() -> bool:
    """Tell whether this process should log and show progress: it is rank 0, or has no distributed launcher."""
    return os.environ.get("RANK", "0") == "0"


def log_time_estimate(items: Iterable[T], total: int, work: str, advice: str = "") -> Iterator[T]:
    """Iterate, and log the remaining time once if the first few seconds show that it will be long.

    `work` is the subject of the message, such as "The pass", and `advice` is a sentence on how to make it faster.
    """
    start = time.monotonic()
    has_estimated = False
    for done, item in enumerate(items, start=1):
        yield item
        elapsed = time.monotonic() - start
        if has_estimated or elapsed < _SAMPLE_SECONDS:
            continue
        has_estimated = True
        remaining = elapsed * (total - done) / done
        if remaining >= _LONG_SECONDS:
            message = f"{work} will take about {duration(remaining)} more. {advice}"
            log.info("%s", message.rstrip())


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Iterate with a progress bar, which only the main process shows, and only on a terminal."""
    if not sys.stderr.isatty() or not is_main_process():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=description)
