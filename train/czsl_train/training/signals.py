"""Defers Ctrl-C, or a scheduler's SIGTERM, until training reaches a point at which it can write a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Training stopped on request. The message says what was saved."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A second signal has its usual effect.

    Outside the main thread, where Python allows no handlers, the event stays clear.
    """
    stop_requested = threading.Event()
    original_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            # An ignored signal stays ignored. None is a handler from outside Python, which could not be restored.
            if handler not in (None, signal.SIG_IGN):
                original_handlers[number] = handler

    def restore_handlers() -> None:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        stop_requested.set()
        restore_handlers()

    for number in original_handlers:
        signal.signal(number, request_stop)
    try:
        yield stop_requested
    finally:
        restore_handlers()
