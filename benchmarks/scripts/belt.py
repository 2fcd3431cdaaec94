"""Composes a video of a conveyor belt from photos, and measures `predict --find --count` on it.

python -m benchmarks.scripts.belt count BUNDLE DATA FOLDER
python -m benchmarks.scripts.belt speed BUNDLE DATA FOLDER

FOLDER keeps the videos for the next call.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from czsl_core.data import load_dataset
from czsl_core.images.decoding import decode
from czsl_core.types import Array
from czsl_runtime import Answer, Predictor

_ITEMS = 240
_SPEED_FRAMES = 300
_NOISE = 4


@dataclass(frozen=True)
class Belt:
    """A grey belt that carries `photos` from left to right, `pitch` pixels apart, below a slatted crate.

    The exposure swings by 25%, the colour by 6% and the light's slope by 10% a side, and each frame has sensor noise.
    """

    photos: Sequence[Array]
    pitch: int = 384
    speed: int = 32
    size: tuple[int, int] = (1920, 1080)
    weave: float = 0.25

    def scene(self) -> Array:
        """Draw the empty scene."""
        width, height = self.size
        scene = np.full((height, width, 3), (70, 74, 78), np.uint8)
        scene[: height // 5] = (150, 150, 140)
        scene[: height // 6, width // 3 : width // 2] = (160, 110, 50)
        scene[: height // 6, width // 3 : width // 2][np.arange(height // 6) % 20 < 5] = (60, 40, 20)
        return scene

    def box(self, item: int, frame: int) -> Array:
        """Give an item's box in a frame, which may lie outside it. Items weave up and down by a share of the height."""
        height, width, _ = self.photos[item].shape
        right = frame * self.speed - item * self.pitch
        top = round(self.size[1] * (0.3 + self.weave * (item * 0.618 % 1)))
        return np.array([right - width, top, right, top + height])

    def frames(self) -> Iterator[Array]:
        """Draw frames until the last item has left."""
        width, height = self.size
        scene = self.scene()
        noise = np.random.default_rng(0).normal(0, _NOISE, (2 * height, width, 3)).astype(np.float32)
        for index in range((width + (len(self.photos) + 1) * self.pitch) // self.speed):
            frame = scene.copy()
            for item, photo in enumerate(self.photos):
                left, top, right, bottom = self.box(item, index)
                if right > 0 and left < width:
                    frame[top:bottom, max(left, 0) : right] = photo[:, max(-left, 0) : width - left]
            slope = 1 + 0.1 * np.sin(index / 170) * np.linspace(-1, 1, width)[:, None]
            light = (1 + 0.25 * np.sin(index / 100)) * (1 + 0.06 * np.sin(index / 230) * np.array([1, 0, -1])) * slope
            lit = frame * light.astype(np.float32)
            lit += noise[index * 37 % height :][:height]
            yield lit.clip(0, 255, out=lit).astype(np.uint8)

    def write(self, video: Path) -> Path:
        """Save the video as H.264 unless it exists, and return the photo of the empty scene that is saved beside it."""
        empty = video.with_suffix(".png")
        if not empty.exists():
            with av.open(str(video), "w") as file:
                stream = file.add_stream("libx264", rate=30, options={"preset": "ultrafast", "threads": "1"})
                stream.width, stream.height = self.size
                for frame in self.frames():
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                file.mux(stream.encode())
            noisy = self.scene() + np.random.default_rng(1).normal(0, _NOISE, self.scene().shape)
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(empty)
        return empty

    def nearest(self, answer: Answer, frame: int) -> int:
        """Find the item that an answer's box is of."""
        assert answer.box is not None
        return min(range(len(self.photos)), key=lambda item: np.abs(self.box(item, frame) - answer.box).sum())


def _count(predictor: Predictor, belt: Belt, states: Sequence[str], video: Path, every: int = 1) -> dict[str, Any]:
    answers = []
    for frame, answer in predictor.scan([video], find=belt.write(video), count=True, every=every):
        assert isinstance(answer, Answer) and frame.index is not None
        answers.append((belt.nearest(answer, frame.index), answer))
    alone = predictor.predict(list(belt.photos))
    times = Counter(item for item, _ in answers)
    return {
        "items": len(belt.photos),
        "counted": len(answers),
        "missed": len(belt.photos) - len(times),
        "counted again": len(answers) - len(times),
        "state right": sum(answer.state.name == states[item] for item, answer in answers),
        "state right in the photos alone": sum(answer.state.name == states[item] for item, answer in enumerate(alone)),
        "unsure": sum(answer.unsure for _, answer in answers),
        "unsure in the photos alone": sum(answer.unsure for answer in alone),
    }


def _speed(predictor: Predictor, belt: Belt, video: Path) -> dict[str, Any]:
    """Time frames of the full belt, after those in which it fills, from the file to the answers."""
    empty = belt.write(video)
    filling = belt.size[0] // belt.speed

    def seconds(frames: int, count: bool) -> tuple[float, int]:
        start = time.perf_counter()
        answers = sum(1 for _ in predictor.scan([video], find=empty, count=count, limit=frames))
        return time.perf_counter() - start, answers

    result = {}
    seconds(filling, count=True)
    for name, count, frames in (("--count", True, _SPEED_FRAMES), ("every crop", False, _SPEED_FRAMES // 3)):
        taken, answers = np.subtract(seconds(filling + frames, count), seconds(filling, count))
        result[name] = {"frames a second": round(frames / taken, 1), "answers a frame": round(answers / frames, 2)}
    return result


def main(job: str, bundle: str, data: str, folder: str, split: str = "test") -> None:
    """Measure one job, on photos that are drawn at random from a split."""
    dataset = load_dataset(data)
    photos = dataset.split(split)
    rows = np.random.RandomState(0).permutation(len(photos.paths))[:_ITEMS]
    items = [np.asarray(decode(photos.paths[row])) for row in rows]
    states = [dataset.vocabulary.states[state] for state in photos.labels[rows, 0]]
    videos = Path(folder)
    videos.mkdir(parents=True, exist_ok=True)
    with Predictor(bundle) as predictor:
        if job == "speed":
            result = _speed(predictor, Belt(items), videos / "belt.mp4")
        else:
            # The second of each two is joined to the first.
            height = min(map(len, items[:20]))
            twins = [np.hstack([each[:height] for each in items[row : row + 2]]) for row in range(0, 20, 2)]
            result = {
                "belt": _count(predictor, Belt(items), states, videos / "belt.mp4"),
                "empty belt": _count(predictor, Belt([], pitch=20_000), [], videos / "empty.mp4"),
                "touching in twos": _count(predictor, Belt(twins, pitch=640), states[::2], videos / "touching.mp4"),
            }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
