"""Times functions as trtexec does: 200 ms of warm-up, then at least 3 s and 10 calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from czsl_runtime.backends.base import Stages

SECONDS, WARM_UP_SECONDS, MIN_CALLS = 3.0, 0.2, 10
_ROUNDS = 10


@dataclass(frozen=True)
class Latency:
    """Milliseconds."""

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
        low, *percentiles = np.percentile(milliseconds, [0, 50, 90, 95, 99, 100]).tolist()
        median, p90, p95, p99, high = percentiles
        return cls(low, float(np.mean(milliseconds)), median, p90, p95, p99, high, len(milliseconds))


def time_calls(function: Callable[[], object], seconds: float, min_calls: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < min_calls or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - start))
    return times


def measure(function: Callable[[], object], seconds: float) -> Latency:
    time_calls(function, min(WARM_UP_SECONDS, seconds), 1)
    return Latency.of(time_calls(function, seconds, MIN_CALLS))


def measure_interleaved(functions: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Latency]:
    """Take turns, so that drift in the machine's speed reaches all alike.

    Each turn has its own warm-up, which also outlasts the last function's spinning threads.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(_ROUNDS):
        for name, function in functions.items():
            time_calls(function, min(WARM_UP_SECONDS, seconds / _ROUNDS), 1)
            times[name] += time_calls(function, seconds / _ROUNDS, 1)
    return {name: Latency.of(values) for name, values in times.items()}


def measure_stages(function: Callable[[], Stages | None], seconds: float) -> dict[str, Latency] | None:
    """Each stage's statistics, with `latency` as trtexec defines it: upload + compute + download."""
    if function() is None:
        return None
    results: list[Stages | None] = []
    time_calls(function, min(WARM_UP_SECONDS, seconds), 1)
    time_calls(lambda: results.append(function()), seconds, MIN_CALLS)
    upload, compute, download, enqueue = np.array([astuple(stages) for stages in results if stages]).T
    columns = {"upload": upload, "compute": compute, "download": download, "enqueue": enqueue}
    columns["latency"] = upload + compute + download
    return {name: Latency.of(values.tolist()) for name, values in columns.items()}
