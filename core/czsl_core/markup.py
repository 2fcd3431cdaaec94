"""Builds HTML and SVG as element trees, so that a label or a file name can only ever be text."""

from xml.etree.ElementTree import Element

Content = Element | str | int | None


def tag(name: str, *children: Content, **attributes: str | float) -> Element:
    """Build one element, whose text is escaped when it is serialized. Children that are None are skipped.

    Among the attributes, `class_` is written as `class`, and `text_anchor` as `text-anchor`.
    """
    spelled = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, spelled)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None:
            _append_text(element, str(child))
    return element


def _append_text(element: Element, text: str) -> None:
    if len(element):
        last_child = element[-1]
        last_child.tail = (last_child.tail or "") + text
    else:
        element.text = (element.text or "") + text
