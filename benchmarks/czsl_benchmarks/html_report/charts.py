"""Plots of one share against another, and grids of shaded cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from czsl_benchmarks.html_report.markup import tag

BLUE, ORANGE, GREY = "#1f5fbf", "#c2570c", "#8a939d"
_LEFT, _TOP, _SIDE, _LEGEND_ROW = 52, 12, 360, 18
Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """A line through `points`, which are `dotted` if each is a measurement of its own."""

    name: str
    colour: str
    points: Sequence[Point]
    dotted: bool = False


@dataclass(frozen=True)
class Cell:
    """`shade` runs from 0 to 1."""

    text: str
    shade: float
    hint: str
    marked: bool = False


def plot(across: str, up: str, series: Sequence[Series]) -> Element:
    """Both axes run from 0 to 100%."""

    def place(point: Point) -> Point:
        return round(_LEFT + _SIDE * point[0], 1), round(_TOP + _SIDE * (1 - point[1]), 1)

    def line(points: Sequence[Point], colour: str, width: int) -> Element:
        path = " ".join(dict.fromkeys("{},{}".format(*place(point)) for point in points))
        return tag("polyline", points=path, fill="none", stroke=colour, stroke_width=width)

    middle, bottom, parts = _SIDE / 2, _TOP + _SIDE, []
    for tick in range(0, 101, 20):
        share = tick / 100
        x, y = place((share, share))
        parts += [line([(share, 0), (share, 1)], "#e6e9ed", 1), line([(0, share), (1, share)], "#e6e9ed", 1)]
        parts.append(tag("text", tick, x=x, y=bottom + 16, text_anchor="middle"))
        parts.append(tag("text", tick, x=_LEFT - 7, y=y + 4, text_anchor="end"))
    parts.append(tag("text", across, x=_LEFT + middle, y=bottom + 34, text_anchor="middle"))
    parts.append(tag("text", up, transform=f"translate(14 {_TOP + middle}) rotate(-90)", text_anchor="middle"))
    for row, one in enumerate(series):
        dots = map(place, one.points if one.dotted else ())
        parts += [
            line(one.points, one.colour, 2),
            *(tag("circle", cx=x, cy=y, r=4.5, fill=one.colour) for x, y in dots),
        ]
        parts.append(tag("text", f"■ {one.name}", x=_LEFT, y=bottom + 56 + _LEGEND_ROW * row, fill=one.colour))
    box = f"0 0 {_LEFT + _SIDE + 20} {bottom + 48 + _LEGEND_ROW * len(series)}"
    return tag("svg", *parts, viewBox=box, role="img", aria_label=f"{up} against {across}")


def grid(rows: Mapping[int, str], columns: Mapping[int, str], cells: Mapping[tuple[int, int], Cell]) -> Element:
    def drawn(cell: Cell | None) -> Element:
        if cell is None:
            return tag("td")
        style = f"background:rgb(31 95 191/{0.08 + 0.87 * cell.shade:.2f})" + ";color:white" * (cell.shade > 0.62)
        return tag("td", cell.text, title=cell.hint, style=style, class_="marked" * cell.marked)

    header = tag("tr", tag("th"), *(tag("th", tag("span", name), class_="top") for name in columns.values()))
    body = (tag("tr", tag("th", name), *(drawn(cells.get((r, c))) for c in columns)) for r, name in rows.items())
    return tag("div", tag("table", header, *body, class_="grid"), class_="scrolls")
