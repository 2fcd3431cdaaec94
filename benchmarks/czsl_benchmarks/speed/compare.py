"""Bundles against the other ways of running their run, timed in turns in one process."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from czsl_benchmarks.system.machine import Machine
from czsl_core.errors import CzslError, first_line, require_training
from czsl_core.log import log
from czsl_core.types import Array, StrPath
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import query_errors
from czsl_runtime.session import Session
from czsl_runtime.timing import SECONDS, Latency, measure_interleaved
from czsl_train.run import Run

PEERS = ("eager-text", "eager", "compiled", "onnx", "onnx-dynamic-int8", "openvino")
_PLAIN = "onnx"


@dataclass(frozen=True)
class Row:
    """`speed_up` is over the plain export. `error` is of the queries against the run's, on the photo that was timed."""

    name: str
    latency: Latency
    speed_up: float
    error: float


@dataclass(frozen=True)
class Comparison:
    rows: tuple[Row, ...]
    unavailable: dict[str, str]
    machine: Machine


def compare(
    run: StrPath, bundles: Sequence[StrPath], *, skip: Sequence[str] = (), seconds: float = SECONDS
) -> Comparison:
    """On the CPU at batch 1, from framed pixels to the top k, over the first bundle's candidates."""
    if wrong := set(skip) - (set(PEERS) - {_PLAIN}):
        raise CzslError(f"'{min(wrong)}' cannot be skipped. These can: {', '.join(p for p in PEERS if p != _PLAIN)}.")
    if not bundles or not seconds > 0:
        raise CzslError("Give at least one bundle, and seconds above 0.")
    require_training()
    from czsl_benchmarks.speed.cpu_baselines import CpuBaselines
    from czsl_train.model import Model

    source, stored = Run.open(run), {str(folder): Bundle.open(folder) for folder in bundles}
    for name, bundle in stored.items():
        if bundle.manifest.vocabulary != source.record.vocabulary:
            raise CzslError(f"{name} has other labels than {run}. Give bundles that were made from it.")
    first, model, kept = next(iter(stored.values())), Model.load(source), source.validation().pixels
    pixels = source.record.framing.load(kept[0] if len(kept) else first.expected().pixels[0])[None]
    calls: dict[str, Callable[[], Array]] = {}
    unavailable = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers = CpuBaselines(model, model.build_scorer(first.scorer.pairs), pixels, folder)
        for name in (name for name in PEERS if name not in skip):
            log.info("Preparing %s", name)
            try:
                call = getattr(peers, name.replace("-", "_"))()
                call()
                calls[name] = call
            except Exception as error:  # each of these tools has its own errors, and none may cost the others' figures
                if name == _PLAIN:
                    raise
                unavailable[name] = f"{first_line(error)}."
        for name, bundle in stored.items():
            loaded = stack.enter_context(closing(Session.of(bundle, "onnx-cpu")))
            calls[f"bundle {name}"] = _bundle_call(loaded, pixels)
        exact = model.encode(pixels)
        errors = {name: float(query_errors(call(), exact)[0]) for name, call in calls.items()}
        times = measure_interleaved(calls, seconds)
    rows = (Row(name, time, times[_PLAIN].median / time.median, errors[name]) for name, time in times.items())
    return Comparison(tuple(rows), unavailable, Machine.here())


def _bundle_call(model: Session, pixels: Array) -> Callable[[], Array]:
    framed = model.preprocessing.load(pixels[0])[None]
    return lambda: model.backend.infer(framed, with_queries=True).require_queries()
