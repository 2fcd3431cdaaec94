"""Prints the results of `check` and `split`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from czsl_cli.output import print_table
from czsl_core.formatting import printable

if TYPE_CHECKING:
    from czsl_core.data.checks import Coverage, DataReport

_MAX_FAULTS_PER_KIND = 10
_MAX_GRID_COLUMNS = 120
_NO_PHOTOS = "."


def print_data_summary(result: DataReport) -> None:
    """Print a data set's counts, where its split comes from, and a grid of the pairs that have photos."""
    from czsl_core.data.checks import describe_axes

    if result.published:
        rows = [(name, count, result.published.get(name)) for name, count in result.counts.items()]
        print_table(("", "Count", f"Published for {result.benchmark}"), rows)
    else:
        print_table(("", "Count"), result.counts.items())
    if result.split == "proposed":
        print("The data has no validation photos. train learns from all, or with --holdout makes the split shown here.")
    elif result.split not in ("given", "none"):
        print(f"The split is saved in {printable(result.split)}.")
    print(describe_axes(result.coverage))
    print("If folder names were read the wrong way round, add --object-first.\n")
    _print_coverage(result.coverage)


def print_data_check(result: DataReport) -> None:
    """Print a data set's summary, and then the first few faults of each kind."""
    from czsl_core.data.missing import MISSING_PHOTO_ADVICE

    print_data_summary(result)
    if not result.faults:
        print("No faults were found.")
    messages_by_kind: defaultdict[str, list[str]] = defaultdict(list)
    for fault in result.faults:
        messages_by_kind[fault.kind].append(fault.message)
    for kind, messages in messages_by_kind.items():
        for message in messages[:_MAX_FAULTS_PER_KIND]:
            print(f"Fault, {kind}: {printable(message)}")
        if len(messages) > _MAX_FAULTS_PER_KIND:
            print(f"... and {len(messages) - _MAX_FAULTS_PER_KIND} more of this kind. --json lists all.")
    if "missing photo" in messages_by_kind:
        print(f"Photos are missing. {MISSING_PHOTO_ADVICE}")


def _print_coverage(coverage: Coverage) -> None:
    """Print states against objects, with the shorter of the two lists as the columns."""
    train, val, test = coverage.photos.values()
    cells = []
    for train_row, val_row, test_row in zip(train, val, test, strict=True):
        cells.append([_coverage_cell(*counts) for counts in zip(train_row, val_row, test_row, strict=True)])

    row_names = coverage.states
    column_names = coverage.objects
    if len(column_names) > len(row_names):
        row_names, column_names = column_names, row_names
        cells = [list(column) for column in zip(*cells, strict=True)]
    if len(column_names) > _MAX_GRID_COLUMNS:
        print(f"The coverage grid would be {len(column_names)} columns wide. --json has it.")
        return
    _print_grid(row_names, column_names, cells)
    empty = sum(row.count(_NO_PHOTOS) for row in cells)
    print(f"Numbers count training photos. v and t are only in val or test. Pairs with no photos (.): {empty}.\n")


def _coverage_cell(train_photos: int, val_photos: int, test_photos: int) -> str:
    if train_photos:
        return str(train_photos)
    marks = ""
    if val_photos:
        marks += "v"
    if test_photos:
        marks += "t"
    return marks or _NO_PHOTOS


def _print_grid(row_names: Sequence[str], column_names: Sequence[str], cells: list[list[str]]) -> None:
    """Print a grid whose column names are written downwards, so that the columns stay narrow."""
    name_width = max(map(len, row_names))
    cell_width = 2 + max(len(cell) for row in cells for cell in row)
    heading_height = max(map(len, column_names))

    def print_row(name: str, row: Sequence[str]) -> None:
        line = name.ljust(name_width) + "".join(cell.rjust(cell_width) for cell in row)
        print(line.rstrip())

    padded_names = [name.rjust(heading_height) for name in column_names]
    for letters in zip(*padded_names, strict=True):
        print_row("", letters)
    for name, row in zip(row_names, cells, strict=True):
        print_row(name, row)
