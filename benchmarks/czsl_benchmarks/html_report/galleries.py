"""The report's sections that show photos."""

from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from czsl_benchmarks.accuracy.per_class import Predictions
from czsl_benchmarks.html_report.markup import note, picture, section, tag
from czsl_core.formatting import percent
from czsl_core.images.preprocess import Preprocessing, decode
from czsl_core.types import Array

_SIDE, _MISTAKES, _PER_EXPERT, _MAPS, _NAMES = 160, 24, 8, 12, 4
_HEAT = np.array([255, 60, 0])


def mistakes(deployed: Predictions) -> Element:
    sureness = (deployed.outputs.scores if deployed.confidences is None else deployed.confidences)[:, 0]
    worst = [row for row in np.argsort(-sureness, kind="stable") if not deployed.right[row]][:_MISTAKES]
    figures = (tag("figure", _strip(_thumbnail(deployed, row)), _caption(deployed, row)) for row in worst)
    said = f"The {len(worst)} that the model was surest of. Wrong labels tend to show up here."
    return section("Worst mistakes", note(said if worst else "There are none."), tag("div", *figures, class_="gallery"))


def experts(deployed: Predictions, routing: Mapping[str, Array], absence: str) -> Element:
    """`routing` holds each branch's router probabilities [N, G]."""
    parts = []
    for branch, chances in routing.items():
        for expert in range(chances.shape[1]):
            rows = np.flatnonzero(chances.argmax(axis=1) == expert)
            share = percent(len(rows) / len(chances), 0)
            parts.append(
                tag("h3", f"{branch.capitalize()} expert {expert + 1}: first choice for {share}% of the photos")
            )
            if len(rows):
                surest = rows[np.argsort(-chances[rows, expert])[:_PER_EXPERT]]
                parts.append(note("; ".join(_commonest(deployed, rows, kind) for kind in (0, 1))))
                parts.append(_strip(*(_thumbnail(deployed, row) for row in surest)))
    said = "For each expert, the labels of the photos that the router sends it first, and those it sends most surely."
    return section("Experts", note(said if routing else absence), *parts)


def attention(
    deployed: Predictions, maps: Mapping[str, Array], preprocessing: Preprocessing | None, absence: str
) -> Element:
    """`maps` holds each branch's attention [N, side, side], over images in this `preprocessing`."""
    if not maps or preprocessing is None:
        return section("Attention", note(absence))
    figures, paths = [], deployed.photos.paths
    for row in np.unique(np.linspace(0, len(paths) - 1, _MAPS).astype(int)):
        framed = Image.fromarray(preprocessing.load(paths[row])).resize((_SIDE, _SIDE))
        heated = (picture(_overlay(framed, weights[row]), f"{branch} attention") for branch, weights in maps.items())
        figures.append(tag("figure", _strip(picture(framed, paths[row].name), *heated), _caption(deployed, row)))
    said = (
        f"Evenly spaced photos as the model sees them, and then the attention of each branch ({', '.join(maps)}), "
        "averaged over its heads. Each map is scaled to its own peak. It shows which tokens were pooled, and a late "
        "token has seen much of the photo."
    )
    return section("Attention", note(said), tag("div", *figures, class_="gallery wide"))


def _overlay(image: Image.Image, weights: Array) -> Image.Image:
    heat = Image.fromarray((weights / weights.max()).astype(np.float32)).resize(image.size, Image.Resampling.BICUBIC)
    alpha, grey = 0.75 * np.asarray(heat).clip(0, 1)[..., None], np.asarray(image.convert("L"))[..., None]
    return Image.fromarray((grey * (1 - alpha) + _HEAT * alpha).astype(np.uint8))


def _commonest(deployed: Predictions, rows: Array, kind: int) -> str:
    counts = Counter(deployed.photos.labels[rows, kind].tolist()).most_common(_NAMES)
    return ", ".join(f"{deployed.names(kind)[name]} {percent(n / len(rows), 0)}%" for name, n in counts)


def _thumbnail(deployed: Predictions, row: int) -> Element:
    image = decode(deployed.photos.paths[row], _SIDE)
    image.thumbnail((_SIDE, _SIDE))
    return picture(image, f"{_pair(deployed, deployed.photos.labels[row])}: {deployed.photos.paths[row].name}")


def _caption(deployed: Predictions, row: int) -> Element:
    share = "" if deployed.confidences is None else f", {percent(deployed.confidences[row, 0], 0)}%"
    return tag(
        "figcaption",
        tag("span", f"Label: {_pair(deployed, deployed.photos.labels[row])}"),
        tag(
            "span", f"Named: {_pair(deployed, deployed.top[row])}{share}", class_="" if deployed.right[row] else "wrong"
        ),
        tag("small", deployed.photos.paths[row].name),
    )


def _pair(deployed: Predictions, pair: Array) -> str:
    return " ".join(deployed.scorer.vocabulary.name(pair))


def _strip(*pictures: Element) -> Element:
    return tag("div", *pictures, class_="strip")
