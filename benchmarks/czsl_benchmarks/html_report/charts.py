"""The report's charts: plots of one percentage against another, and heat maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from czsl_core.markup import tag
from czsl_core.svg import BLUE, GREY, ORANGE, Axis, Plot, Point

__all__ = ["BLUE", "GREY", "ORANGE", "Cell", "Point", "Series", "grid", "plot"]

_PERCENT_TICKS = {percent / 100: str(percent) for percent in range(0, 101, 20)}
_DARK_SHADE = 0.62  # above this, black text is hard to read


@dataclass(frozen=True)
class Series:
    """A line through `points`, which are `dotted` if each is a measurement of its own."""

    name: str
    colour: str
    points: Sequence[Point]
    dotted: bool = False


@dataclass(frozen=True)
class Cell:
    """One cell of a heat map. `shade` runs from 0 to 1, and `hint` is its tooltip."""

    text: str
    shade: float
    hint: str
    marked: bool = False


def plot(x_title: str, y_title: str, series: Sequence[Series]) -> Element:
    """Plot lines, whose points are fractions, as an SVG whose axes run from 0 to 100%."""
    chart = Plot(Axis(x_title, 0, 1, _PERCENT_TICKS), Axis(y_title, 0, 1, _PERCENT_TICKS))
    for curve in series:
        chart.line(curve.points, curve.colour)
        if curve.dotted:
            for point in curve.points:
                chart.dot(point, curve.colour)
        chart.legend(f"■ {curve.name}", curve.colour)
    return chart.to_element()


def grid(rows: Mapping[int, str], columns: Mapping[int, str], cells: Mapping[tuple[int, int], Cell]) -> Element:
    """Draw a heat map as a table, which scrolls if it is wide.

    `rows` and `columns` map indices to headings. `cells` is keyed by row and column, and a missing cell stays empty.
    """
    headings = [tag("th", tag("span", name), class_="top") for name in columns.values()]
    table = tag("table", tag("tr", tag("th"), *headings), class_="grid")
    for row, name in rows.items():
        drawn = [_draw_cell(cells.get((row, column))) for column in columns]
        table.append(tag("tr", tag("th", name), *drawn))
    return tag("div", table, class_="scrolls")


def _draw_cell(cell: Cell | None) -> Element:
    if cell is None:
        return tag("td")
    style = f"background:rgb(31 95 191/{0.08 + 0.87 * cell.shade:.2f})"
    if cell.shade > _DARK_SHADE:
        style += ";color:white"
    return tag("td", cell.text, title=cell.hint, style=style, class_="marked" if cell.marked else "")
