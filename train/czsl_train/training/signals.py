"""Lets Ctrl-C, or a scheduler's SIGTERM, wait until training has reached a point at which it can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Training stopped on request, after saving."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """The first signal sets the event. A second has its usual effect."""
    requested = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    usual = {number: handler for number, handler in usual.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        requested.set()
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield requested
    finally:
        restore()
