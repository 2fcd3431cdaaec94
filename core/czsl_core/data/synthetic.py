"""Draws a small synthetic dataset of coloured and patterned shapes, for the demo and the tests."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_COLOURS = {"red": (215, 40, 40), "green": (40, 160, 70), "blue": (40, 80, 215), "yellow": (235, 195, 30)}
STATES = (*_COLOURS, "striped", "dotted")
OBJECTS = ("circle", "square", "triangle", "star", "cross", "ring")

# Two diagonals of the grid of pairs are unseen, so that every state and every object is still in training.
_UNSEEN_DIAGONALS = {0: "val", 3: "test"}
_SIZE = 128
_CANVAS = 256  # shapes are drawn large and scaled down, for smooth edges
_CIRCLE_VERTICES = 48


def draw_dataset(folder: Path, train: int = 20, held_out: int = 5) -> Path:
    """Write `labels.csv` and a `pictures` folder with a fixed seed, and return the path of the CSV.

    Each seen pair gets `train` pictures in training, and `held_out` in each of val and test. An unseen pair gets twice
    `held_out`, all in one of the two.
    """
    random = np.random.default_rng(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    rows = [("image", "state", "object", "split")]
    for row, state in enumerate(STATES):
        for column, shape in enumerate(OBJECTS):
            diagonal = (column - row) % len(OBJECTS)
            if diagonal in _UNSEEN_DIAGONALS:
                counts = {_UNSEEN_DIAGONALS[diagonal]: 2 * held_out}
            else:
                counts = {"train": train, "val": held_out, "test": held_out}
            for split, count in counts.items():
                for number in range(count):
                    name = f"pictures/{state}_{shape}_{split}_{number}.jpg"
                    draw_picture(state, shape, random).save(folder / name, quality=92)
                    rows.append((name, state, shape, split))
    labels = folder / "labels.csv"
    with labels.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return labels


def draw_picture(state: str, shape: str, random: np.random.Generator) -> Image.Image:
    """Draw one of `OBJECTS` in one of `STATES` on a pale background, as an RGB image of 128 x 128 pixels."""
    corner_colours = random.integers(195, 256, (2, 2, 3), dtype=np.uint8)
    background = Image.fromarray(corner_colours).resize((_CANVAS, _CANVAS))
    texture = _draw_texture(state, random)
    mask = _draw_mask(shape, random)
    picture = Image.composite(texture, background, mask)
    return picture.resize((_SIZE, _SIZE), Image.Resampling.LANCZOS)


def _draw_texture(state: str, random: np.random.Generator) -> Image.Image:
    """Fill the whole canvas with a state's colour or pattern."""
    phase = random.integers(0, 20, (2, 1, 1))
    period = random.integers(14, 20)
    if state in _COLOURS:
        colour = _COLOURS[state] + random.integers(-25, 20, 3)
        pixels = np.broadcast_to(colour, (_CANVAS, _CANVAS, 3))
        return Image.fromarray(pixels.astype(np.uint8))

    y, x = np.indices((_CANVAS, _CANVAS)) + phase
    if state == "dotted":
        distance_to_dot = np.hypot(x % period - period / 2, y % period - period / 2)
        is_light = distance_to_dot < period / 4
    else:
        is_light = (x + y) % period < period / 2.5
    dark = random.integers(20, 60, 3)
    pixels = np.where(is_light[..., None], 235, dark)
    return Image.fromarray(pixels.astype(np.uint8))


def _draw_mask(shape: str, random: np.random.Generator) -> Image.Image:
    """Draw a shape in white on black. Points are complex numbers, so that multiplying rotates them."""
    radius = random.uniform(0.3, 0.42) * _CANVAS
    angle = random.uniform(-0.4, 0.4)
    centre = complex(*random.uniform(radius, _CANVAS - radius, 2))
    rotation = complex(math.cos(angle), math.sin(angle))
    mask = Image.new("L", (_CANVAS, _CANVAS))
    draw = ImageDraw.Draw(mask)

    def fill_polygon(vertices: list[complex], value: int) -> None:
        placed = [centre + radius * vertex * rotation for vertex in vertices]
        draw.polygon([(point.real, point.imag) for point in placed], fill=value)

    fill_polygon(_outline(shape), 255)
    if shape == "ring":
        fill_polygon(_radial_polygon([0.5] * _CIRCLE_VERTICES), 0)
    return mask


def _outline(shape: str) -> list[complex]:
    """List the vertices of a shape's outer edge, centred on 0 with a radius of about 1."""
    quarter_turns = [1j**turns for turns in range(4)]
    if shape == "square":
        return [0.75 * (1 + 1j) * turn for turn in quarter_turns]
    if shape == "cross":
        arm = (0.95 - 0.3j, 0.95 + 0.3j, 0.3 + 0.3j)
        return [vertex * turn for turn in quarter_turns for vertex in arm]
    if shape == "triangle":
        return _radial_polygon([1, 1, 1])
    if shape == "star":
        return _radial_polygon([1, 0.45] * 5)
    return _radial_polygon([0.95] * _CIRCLE_VERTICES)


def _radial_polygon(radii: Sequence[float]) -> list[complex]:
    """Place one vertex at each radius, at equal angles, starting from the top."""
    return [radius * -1j * np.exp(2j * math.pi * i / len(radii)) for i, radius in enumerate(radii)]
