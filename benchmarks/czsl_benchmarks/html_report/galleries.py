"""The report's sections that show photos: the worst mistakes, the experts' routing, and attention maps."""

from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from czsl_benchmarks.accuracy.per_class import OBJECT, STATE, Predictions
from czsl_benchmarks.html_report.markup import note, picture, section, tag
from czsl_core.formatting import percent
from czsl_core.images.decoding import decode
from czsl_core.images.preprocess import Preprocessing
from czsl_core.types import Array

_THUMBNAIL_SIDE = 160
_MAX_MISTAKES = 24
_PHOTOS_PER_EXPERT = 8
_LABELS_PER_EXPERT = 4
_ATTENTION_PHOTOS = 12
_HEATMAP_RGB = np.array([255, 60, 0])
_HEATMAP_OPACITY = 0.75
_NOT_IN_MODEL = "This model has none."


def needs_run(title: str) -> Element:
    """Build the placeholder for a section that a bundle alone cannot fill."""
    return section(title, note("A bundle does not show this. Add --run."))


def mistakes(predictions: Predictions) -> Element:
    """Build the gallery of the most confident mistakes. Without a calibrated confidence, they are ranked by score."""
    certainty = predictions.outputs.scores if predictions.confidences is None else predictions.confidences
    most_certain_first = np.argsort(-certainty[:, 0], kind="stable")
    worst = [row for row in most_certain_first if not predictions.correct[row]][:_MAX_MISTAKES]
    figures = [tag("figure", _strip(_thumbnail(predictions, row)), _caption(predictions, row)) for row in worst]
    text = "There are none."
    if worst:
        text = f"The {len(worst)} most confident mistakes. Mislabelled photos tend to show up here."
    return section("Worst mistakes", note(text), tag("div", *figures, class_="gallery"))


def experts(predictions: Predictions, routing: Mapping[str, Array]) -> Element:
    """Build the gallery of the photos that the router sends to each expert.

    `routing` holds each branch's router probabilities [N, experts], and is empty if the model has no experts.
    """
    if not routing:
        return section("Experts", note(_NOT_IN_MODEL))
    parts = []
    for branch, probabilities in routing.items():
        for expert in range(probabilities.shape[1]):
            parts += _describe_expert(predictions, branch, probabilities, expert)
    text = "For each expert, the labels of the photos that are routed to it first, and those with the highest weight."
    return section("Experts", note(text), *parts)


def attention(predictions: Predictions, maps: Mapping[str, Array], preprocessing: Preprocessing) -> Element:
    """Build the gallery of attention heatmaps, over evenly spaced photos after `preprocessing`.

    `maps` holds each branch's attention [N, side, side], and is empty if the model has no attention pooling.
    """
    if not maps:
        return section("Attention", note(_NOT_IN_MODEL))
    paths = predictions.photos.paths
    evenly_spaced = np.unique(np.linspace(0, len(paths) - 1, _ATTENTION_PHOTOS).astype(int))
    figures = []
    for row in evenly_spaced:
        image = Image.fromarray(preprocessing.load(paths[row])).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        pictures = [picture(image, paths[row].name)]
        for branch, weights in maps.items():
            pictures.append(picture(_overlay_heatmap(image, weights[row]), f"{branch} attention"))
        figures.append(tag("figure", _strip(*pictures), _caption(predictions, row)))
    text = (
        f"Evenly spaced photos after preprocessing, followed by the attention of each branch ({', '.join(maps)}), "
        "averaged over its heads. Each map is scaled to its own peak. It shows which tokens were pooled, and a token "
        "from a late layer already draws on much of the photo."
    )
    return section("Attention", note(text), tag("div", *figures, class_="gallery wide"))


def _describe_expert(predictions: Predictions, branch: str, probabilities: Array, expert: int) -> list[Element]:
    rows = np.flatnonzero(probabilities.argmax(axis=1) == expert)
    share = percent(len(rows) / len(probabilities), 0)
    heading = tag("h3", f"{branch.capitalize()} expert {expert + 1}: first choice for {share}% of the photos")
    if len(rows) == 0:
        return [heading]
    states = _frequent_labels(predictions, rows, STATE)
    objects = _frequent_labels(predictions, rows, OBJECT)
    highest_first = rows[np.argsort(-probabilities[rows, expert])]
    thumbnails = [_thumbnail(predictions, row) for row in highest_first[:_PHOTOS_PER_EXPERT]]
    return [heading, note(f"{states}; {objects}"), _strip(*thumbnails)]


def _frequent_labels(predictions: Predictions, rows: Array, kind: int) -> str:
    names = predictions.class_names(kind)
    counts = Counter(predictions.photos.labels[rows, kind].tolist()).most_common(_LABELS_PER_EXPERT)
    return ", ".join(f"{names[label]} {percent(count / len(rows), 0)}%" for label, count in counts)


def _overlay_heatmap(image: Image.Image, weights: Array) -> Image.Image:
    """Blend attention weights [side, side] in colour over a greyscale copy of the image."""
    normalised = (weights / weights.max()).astype(np.float32)
    heatmap = Image.fromarray(normalised).resize(image.size, Image.Resampling.BICUBIC)
    alpha = _HEATMAP_OPACITY * np.asarray(heatmap).clip(0, 1)[..., None]
    grey = np.asarray(image.convert("L"))[..., None]
    blended = grey * (1 - alpha) + _HEATMAP_RGB * alpha
    return Image.fromarray(blended.astype(np.uint8))


def _thumbnail(predictions: Predictions, row: int) -> Element:
    path = predictions.photos.paths[row]
    image = decode(path, _THUMBNAIL_SIDE)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    label = _pair_name(predictions, predictions.photos.labels[row])
    return picture(image, f"{label}: {path.name}")


def _caption(predictions: Predictions, row: int) -> Element:
    label = _pair_name(predictions, predictions.photos.labels[row])
    predicted = _pair_name(predictions, predictions.top_pairs[row])
    if predictions.confidences is not None:
        predicted += f", {percent(predictions.confidences[row, 0], 0)}%"
    return tag(
        "figcaption",
        tag("span", f"Label: {label}"),
        tag("span", f"Predicted: {predicted}", class_="" if predictions.correct[row] else "wrong"),
        tag("small", predictions.photos.paths[row].name),
    )


def _pair_name(predictions: Predictions, pair: Array) -> str:
    return " ".join(predictions.scorer.vocabulary.name(pair))


def _strip(*pictures: Element) -> Element:
    return tag("div", *pictures, class_="strip")
