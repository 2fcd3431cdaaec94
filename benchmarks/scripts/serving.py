"""Loads `serve` with 16 clients on loopback: its throughput beside `Predictor`'s, or a soak with swaps.

python -m benchmarks.scripts.serving throughput BUNDLE DATA
python -m benchmarks.scripts.serving soak BUNDLE DATA
"""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.data import load_dataset
from czsl_runtime import Predictor
from czsl_runtime.bundle import ENCODER, Bundle

_CLIENTS = 16
_PHOTOS = 64


@contextlib.contextmanager
def running(*arguments: object) -> Iterator[int]:
    """Start `serve` on a free port, and give that."""
    command = [sys.executable, "-m", "czsl_cli", "serve", "--port", "0", "--backend", "onnx-cpu", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            line = server.stderr.readline()
            port = re.search(r"^Serving .*:(\d+)$", line)
            assert port, line
            yield int(port[1])
        finally:
            server.terminate()


def get(port: int, path: str) -> str:
    """Fetch a page of a server on loopback."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def load(port: int, photos: Sequence[bytes], requests: int) -> list[tuple[int, int, Any]]:
    """Post the photos in turn from all clients, and list each request's photo, status and body."""

    def client(first: int) -> list[tuple[int, int, Any]]:
        results = []
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for number in range(first, requests, _CLIENTS):
                connection.request("POST", "/predict", photos[number % len(photos)])
                response = connection.getresponse()
                results.append((number % len(photos), response.status, json.loads(response.read())))
        return results

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return [result for results in pool.map(client, range(_CLIENTS)) for result in results]


def soak(bundle: Path, photos: Sequence[bytes], requests: int = 20_000, swaps: int = 20) -> dict[str, Any]:
    """Replace the bundle once in each equal part of a load, by renaming and by copying in turn. One is damaged."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        served, other = Path(shutil.copytree(bundle, f"{folder}/served")), Path(folder, "other")
        other.mkdir()
        stored = Bundle.open(bundle)
        calibration = stored.manifest.calibration
        calibration = replace(calibration, validation=replace(calibration.validation, bias=stored.scorer.bias + 1))
        stored.copy_with_manifest(other, replace(stored.manifest, calibration=calibration))
        expected = {}
        for each in (bundle, other):
            with Predictor(each, "onnx-cpu") as predictor:
                expected[predictor.model] = [[pair.score for pair in answer] for answer in predictor.predict(photos)]

        results, megabytes = [], []
        with running(served) as port:
            for swap in range(swaps):
                part = pool.submit(load, port, photos, requests // swaps)
                _replace(served, (other, bundle)[swap % 2], by_copy=swap % 4 > 1, is_damaged=swap == swaps // 2)
                results += part.result()
                while not _has_reloaded(port, swap, damaged=swaps // 2):
                    results += load(port, photos, _CLIENTS)
                megabytes.append(round(_metric(port, "process_resident_memory_bytes")[0] / 1e6))
            swapped, refused = _metric(port, "czsl_reloads_total")

    answered = [(expected[body["model"]][photo], body) for photo, status, body in results if status == 200]
    wrong = [body for own, body in answered if not np.allclose([p["score"] for p in body["predictions"]], own, 0, 1e-3)]
    counts = {"requests": len(results), "failed": len(results) - len(answered), "wrong answers": len(wrong)}
    models = len({body["model"] for _, body in answered})
    return {**counts, "models": models, "swapped": swapped, "refused": refused, "MB after each part": megabytes}


def _replace(served: Path, source: Path, by_copy: bool, is_damaged: bool) -> None:
    new = Path(shutil.copytree(source, served.with_name("new")))
    if is_damaged:
        (new / ENCODER).write_bytes((source / ENCODER).read_bytes()[:-100])
    if by_copy:
        shutil.copytree(new, served, dirs_exist_ok=True, copy_function=shutil.copyfile)
        shutil.rmtree(new)
    else:
        old = served.rename(served.with_name("old"))
        new.rename(served)
        shutil.rmtree(old)


def _has_reloaded(port: int, swap: int, damaged: int) -> bool:
    swapped, refused = _metric(port, "czsl_reloads_total")
    return refused > 0 if swap == damaged else swapped >= swap + (swap < damaged)


def _metric(port: int, name: str) -> list[float]:
    return [float(value) for value in re.findall(rf"^{name}\S* (\S+)$", get(port, "/metrics"), re.MULTILINE)]


def _throughput(bundle: Path, photos: Sequence[bytes], images: int = 640, rounds: int = 5) -> dict[str, Any]:
    rates: dict[str, list[float]] = {"Predictor": [], "serve": []}
    with Predictor(bundle, "onnx-cpu") as predictor, running(bundle) as port:
        for _ in range(rounds + 1):  # the first warms up
            start = time.perf_counter()
            predictor.predict([photos[number % len(photos)] for number in range(images)])
            middle = time.perf_counter()
            assert {status for _, status, _ in load(port, photos, images)} == {200}
            rates["Predictor"].append(round(images / (middle - start), 1))
            rates["serve"].append(round(images / (time.perf_counter() - middle), 1))
    share = np.median(rates["serve"][1:]) / np.median(rates["Predictor"][1:])
    return {"images a second": {name: values[1:] for name, values in rates.items()}, "share": round(share, 3)}


if __name__ == "__main__":
    job, model, data = sys.argv[1:]
    paths = load_dataset(data).split("test").paths
    files = [path.read_bytes() for path in paths[:: len(paths) // _PHOTOS][:_PHOTOS]]
    print(json.dumps(soak(Path(model), files) if job == "soak" else _throughput(Path(model), files), indent=1))
