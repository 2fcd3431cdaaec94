"""Parses CSV files as people and spreadsheets save them.

The delimiter may be a comma, a semicolon, a tab or a pipe. Column names may be in any case, and have aliases.
A title above the header, blank rows, repeated headers and unknown columns are skipped.
"""

import csv
import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from czsl_core.errors import CzslError
from czsl_core.images.discovery import is_photo
from czsl_core.io.text import read_text
from czsl_core.limits import MAX_ROWS
from czsl_core.vocabulary import label_key

DELIMITERS = ",;\t|"
_ALIASES = {
    "image": ("image", "file", "filename", "path", "img", "photo", "file name", "file path", "filepath", "image path"),
    "state": ("state", "attr", "attribute"),
    "object": ("object", "obj"),
    "split": ("split", "set"),
    "left": ("left", "x1", "xmin", "x min"),
    "top": ("top", "y1", "ymin", "y min"),
    "right": ("right", "x2", "xmax", "x max"),
    "bottom": ("bottom", "y2", "ymax", "y max"),
    "frame": ("frame", "frame index", "frame number", "frame id"),
    "confidence": ("confidence", "conf", "score"),
}
_HEADER_SEARCH_ROWS = 20


class Header(NamedTuple):
    """A CSV file's header row, with its normalized names and the line that it starts on, counted from 1."""

    names: list[str]
    line: int
    delimiter: str

    def has(self, column: str) -> bool:
        """Tell whether the file has a column that has aliases, under any of them."""
        return any(name in _ALIASES[column] for name in self.names)


def find_header(path: Path, text: str, columns: Sequence[str]) -> Header:
    """Find the header: the first of a file's top rows that has all of `columns`.

    The delimiter is whichever one splits a row into those names, so nothing is guessed from the data.
    """
    fewest_missing = list(columns)
    for delimiter in DELIMITERS:
        for line, row in itertools.islice(_parse_rows(path, text, delimiter), _HEADER_SEARCH_ROWS):
            header = Header([_normalize_name(cell) for cell in row], line, delimiter)
            missing = [column for column in columns if not header.has(column)]
            if not missing:
                return header
            if len(missing) < len(fewest_missing):
                fewest_missing = missing
    raise CzslError(
        f"{path} has no column named {' or '.join(fewest_missing)}. Its header must include: {','.join(columns)}"
    )


def read_columns(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), *, may_be_empty: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number, and its stripped cells: those of `columns`, and then those of `optional`.

    An optional column that the file lacks reads as empty. `may_be_empty` allows empty cells in the required ones.
    """
    text = read_text(path)
    if (lines := text.count("\n")) > MAX_ROWS:
        raise CzslError(f"{path} has {lines:,} lines, and the limit is {MAX_ROWS:,}.")
    header = find_header(path, text, columns)
    positions = {column: _find_column(path, header, column) for column in (*columns, *optional)}
    # A description is free text, and may run over several lines.
    single_line = [position for column, position in positions.items() if column != "description"]
    for line, raw_row in _parse_rows(path, text, header.delimiter):
        row = [cell.strip() for cell in raw_row]
        if line <= header.line or not any(row) or _repeats_header(row, header):
            continue
        if _has_unclosed_quote(raw_row, header.delimiter, single_line):
            raise CzslError(
                f"{path}, line {line} opens a quote that runs into the next rows. "
                'Close it, or write it as "" inside a quoted cell.'
            )
        extra_cells = row[len(header.names) :]
        if any(extra_cells):
            raise CzslError(
                f"{path}, line {line} has more cells than the header. Quote any that contain '{header.delimiter}'."
            )
        cells = [_cell_at(row, position) for position in positions.values()]
        if not may_be_empty and "" in cells[: len(columns)]:
            raise empty_cell_error(path, line, columns[cells.index("")])
        yield line, cells


def empty_cell_error(path: Path, line: int, column: str) -> CzslError:
    """Describe a required cell that is empty."""
    return CzslError(f"{path}, line {line}: the {column} is empty. Fill it in, or remove the row.")


def _parse_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the number of the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise CzslError(f"{path}, line {line} is not valid CSV: {error}. Look for a stray quote.") from error


def _normalize_name(cell: str) -> str:
    # Concatenated files may have a byte-order mark before each header.
    return label_key(cell.replace("_", " ").replace("\ufeff", ""))


def _find_column(path: Path, header: Header, column: str) -> int | None:
    """Find a column's position, by its own name or else by an alias."""
    positions = [i for i, name in enumerate(header.names) if name == column]
    if not positions:
        positions = [i for i, name in enumerate(header.names) if name in _ALIASES.get(column, ())]
    if len(positions) > 1:
        names = " and ".join(f"'{header.names[i]}'" for i in positions)
        raise CzslError(f"{path}: the columns {names} could each be the {column}. Name only one '{column}'.")
    return positions[0] if positions else None


def _cell_at(row: list[str], position: int | None) -> str:
    if position is None or position >= len(row):
        return ""
    return row[position]


def _repeats_header(row: list[str], header: Header) -> bool:
    """Tell whether a row is another header, as in files that were concatenated."""
    if _normalize_name(row[0]) != header.names[0]:  # saves normalizing every cell of every row
        return False
    return [_normalize_name(cell) for cell in row] == header.names


def _has_unclosed_quote(row: list[str], delimiter: str, single_line: Collection[int | None]) -> bool:
    """Tell whether a stray quote has merged later rows into a cell of this one.

    A note may run over several lines. A cell at one of the positions in `single_line` may not, and neither may
    a cell that contains the name of an image file.
    """
    for position, cell in enumerate(row):
        if "\n" not in cell:
            continue
        if "\n" not in cell.strip() and delimiter not in cell:  # only padded with a line break
            continue
        if position in single_line:
            return True
        pieces = cell.replace("\n", delimiter).split(delimiter)
        if any(is_photo(piece.strip(' "')) for piece in pieces):
            return True
    return False
