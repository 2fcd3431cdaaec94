"""A CSV of `image,state,object,split`, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from czsl_core.data.dataset import SPLITS, Listing, Photo, split_name
from czsl_core.errors import CzslError
from czsl_core.images.discovery import is_photo
from czsl_core.io.text import read_text
from czsl_core.log import log
from czsl_core.vocabulary import Descriptions, label_key, pair_key

_SPELLINGS = {
    "image": ("image", "file", "filename", "path", "img", "photo", "file name", "file path", "filepath", "image path"),
    "state": ("state", "attr", "attribute"),
    "object": ("object", "obj"),
    "split": ("split", "set"),
}
_HEADER_SEARCH_ROWS = 20


def read_csv(path: Path) -> Listing:
    """A row that repeats another is read once."""
    photos: dict[tuple[object, ...], Photo] = {}
    folder, unsplit, repeats = path.absolute().parent, None, 0
    for line, (image, state, obj, split, group) in read_columns(path, ("image", "state", "object"), ("split", "group")):
        if split and not split_name(split):
            raise CzslError(f"{path}, line {line}: the split is '{split}'. Use one of {', '.join(SPLITS)}.")
        unsplit = unsplit or (None if split else line)
        photo = Photo(folder / image.replace("\\", "/"), (state, obj), split_name(split), group or None)
        key = (photo.path, pair_key(photo.pair), photo.split, label_key(group))
        repeats += photos.setdefault(key, photo) is not photo
    if unsplit and any(photo.split for photo in photos.values()):
        raise CzslError(f"{path}, line {unsplit}: the split is empty. Give every row a split, or none.")
    if not photos:
        raise CzslError(f"{path} lists no photos.")
    if repeats:
        log.info("%s: %d rows repeat others, and are read once", path, repeats)
    return Listing(path, tuple(photos.values()))


def has_photos(path: Path) -> bool:
    *_, header = _find_header(path, read_text(path), ("state", "object"))
    return not set(header).isdisjoint(_SPELLINGS["image"])


def lists_only_pairs(path: Path) -> bool:
    """Whether this is a CSV that names no photo, not even under a heading that is not understood."""
    if not path.is_file() or has_photos(path):
        return False
    return not any(is_photo(cell.strip(' "')) for cell in re.split(r"[,;\t|\n]", read_text(path)))


def read_pairs(path: Path) -> Listing:
    """A CSV of `state,object`, as a data set with no photos and no seen pairs.

    A row with a `description` and only a state, or only an object, describes that word.
    """
    pairs, descriptions, unused = [], Descriptions(), []
    for line, (state, obj, description) in read_columns(path, ("state", "object"), ("description",), may_be_empty=True):
        if state and obj:
            pairs.append((state, obj))
            unused += [line] if description else []
        elif description and (state or obj):
            described = descriptions.states if state else descriptions.objects
            if described.setdefault(label_key(state or obj), description) != description:
                raise CzslError(f"{path}, line {line} describes {state or obj!r} again. Keep one description.")
        else:
            raise _empty_cell(path, line, "object" if state else "state")
    if not pairs:
        raise CzslError(f"{path} lists no pairs.")
    if unused:
        log.warning(
            "%s, line %d: the description of a whole pair is not used. "
            "To describe a state or an object, give it a row of its own, and leave the other cell empty.",
            *(path, unused[0]),
        )
    return Listing(path, (), {"test": pairs}, descriptions=descriptions)


def read_columns(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), *, may_be_empty: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number, its cells in `columns`, which must be filled in, and then those in `optional`."""
    text = read_text(path)
    delimiter, header_line, header = _find_header(path, text, columns)
    positions = [_position(path, header, column) for column in (*columns, *optional)]
    # A description is a note, and may run over several lines.
    labels = [place for place, name in zip(positions, (*columns, *optional), strict=True) if name != "description"]
    for line, raw in _rows(path, text, delimiter):
        row = [cell.strip() for cell in raw]
        if line <= header_line or not any(row) or _is_header(row, header):
            continue
        if _swallows_rows(raw, delimiter, labels):
            raise CzslError(
                f"{path}, line {line} opens a quote that takes in the next rows. "
                'Close it, or write it as "" inside a quoted cell.'
            )
        if any(row[len(header) :]):
            raise CzslError(f"{path}, line {line} has more cells than the header. Quote any that hold '{delimiter}'.")
        cells = [row[i] if i is not None and i < len(row) else "" for i in positions]
        if not may_be_empty and not all(cells[: len(columns)]):
            raise _empty_cell(path, line, columns[cells.index("")])
        yield line, cells


def _empty_cell(path: Path, line: int, column: str) -> CzslError:
    return CzslError(f"{path}, line {line}: the {column} is empty. Fill it in, or remove the row.")


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it starts on."""
    reader, start = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise CzslError(f"{path}, line {start} is not valid CSV: {error}. Look for a stray quote.") from error


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter is whichever one makes a header of an early row, so nothing is guessed from data."""
    fewest_missing = list(columns)
    for delimiter in ",;\t|":
        for line, row in itertools.islice(_rows(path, text, delimiter), _HEADER_SEARCH_ROWS):
            header = [_heading(cell) for cell in row]
            missing = [column for column in columns if not set(_SPELLINGS[column]) & set(header)]
            if not missing:
                return delimiter, line, header
            fewest_missing = min(fewest_missing, missing, key=len)
    raise CzslError(
        f"{path} has no column named {' or '.join(fewest_missing)}. Its header must name: {','.join(columns)}"
    )


def _swallows_rows(row: list[str], delimiter: str, positions: list[int | None]) -> bool:
    """A note may run over several lines. A label may not, and neither may anything that names further photos."""
    broken = {
        index: cell for index, cell in enumerate(row) if "\n" in cell and ("\n" in cell.strip() or delimiter in cell)
    }
    pieces = (piece for cell in broken.values() for piece in cell.replace("\n", delimiter).split(delimiter))
    return not broken.keys().isdisjoint(positions) or any(is_photo(piece.strip(' "')) for piece in pieces)


def _heading(cell: str) -> str:
    return label_key(cell.replace("_", " ").replace("\ufeff", ""))


def _is_header(row: list[str], header: list[str]) -> bool:
    """Files that were joined repeat it."""
    return _heading(row[0]) == header[0] and list(map(_heading, row)) == header


def _position(path: Path, header: list[str], column: str) -> int | None:
    found = [i for i, name in enumerate(header) if name == column]
    found = found or [i for i, name in enumerate(header) if name in _SPELLINGS.get(column, ())]
    if len(found) > 1:
        names = " and ".join(f"'{header[i]}'" for i in found)
        raise CzslError(f"{path}: the columns {names} could each be the {column}. Name only one '{column}'.")
    return found[0] if found else None
