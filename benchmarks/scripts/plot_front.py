"""Plots accuracy against latency from a result file.

Usage: python -m benchmarks.scripts.plot_front RESULT.json OUT.svg
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from czsl_core.errors import CzslError
from czsl_core.io.schema import read_record
from czsl_core.io.text import read_text
from czsl_core.svg import BLUE, ORANGE, Axis, Plot
from czsl_core.types import World

# The share of the accuracy's range that is left free for labels, above the points and below them.
_HEADROOM = 0.2
_LEAST_AUC_RANGE = 10


@dataclass(frozen=True)
class FrontPoint:
    """One entry of a result file's `points`. A `peer` is another tool, not a bundle, and the AUCs are fractions."""

    name: str
    peer: bool
    median_ms: float
    closed_auc: float
    open_auc: float

    def position(self, world: World) -> tuple[float, float]:
        """Return the latency's logarithm, and the AUC in percent."""
        return math.log10(self.median_ms), 100 * (self.closed_auc if world == "closed" else self.open_auc)


def read_points(path: Path) -> list[FrontPoint]:
    """Read and check the list `points` of a JSON file, ignoring its other keys."""
    try:
        result = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CzslError(f"{path} is not valid JSON: {error}.") from error
    entries = result.get("points") if isinstance(result, dict) else None
    if not isinstance(entries, list) or not entries:
        raise CzslError(f"{path} needs a top-level list 'points', with at least one entry.")

    points = [read_record(FrontPoint, entry, f"{path}: points[{index}]") for index, entry in enumerate(entries)]
    for point in points:
        if not (0 < point.median_ms < math.inf and 0 <= point.closed_auc <= 1 and 0 <= point.open_auc <= 1):
            raise CzslError(f"{path}: '{point.name}' needs a median_ms above 0, and each AUC from 0 to 1.")
    return points


def plot_front(points: Sequence[FrontPoint], world: World) -> str:
    """Draw the points as the text of an SVG file, with a line through the bundles that no other bundle beats."""
    points = sorted(points, key=lambda point: point.position(world))
    latencies, accuracies = zip(*(point.position(world) for point in points), strict=True)
    plot = Plot(_latency_axis(latencies), _accuracy_axis(accuracies, world), width=720, height=380)

    front: list[tuple[float, float]] = []
    for position in (point.position(world) for point in points if not point.peer):
        if not front or position[1] >= front[-1][1]:
            front.append(position)
    plot.line(front, BLUE)

    for point in points:
        plot.dot(point.position(world), _colour(point))
    for point in points:
        milliseconds = f"{point.median_ms:.{0 if point.median_ms >= 10 else 1}f}"
        plot.label(point.position(world), f"{point.name}, {milliseconds} ms", _colour(point), above=not point.peer)
    plot.legend("czsl-export", BLUE)
    plot.legend("Other tools", ORANGE)
    return plot.to_document()


def _colour(point: FrontPoint) -> str:
    return ORANGE if point.peer else BLUE


def _latency_axis(logarithms: Sequence[float]) -> Axis:
    low = min(logarithms) - 0.4  # labels lie to the left of their points
    high = max(logarithms) + 0.1
    marks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in (1, 2, 5)]
    ticks = {math.log10(mark): f"{mark:g}" for mark in marks if low <= math.log10(mark) <= high}
    return Axis("Median latency at batch 1 (ms, log scale)", low, high, ticks)


def _accuracy_axis(percentages: Sequence[float], world: World) -> Axis:
    spread = max(max(percentages) - min(percentages), _LEAST_AUC_RANGE)
    high = max(percentages) + _HEADROOM * spread
    low = max(percentages) - (1 + _HEADROOM) * spread
    step = 2 if spread < 20 else 5
    ticks = {float(tick): str(tick) for tick in range(0, 101, step) if low <= tick <= high}
    return Axis(f"AUC in the {world} world (%)", low, high, ticks)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, by default with the process's own arguments."""
    parser = argparse.ArgumentParser(description="Plot accuracy against latency.")
    parser.add_argument("result", type=Path, help="A JSON file with a list 'points'.")
    parser.add_argument("out", type=Path, help="The SVG file to write.")
    parser.add_argument("--world", choices=get_args(World), default="closed", help="Whose AUC to show.")
    options = parser.parse_args(arguments)
    try:
        options.out.write_text(plot_front(read_points(options.result), options.world), encoding="utf-8")
    except (CzslError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
