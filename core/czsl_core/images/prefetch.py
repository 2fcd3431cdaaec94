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
    """Group items into batches, lazily.

    Args:
        items: What to group.
        size: The batch size.

    Yields:
        Lists of `size` items. The last may be shorter.

    Raises:
        CzslError: The batch size is below 1.
    """
    if size < 1:
        raise CzslError(f"The batch size must be at least 1, not {size}.")
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def prefetch_map(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """Apply a function to items on other threads, a bounded distance ahead of the consumer.

    Args:
        function: A thread-safe function. An exception from it is raised when its result is due.
        items: Its inputs.
        ahead: The most results that may be waiting or in progress while the consumer works.

    Yields:
        The results, in the order of the items.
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
    """Apply a function to every item of some batches, one batch ahead of the consumer.

    Args:
        function: A thread-safe function of one item.
        batches: Its inputs, in batches of any sizes.

    Yields:
        Each batch's results, in order.
    """
    items = itertools.chain.from_iterable(batches)
    largest_batch = max(map(len, batches), default=0)
    with contextlib.closing(prefetch_map(function, items, ahead=largest_batch)) as results:
        for batch in batches:
            yield list(itertools.islice(results, len(batch)))
