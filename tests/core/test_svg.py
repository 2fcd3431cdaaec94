from xml.etree import ElementTree

from czsl_core.svg import BLUE, Axis, Plot

SVG = "{http://www.w3.org/2000/svg}"


def first_point(line):
    return line.get("points").split()[0].split(",")


def test_points_lie_on_their_grid_lines_and_labels_stay_text():
    plot = Plot(Axis("x", 0, 10, {4: "four"}), Axis("y", 50, 100, {50: "low", 90: "high"}))
    plot.dot((4, 90), BLUE)
    plot.legend("<script>&", BLUE)
    document = ElementTree.fromstring(plot.to_document())

    dot = document.find(f"{SVG}circle").attrib
    vertical, low, high = map(first_point, document.iter(f"{SVG}polyline"))
    assert dot["cx"] == vertical[0]
    assert dot["cy"] == high[1]
    assert float(high[1]) < float(low[1])
    assert document[-1].text == "<script>&"
