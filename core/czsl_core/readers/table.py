"""A CSV of `image,state,object,split`, as people and spreadsheets save it."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from czsl_core.dataset import SPLITS, Dataset, Photo
from czsl_core.errors import CzslError
from czsl_core.readers.text import read_text
from czsl_core.vocabulary import label_key

_SPELLINGS = {
    "image": ("image", "file", "filename", "path"),
    "state": ("state", "attr", "attribute"),
    "object": ("object", "obj"),
    "split": ("split", "set"),
}
_HEADER_SEARCH_ROWS = 20


def read_csv(path: Path) -> Dataset:
    photos = []
    folder = path.absolute().parent
    for line, (image, state, obj, split) in read_columns(path, ("image", "state", "object", "split")):
        name = {"validation": "val"}.get(label_key(split), label_key(split))
        if name not in SPLITS:
            raise CzslError(f"{path}, line {line}: the split is '{split}'. Use one of {', '.join(SPLITS)}.")
        photos.append(Photo(folder / image.replace("\\", "/"), (state, obj), name))
    return Dataset.of(path, photos)


def has_photos(path: Path) -> bool:
    *_, header = _find_header(path, read_text(path), ("state", "object"))
    return not set(header).isdisjoint(_SPELLINGS["image"])


def read_pairs(path: Path) -> Dataset:
    """A CSV of `state,object`, as a data set with no photos and no seen pairs."""
    pairs = [(state, obj) for _, (state, obj) in read_columns(path, ("state", "object"))]
    if not pairs:
        raise CzslError(f"{path} lists no pairs.")
    return Dataset.of(path, [], {"test": pairs})


def read_columns(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and its cells in `columns`, none of them empty."""
    text = read_text(path)
    delimiter, header_line, header = _find_header(path, text, columns)
    positions = [_position(path, header, column) for column in columns]
    for line, row in _rows(path, text, delimiter):
        if line <= header_line or not any(row):
            continue
        if any(row[len(header) :]):
            raise CzslError(f"{path}, line {line} has more cells than the header. Quote any that hold '{delimiter}'.")
        cells = [row[i] if i < len(row) else "" for i in positions]
        if not all(cells):
            raise CzslError(
                f"{path}, line {line}: the {columns[cells.index('')]} is empty. Fill it in, or remove the row."
            )
        yield line, cells


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise CzslError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from error


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter is whichever one makes a header of an early row, so nothing is guessed from data."""
    fewest_missing = list(columns)
    for delimiter in ",;\t|":
        for line, row in itertools.islice(_rows(path, text, delimiter), _HEADER_SEARCH_ROWS):
            header = [label_key(cell) for cell in row]
            missing = [column for column in columns if not set(_SPELLINGS[column]) & set(header)]
            if not missing:
                return delimiter, line, header
            fewest_missing = min(fewest_missing, missing, key=len)
    raise CzslError(
        f"{path} has no column named {' or '.join(fewest_missing)}. Its header must name: {','.join(columns)}"
    )


def _position(path: Path, header: list[str], column: str) -> int:
    found = [i for i, name in enumerate(header) if name == column]
    found = found or [i for i, name in enumerate(header) if name in _SPELLINGS[column]]
    if len(found) > 1:
        names = " and ".join(f"'{header[i]}'" for i in found)
        raise CzslError(f"{path}: the columns {names} could each be the {column}. Name only one '{column}'.")
    return found[0]
