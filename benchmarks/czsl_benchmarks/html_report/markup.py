"""HTML built as a tree, so that a label or a file's name can only ever be text."""

import base64
import io
from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from PIL import Image

Content = Element | str | int | None
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def tag(name: str, *children: Content, **attributes: str | float) -> Element:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + str(child)
        elif child is not None:
            element.text = (element.text or "") + str(child)
    return element


def section(title: str, *children: Content) -> Element:
    return tag("section", tag("h2", title), *children, id=title.lower().replace(" ", "-"))


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def beside(*children: Content) -> Element:
    return tag("div", *children, class_="beside")


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], names: int = 1) -> Element:
    """The first `names` columns hold names, and the others figures."""

    def row(kind: str, cells: Sequence[Content]) -> Element:
        return tag("tr", *(tag(kind, x, class_="name") if i < names else tag(kind, x) for i, x in enumerate(cells)))

    return tag("div", tag("table", row("th", header), *(row("td", cells) for cells in rows)), class_="scrolls")


def picture(image: Image.Image, description: str) -> Element:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=82)
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=description, title=description)


def page(title: str, introduction: Sequence[Content], sections: Sequence[Element]) -> str:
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
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"
