"""Measures how soon drift is reported, whether clean photos raise an alarm, and what watching costs.

python -m benchmarks.scripts.drift alarms BUNDLE DATA
python -m benchmarks.scripts.drift cost BUNDLE DATA
"""

import json
import logging
import sys
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from czsl_benchmarks.accuracy.stress import CONDITIONS
from czsl_core.data import load_dataset
from czsl_core.data.dataset import Split
from czsl_core.images.decoding import decode
from czsl_core.log import log
from czsl_core.types import Array
from czsl_runtime import Predictor
from czsl_runtime.backends.base import Backend, Frames, Outputs
from czsl_runtime.bundle import Bundle
from czsl_runtime.drift import DriftWatch
from czsl_runtime.session import Session

_CLEAN = 5000
_DISTURBED = 200
_CLEAN_BEFORE = 300
_TRIALS = 10
_TIMED = 32


class _Remembering(Backend):
    """Runs each distinct image once, so that many streams can be drawn from a few hundred photos."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.top_k = backend.name, backend.top_k
        self._backend = backend
        self._outputs: dict[int, Outputs] = {}

    def infer(self, frames: Frames, with_queries: bool = False) -> Outputs:
        keys = [zlib.crc32(np.asarray(frame).tobytes()) for frame in frames]
        for key, frame in zip(keys, frames, strict=True):
            if key not in self._outputs:
                self._outputs[key] = self._backend.infer([frame], with_queries=True)
        return Outputs.joined(self._outputs[key] for key in keys)

    def set_offsets(self, offsets: Array) -> None:
        self._backend.set_offsets(offsets)

    def close(self) -> None:
        self._backend.close()


def _first_alarm(session: Session, images: Sequence[Array]) -> tuple[int | None, dict[str, str] | None]:
    predictor = Predictor.from_session(session)
    for count, image in enumerate(images, start=1):
        predictor.predict([image])
        if predictor.drift:
            return count, predictor.drift
    return None, None


def _alarms(session: Session, photos: Split) -> dict[str, Any]:
    session = replace(session, backend=_Remembering(session.backend))
    random = np.random.RandomState(0)
    clean = [session.preprocessing.load(path) for path in photos.paths]
    draws = random.randint(len(clean), size=_CLEAN)
    states, objects = photos.labels[draws].T
    orders = {
        "shuffled": draws,
        "sorted by object": draws[np.argsort(objects, kind="stable")],
        "sorted by object and state": draws[np.lexsort((states, objects))],
        "sorted by object, state and photo": draws[np.lexsort((draws, states, objects))],
    }
    result: dict[str, Any] = {
        f"first alarm in {_CLEAN} clean, {name}": _first_alarm(session, [clean[row] for row in rows])[0]
        for name, rows in orders.items()
    }
    chosen = [np.asarray(decode(photos.paths[row])) for row in random.permutation(len(clean))[:_DISTURBED]]
    for name in ("warm light", "green light", "blur"):
        disturbed = [session.preprocessing.load(CONDITIONS[name](photo)) for photo in chosen]
        delays = []
        for trial in range(_TRIALS):  # the change begins at another point of the watch's cycle each time
            before = [clean[row] for row in random.randint(len(clean), size=_CLEAN_BEFORE + 7 * trial)]
            count, drift = _first_alarm(session, before + [disturbed[row] for row in random.permutation(len(chosen))])
            delays.append(count and count - len(before))
        result[name] = {"images until reported": delays, "last report": drift}
    return result


def _cost(session: Session, photos: Split) -> dict[str, Any]:
    """Time the watch alone, since it is far below the noise in a frame's time, and with caches as cold as in use."""
    assert session.appearance is not None
    seconds = 0.0

    class Timed(DriftWatch):
        def add(self, pixels: Array, column: int, queries: Array | None) -> None:
            nonlocal seconds
            start = time.perf_counter()
            super().add(pixels, column, queries)
            seconds += time.perf_counter() - start

    predictor = Predictor.from_session(session)
    predictor._watch = Timed(session.appearance, session.scorer)
    images = [session.preprocessing.load(path) for path in photos.paths[:: len(photos.paths) // _TIMED][:_TIMED]]
    predictor.predict(images)
    seconds, start = 0.0, time.perf_counter()
    for image in images * 4:
        predictor.predict([image])
    total = time.perf_counter() - start
    return {"frame ms": 250 * total / _TIMED, "watching ms": 250 * seconds / _TIMED, "share": seconds / total}


def main(job: str, bundle: str, data: str, split: str = "test") -> None:
    """Measure one job on a split's photos."""
    log.setLevel(logging.ERROR)
    session = Session.of(Bundle.open(bundle), "auto")
    print(json.dumps({"alarms": _alarms, "cost": _cost}[job](session, load_dataset(data).split(split)), indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
