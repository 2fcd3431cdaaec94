"""Draws line and scatter plots as SVG, for the HTML report, for `optimize` and for the README."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from czsl_core.markup import tag

BLUE = "#1f5fbf"
ORANGE = "#c2570c"
GREEN = "#0a7d32"
RED = "#c0392b"
GREY = "#8a939d"
Point = tuple[float, float]

_GRID_COLOUR = "#e6e9ed"
# In pixels.
_LEFT_MARGIN = 52
_RIGHT_MARGIN = 20
_TOP_MARGIN = 12
_AXIS_HEIGHT = 44
_LEGEND_ROW_HEIGHT = 18
_LABEL_ROW_HEIGHT = 16
_CHARACTER_WIDTH = 7  # a generous mean, since the font is the viewer's


class _Box(NamedTuple):
    """A rectangle in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "_Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`. `ticks` maps each grid line's position to its label."""

    title: str
    low: float
    high: float
    ticks: Mapping[float, str]

    def fraction(self, value: float) -> float:
        """Tell how far along the axis a value lies, clipped to the range from 0 to 1."""
        fraction = (value - self.low) / (self.high - self.low)
        return min(max(fraction, 0.0), 1.0)


class Plot:
    """A pair of axes with a grid, and a legend below them.

    Points are in the axes' units, and colours are CSS. `width` and `height` are the pixels inside the axes.
    """

    def __init__(self, x_axis: Axis, y_axis: Axis, width: int = 360, height: int = 360) -> None:
        self._x_axis = x_axis
        self._y_axis = y_axis
        self._width = width
        self._height = height
        self._bottom = _TOP_MARGIN + height
        self._legend_rows = 0
        self._parts: list[Element] = []
        self._taken: list[_Box] = []
        self._draw_x_axis()
        self._draw_y_axis()

    def line(self, points: Sequence[Point], colour: str, width: int = 2) -> None:
        """Join points in order, with a line of `width` pixels."""
        # A long curve has many points on one pixel, which are written once.
        pixels = dict.fromkeys(map(self._to_pixels, points))
        path = " ".join(f"{x},{y}" for x, y in pixels)
        self._parts.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=width))

    def dot(self, point: Point, colour: str, label: str = "") -> None:
        """Mark one point, with room for a `label` of one or two characters inside it."""
        x, y = self._to_pixels(point)
        radius = 9 if label else 4.5
        self._taken.append(_Box(x - radius, y - radius, x + radius, y + radius))
        self._parts.append(tag("circle", cx=x, cy=y, r=radius, fill=colour))
        if label:
            self._parts.append(tag("text", label, x=x, y=y + 4, text_anchor="middle", fill="white"))

    def label(self, point: Point, text: str, colour: str, above: bool) -> None:
        """Name a point, in the nearest row that no dot or label has taken. Label points from left to right.

        The text goes to the left of a thin line from the point. With no room there it goes right and below, clear of a
        rising curve.
        """
        x, y = self._to_pixels(point)
        width = _CHARACTER_WIDTH * len(text)
        is_left = x - width >= _LEFT_MARGIN
        left = x - width if is_left else x
        above = above and is_left
        step = -_LABEL_ROW_HEIGHT if above else _LABEL_ROW_HEIGHT
        boxes = (_Box(left, middle - 7, left + width, middle + 7) for middle in itertools.count(y + step, step / 4))
        box = next(box for box in boxes if not any(map(box.overlaps, self._taken)))

        line_end = round(box.top + 2 if above else box.bottom - 2, 1)
        self._taken += [box, _Box(x - 1, min(y, line_end), x + 1, max(y, line_end))]
        self._parts.append(tag("line", x1=x, y1=y, x2=x, y2=line_end, stroke=colour, stroke_width=0.5))
        anchor, start = ("end", x - 4) if is_left else ("start", x + 4)
        self._parts.append(
            tag("text", text, x=round(start, 1), y=round(box.bottom - 3, 1), text_anchor=anchor, fill=colour)
        )

    def legend(self, text: str, colour: str) -> None:
        """Add a row to the legend."""
        self._legend_rows += 1
        baseline = self._bottom + _AXIS_HEIGHT + _LEGEND_ROW_HEIGHT * self._legend_rows - 6
        self._parts.append(tag("text", text, x=_LEFT_MARGIN, y=baseline, fill=colour))

    def to_element(self) -> Element:
        """Render the plot as an `svg` element for an HTML page, which styles it."""
        width = _LEFT_MARGIN + self._width + _RIGHT_MARGIN
        height = self._bottom + _AXIS_HEIGHT + _LEGEND_ROW_HEIGHT * self._legend_rows + 4
        description = f"{self._y_axis.title} against {self._x_axis.title}"
        return tag("svg", *self._parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=description)

    def to_document(self) -> str:
        """Render the plot as the text of a standalone SVG file."""
        element = self.to_element()
        element.set("xmlns", "http://www.w3.org/2000/svg")
        element.set("style", "background:white;font:12px sans-serif")
        return tostring(element, "unicode") + "\n"

    def _to_pixels(self, point: Point) -> Point:
        x = _LEFT_MARGIN + self._width * self._x_axis.fraction(point[0])
        y = self._bottom - self._height * self._y_axis.fraction(point[1])
        return round(x, 1), round(y, 1)

    def _draw_x_axis(self) -> None:
        low = self._y_axis.low
        high = self._y_axis.high
        for position, label in self._x_axis.ticks.items():
            self.line([(position, low), (position, high)], _GRID_COLOUR, width=1)
            x, y = self._to_pixels((position, low))
            self._parts.append(tag("text", label, x=x, y=y + 16, text_anchor="middle"))
        middle = _LEFT_MARGIN + self._width / 2
        self._parts.append(tag("text", self._x_axis.title, x=middle, y=self._bottom + 34, text_anchor="middle"))

    def _draw_y_axis(self) -> None:
        low = self._x_axis.low
        high = self._x_axis.high
        for position, label in self._y_axis.ticks.items():
            self.line([(low, position), (high, position)], _GRID_COLOUR, width=1)
            x, y = self._to_pixels((low, position))
            self._parts.append(tag("text", label, x=x - 7, y=y + 4, text_anchor="end"))
        upright = f"translate(14 {_TOP_MARGIN + self._height / 2}) rotate(-90)"
        self._parts.append(tag("text", self._y_axis.title, transform=upright, text_anchor="middle"))
