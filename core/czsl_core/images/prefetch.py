"""Decodes images on other threads, so that the next batch is ready when this one is done."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from czsl_core.errors import CzslError

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 8


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    if size < 1:
        raise CzslError(f"The batch size must be at least 1, not {size}.")
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def prefetch_map(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """Like `map`, in order, with at most `ahead` results waiting or being computed on other threads."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), thread_name_prefix="czsl-decode")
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
    """Each batch's results, while the next batch's are computed."""
    results = prefetch_map(function, itertools.chain.from_iterable(batches), ahead=max(map(len, batches), default=0))
    with contextlib.closing(results):
        for batch in batches:
            yield list(itertools.islice(results, len(batch)))
