"""Reads the boxes that detectors write: YOLO's text files, and the JSON or CSV of COCO, Ultralytics and supervision."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from czsl_core.data.csv_table import read_columns
from czsl_core.errors import CzslError
from czsl_core.images.discovery import is_photo
from czsl_core.io.text import read_text
from czsl_core.types import Array
from czsl_runtime.media.video import Frame, is_video

_EDGES = ("left", "top", "right", "bottom")
_EDGE_KEYS = (("x1", "y1", "x2", "y2"), ("x_min", "y_min", "x_max", "y_max"), ("xmin", "ymin", "xmax", "ymax"), _EDGES)
_IMAGE_KEYS = ("image", "file_name", "filename", "path", "image_path", "image_name", "image_id")
_FRAME_KEYS = ("frame", "frame_index", "frame_number", "frame_id")
_JSON_ADVICE = "Give [left, top, right, bottom], or the JSON of COCO, Ultralytics or supervision."
# A class and a box, and perhaps a confidence and a track.
_YOLO_COLUMNS = (5, 6, 7)


class _Row(NamedTuple):
    """A box in pixels, with its image and frame if the file says them. It `is_detected` if it has a confidence."""

    edges: list[float]
    image: str
    frame: int | None
    is_detected: bool


class BoxFile:
    """A detector's output: one file, or a folder with a YOLO text file for each image or frame.

    Attributes:
        is_unused: Whether it has had no box for any frame so far.
    """

    def __init__(self, path: Path) -> None:
        self.is_unused = True
        self._path = path / "labels" if (path / "labels").is_dir() else path
        # By an image's stem, then by its name as written, and then by frame.
        self._boxes: dict[str, dict[str, dict[int | None, list[list[float]]]]] = defaultdict(dict)
        self._owners: dict[object, object] = {}
        self._is_fixed = False
        self._is_yolo = path.is_dir() or path.suffix.lower() == ".txt"
        if self._is_yolo and not path.is_dir():
            _read_yolo(path)  # so that a bad one stops the command before it starts
        elif not self._is_yolo:
            is_csv = path.suffix.lower() in (".csv", ".tsv")
            rows = list(_csv_rows(path) if is_csv else _json_rows(read_text(path), str(path)))
            for row in rows:
                self._boxes[_stem(row.image)].setdefault(row.image, {}).setdefault(row.frame, []).append(row.edges)
            self._is_fixed = not any(row.is_detected or row.image or row.frame is not None for row in rows)

    def boxes(self, frame: Frame, width: int, height: int) -> Array:
        """Look up a frame's boxes [N, 4] in pixels. A detector writes nothing for a frame that has none."""
        if self._is_yolo:
            boxes = self._yolo_boxes(frame) * [width, height, width, height]
        else:
            boxes = np.array(self._listed_boxes(frame)).reshape(-1, 4)
        self.is_unused &= not len(boxes)
        return boxes

    def _yolo_boxes(self, frame: Frame) -> Array:
        if not self._path.is_dir():
            self._claim("", (os.path.realpath(frame.source), frame.index))
            return _read_yolo(self._path)
        stem = Path(frame.source).stem
        file = self._path / (f"{stem}.txt" if frame.index is None else f"{stem}_{frame.index + 1}.txt")
        if not os.path.lexists(file):
            return np.empty((0, 4))
        self._claim(stem, os.path.realpath(frame.source))
        return _read_yolo(file)

    def _listed_boxes(self, frame: Frame) -> list[list[float]]:
        source = Path(frame.source).absolute()
        named = self._boxes.get(source.stem) or self._boxes.get(source.stem.lstrip("0")) or self._boxes.get("")
        if not named:
            return []
        name = max(named, key=lambda name: _shared_ending(name, source))
        if "/" in name and os.path.isfile(name) and os.path.realpath(name) != os.path.realpath(source):  # noqa: PTH113
            return []
        by_frame = named[name]
        if self._is_fixed:
            return by_frame[None]
        if len(by_frame) > 1 and (frame.index is None or None in by_frame):
            raise CzslError(f"{self._path} has several frames for {frame.source}. Give a video, and number every box.")
        self._claim(name, (os.path.realpath(source), frame.index if None in by_frame else None))
        if frame.index is None or None in by_frame:
            return next(iter(by_frame.values()))
        return by_frame.get(frame.index, [])

    def _claim(self, name: str, owner: object) -> None:
        """Refuse to give one image's boxes to another."""
        if self._owners.setdefault(name, owner) != owner:
            subject = f"the boxes of '{name}'" if name else "its boxes"
            raise CzslError(
                f"{self._path} does not say which image or frame {subject} are for, and several fit. "
                "Give one at a time, or add `image` or `frame` to each box."
            )


def parse_boxes(text: str, where: str) -> Array:
    """Read one image's boxes [N, 4] from JSON."""
    rows = list(_json_rows(text, where))
    if len({(row.image, row.frame) for row in rows}) > 1:
        raise CzslError(f"{where} are of several images or frames. Give only this one's.")
    return np.array([row.edges for row in rows]).reshape(-1, 4)


def _stem(name: str) -> str:
    """Drop a name's folders, and its extension if it has one: COCO's `image_id` may be a stem with dots."""
    path = PurePosixPath(name)
    return path.stem if is_photo(path.name) or is_video(name) else path.name


def _shared_ending(name: str, source: Path) -> list[bool]:
    """Rank the names that share a stem, by which of their parts are the source's, from the last."""
    return [ours == theirs for ours, theirs in zip(source.parts[::-1], PurePosixPath(name).parts[::-1], strict=False)]


def _json_rows(text: str, where: str) -> Iterator[_Row]:
    try:
        try:
            items = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            items = [json.loads(line) for line in text.splitlines() if line.strip()]  # JSON Lines
    except (ValueError, RecursionError) as error:
        raise CzslError(f"{where} is not valid JSON: {error}.") from None
    match items:
        case {"images": list(images), "annotations": list(items)}:
            try:
                names = {image["id"]: image["file_name"] for image in images}
                items = [{**item, "image": names[item["image_id"]]} for item in items]
            except (KeyError, TypeError):
                raise CzslError(f"{where} has a COCO annotation whose image has no id or file_name.") from None
        case [int() | float(), *_] | dict():
            items = [items]
    if not isinstance(items, list):
        raise CzslError(f"{where} holds no boxes. {_JSON_ADVICE}")
    for number, item in enumerate(items, start=1):
        yield _json_row(item, f"{where}, box {number}")


def _json_row(item: Any, where: str) -> _Row:
    if not isinstance(item, dict):
        return _Row(_numbers(item, where), "", None, is_detected=False)
    box = item.get("box", item)
    if isinstance(box, dict):
        box = next(([box[key] for key in keys] for keys in _EDGE_KEYS if box.keys() >= set(keys)), None)
    # Other tools mean corners by `bbox`, and only COCO has these ids.
    if box is None and "bbox" in item and item.keys() & {"image_id", "category_id"}:
        left, top, width, height = _numbers(item["bbox"], where)
        box = [left, top, left + width, top + height]
    image = next((str(item[key]) for key in _IMAGE_KEYS if key in item), "")
    frame = next((item[key] for key in _FRAME_KEYS if key in item), "")
    is_detected = bool(item.keys() & {"confidence", "score"})
    return _Row(_numbers(box, where), image.replace("\\", "/"), _frame_number(frame, where), is_detected)


def _csv_rows(path: Path) -> Iterator[_Row]:
    for line, (*edges, image, frame, confidence) in read_columns(path, _EDGES, ("image", "frame", "confidence")):
        where = f"{path}, line {line}"
        yield _Row(_numbers(edges, where), image.replace("\\", "/"), _frame_number(frame, where), bool(confidence))


def _read_yolo(path: Path) -> Array:
    """Read boxes [N, 4] as shares of the image's sides."""
    boxes = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if cells := line.split():
            where = f"{path}, line {number}"
            x, y, width, height = values = _numbers(cells[1:5], where) if len(cells) in _YOLO_COLUMNS else [-1.0] * 4
            if not 0 <= min(values) <= max(values) <= 1.01:
                raise CzslError(f"{where} is not YOLO's class, x, y, width and height, from 0 to 1. Give JSON or CSV.")
            boxes.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    return np.array(boxes).reshape(-1, 4)


def _numbers(values: Any, where: str) -> list[float]:
    if not isinstance(values, list) or len(values) != 4:
        raise CzslError(f"{where} is not a box. {_JSON_ADVICE}")
    try:
        numbers = [float(value) for value in values]
        if all(map(math.isfinite, numbers)):
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    raise CzslError(f"{where} must be four numbers such as 12.5, not {str(values)[:80]}.")


def _frame_number(value: object, where: str) -> int | None:
    text = str(value).removesuffix(".0")
    if value in ("", None):
        return None
    if not (text.isdecimal() and len(text) < 20):
        raise CzslError(f"{where}: the frame must be a whole number from 0, not '{text[:40]}'.")
    return int(text)
