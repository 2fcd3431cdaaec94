"""Draws a small data set of painted shapes, with some pairs held out of training."""

import csv
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_COLOURS = {"red": (215, 40, 40), "green": (40, 160, 70), "blue": (40, 80, 215), "yellow": (235, 195, 30)}
STATES = (*_COLOURS, "striped", "dotted")
OBJECTS = ("circle", "square", "triangle", "star", "cross", "ring")
_SIZE, _CANVAS = 128, 256  # drawn large and reduced, for smooth edges


def draw_dataset(folder: Path, train: int = 20, held_out: int = 5) -> Path:
    """Draw `train` pictures of each seen pair and `held_out` of each pair in val and test. Return the CSV."""
    random = np.random.default_rng(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    rows = [("image", "state", "object", "split")]
    for row, state in enumerate(STATES):
        for column, shape in enumerate(OBJECTS):
            # Two diagonals are unseen, so every state and every object is still met in training.
            unseen_in = {0: "val", 3: "test"}.get((column - row) % len(OBJECTS))
            counts = {unseen_in: 2 * held_out} if unseen_in else {"train": train, "val": held_out, "test": held_out}
            for split, count in counts.items():
                for number in range(count):
                    name = f"pictures/{state}_{shape}_{split}_{number}.jpg"
                    draw_picture(state, shape, random).save(folder / name, quality=92)
                    rows.append((name, state, shape, split))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def draw_picture(state: str, shape: str, random: np.random.Generator) -> Image.Image:
    ground = Image.fromarray(random.integers(195, 256, (2, 2, 3), dtype=np.uint8)).resize((_CANVAS, _CANVAS))
    picture = Image.composite(_paint(state, random), ground, _outline(shape, random))
    return picture.resize((_SIZE, _SIZE), Image.Resampling.LANCZOS)


def _paint(state: str, random: np.random.Generator) -> Image.Image:
    y, x = np.indices((_CANVAS, _CANVAS)) + random.integers(0, 20, (2, 1, 1))
    period = random.integers(14, 20)
    if state in _COLOURS:
        pixels = np.broadcast_to(_COLOURS[state] + random.integers(-25, 20, 3), (_CANVAS, _CANVAS, 3))
    else:
        is_light = (x + y) % period < period / 2.5
        if state == "dotted":
            is_light = np.hypot(x % period - period / 2, y % period - period / 2) < period / 4
        pixels = np.where(is_light[..., None], 235, random.integers(20, 60, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def _outline(shape: str, random: np.random.Generator) -> Image.Image:
    mask = Image.new("L", (_CANVAS, _CANVAS))
    draw, radius, turn = ImageDraw.Draw(mask), random.uniform(0.3, 0.42) * _CANVAS, random.uniform(-0.4, 0.4)
    centre = complex(*random.uniform(radius, _CANVAS - radius, 2))

    def polygon(points: list[complex], fill: int = 255) -> None:
        placed = [centre + radius * point * complex(math.cos(turn), math.sin(turn)) for point in points]
        draw.polygon([(point.real, point.imag) for point in placed], fill=fill)

    def around(*radii: float) -> list[complex]:
        return [r * -1j * np.exp(2j * math.pi * i / len(radii)) for i, r in enumerate(radii)]

    corners = {
        "square": [0.75 * (1 + 1j) * 1j**i for i in range(4)],
        "triangle": around(1, 1, 1),
        "star": around(*[1, 0.45] * 5),
        "cross": [point * 1j**i for i in range(4) for point in (0.95 - 0.3j, 0.95 + 0.3j, 0.3 + 0.3j)],
    }
    polygon(corners.get(shape) or around(*[0.95] * 48))
    if shape == "ring":
        polygon(around(*[0.5] * 48), fill=0)
    return mask
