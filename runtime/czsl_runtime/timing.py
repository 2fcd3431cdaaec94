"""Times functions as trtexec does: 200 ms of warm-up, then at least 3 s and 10 calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from czsl_runtime.backends.base import Stages

SECONDS = 3.0
WARM_UP_SECONDS = 0.2
MIN_CALLS = 10
_ROUNDS = 10


@dataclass(frozen=True)
class Latency:
    """Statistics of the durations of some calls, in milliseconds."""

    min: float
    mean: float
    median: float
    p90: float
    p95: float
    p99: float
    max: float
    calls: int

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Latency":
        """Summarise durations.

        Args:
            milliseconds: The duration of each call.

        Returns:
            Their statistics.
        """
        low, median, p90, p95, p99, high = np.percentile(milliseconds, [0, 50, 90, 95, 99, 100]).tolist()
        mean = float(np.mean(milliseconds))
        return cls(low, mean, median, p90, p95, p99, high, len(milliseconds))


def time_calls(function: Callable[[], object], seconds: float, min_calls: int) -> list[float]:
    """Call a function repeatedly, with no warm-up.

    Args:
        function: What to time.
        seconds: Continue for at least this long.
        min_calls: Make at least this many calls.

    Returns:
        The duration of each call, in milliseconds.
    """
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < min_calls or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - start))
    return times


def measure(function: Callable[[], object], seconds: float) -> Latency:
    """Warm a function up, then time it.

    Args:
        function: What to time.
        seconds: How long to time it for.

    Returns:
        Its latency.
    """
    _warm_up(function, seconds)
    return Latency.of(time_calls(function, seconds, MIN_CALLS))


def measure_interleaved(functions: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Latency]:
    """Time several functions in turns, so that drift in the machine's speed affects them all alike.

    Args:
        functions: What to time, by name.
        seconds: The total time for each.

    Returns:
        Each one's latency, by name.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    turn_seconds = seconds / _ROUNDS
    for _ in range(_ROUNDS):
        for name, function in functions.items():
            _warm_up(function, turn_seconds)  # this also outlasts the previous function's spinning threads
            times[name] += time_calls(function, turn_seconds, 1)
    return {name: Latency.of(values) for name, values in times.items()}


def measure_stages(function: Callable[[], Stages | None], seconds: float) -> dict[str, Latency] | None:
    """Time the stages of a batch on a GPU.

    Args:
        function: Runs one batch, as `Backend.time_stages` does.
        seconds: How long to time it for.

    Returns:
        Each stage's statistics, and under `latency` those of upload + compute + download, as trtexec defines it.
        None if the backend cannot time its stages.
    """
    if function() is None:
        return None
    results: list[Stages | None] = []
    _warm_up(function, seconds)
    time_calls(lambda: results.append(function()), seconds, MIN_CALLS)
    rows = [astuple(stages) for stages in results if stages]
    upload, compute, download, enqueue = np.array(rows).T
    columns = {"upload": upload, "compute": compute, "download": download, "enqueue": enqueue}
    columns["latency"] = upload + compute + download
    return {name: Latency.of(values.tolist()) for name, values in columns.items()}


def _warm_up(function: Callable[[], object], seconds: float) -> None:
    time_calls(function, min(WARM_UP_SECONDS, seconds), 1)
