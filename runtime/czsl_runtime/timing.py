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
        """Summarise the durations of some calls."""
        low, median, p90, p95, p99, high = np.percentile(milliseconds, [0, 50, 90, 95, 99, 100]).tolist()
        mean = float(np.mean(milliseconds))
        return cls(low, mean, median, p90, p95, p99, high, len(milliseconds))


def time_calls(function: Callable[[], object], seconds: float, min_calls: int) -> list[float]:
    """Time each call in milliseconds, with no warm-up, for at least `seconds` and at least `min_calls` calls."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < min_calls or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - start))
    return times


def measure(function: Callable[[], object], seconds: float) -> Latency:
    """Warm a function up, then time it for `seconds`."""
    _warm_up(function, seconds)
    return Latency.of(time_calls(function, seconds, MIN_CALLS))


def measure_interleaved(functions: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Latency]:
    """Time functions in turns, for `seconds` each in all, so that drift in the machine's speed affects them alike."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    turn_seconds = seconds / _ROUNDS
    for _ in range(_ROUNDS):
        for name, function in functions.items():
            _warm_up(function, turn_seconds)  # this also outlasts the previous function's spinning threads
            times[name] += time_calls(function, turn_seconds, 1)
    return {name: Latency.of(values) for name, values in times.items()}


def measure_stages(function: Callable[[], Stages | None], seconds: float) -> dict[str, Latency] | None:
    """Time the stages of a batch that `function` runs as `Backend.time_stages` does, or return None if it cannot.

    The extra entry `latency` is upload + compute + download, as trtexec defines it.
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
