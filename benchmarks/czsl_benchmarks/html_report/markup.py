"""The report's HTML elements: sections, tables, pictures and the page itself."""

import base64
import io
from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from PIL import Image

from czsl_core.markup import Content, tag

__all__ = ["beside", "folded", "note", "page", "picture", "section", "table", "tag"]

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def section(title: str, *children: Content) -> Element:
    """A section under the heading `title`, which the page's navigation links to."""
    return tag("section", tag("h2", title), *children, id=title.lower().replace(" ", "-"))


def folded(whole: Element) -> Element:
    """A copy of a section that shows only its heading, until the reader opens it."""
    heading, *content = whole
    return tag("section", heading, tag("details", tag("summary", "Show"), *content), id=whole.attrib["id"])


def note(text: str) -> Element:
    """A paragraph of small print."""
    return tag("p", text, class_="note")


def beside(*children: Content) -> Element:
    """A row of elements, side by side."""
    return tag("div", *children, class_="beside")


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], names: int = 1) -> Element:
    """A table that scrolls if it is wide. The first `names` columns hold names, and the others hold figures."""

    def row(kind: str, cells: Sequence[Content]) -> Element:
        name_cells = [tag(kind, cell, class_="name") for cell in cells[:names]]
        figure_cells = [tag(kind, cell) for cell in cells[names:]]
        return tag("tr", *name_cells, *figure_cells)

    body = [row("td", cells) for cells in rows]
    return tag("div", tag("table", row("th", header), *body), class_="scrolls")


def picture(image: Image.Image, description: str) -> Element:
    """Embed an image at its own size as a JPEG, with `description` as its alternative text and tooltip."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=82)
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=description, title=description)


def page(title: str, introduction: Sequence[Content], sections: Sequence[Element]) -> str:
    """Assemble an HTML file that loads nothing else, with a link to each of `sections`, which come from `section`."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
    )
    links = (tag("a", part[0].text, href=f"#{part.get('id')}") for part in sections)
    body = tag("body", tag("h1", title), *introduction, tag("nav", *links), *sections)
    html = tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!doctype html>\n{html}\n"
