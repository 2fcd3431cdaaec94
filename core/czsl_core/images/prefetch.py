"""Batches items and prefetches them on a thread pool, so that decoding images overlaps with running the model."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from czsl_core.errors import CzslError
from czsl_core.threads import default_threads

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 8


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Group items lazily into lists of `size`. The last may be shorter."""
    if size < 1:
        raise CzslError(f"The batch size must be at least 1, not {size}.")
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def prefetch_map(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """Apply a thread-safe function to items on other threads, at most `ahead` items ahead of the consumer.

    The results come in the order of the items, and an exception is raised when its result is due.
    """
    pending: deque[Future[R]] = deque()
    threads = min(default_threads(), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="czsl-decode")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_map_batches(function: Callable[[T], R], batches: Sequence[Sequence[T]]) -> Iterator[list[R]]:
    """Apply a thread-safe function to every item of some batches, in order and one batch ahead of the consumer."""
    items = itertools.chain.from_iterable(batches)
    largest_batch = max(map(len, batches), default=0)
    with contextlib.closing(prefetch_map(function, items, ahead=largest_batch)) as results:
        for batch in batches:
            yield list(itertools.islice(results, len(batch)))
