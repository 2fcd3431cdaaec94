"""Prints results on standard output: as JSON for programs, or as tables in percent and milliseconds for people.

The commands import most of these modules at start-up, so those import result classes only for type checking.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from czsl_core.formatting import printable
from czsl_core.io.schema import to_json

T = TypeVar("T")

# Output to a file or a pipe would otherwise wrap at 80 columns.
_PIPED_WIDTH = 200


def print_result(result: T, print_text: Callable[[T], None], as_json: bool) -> None:
    """Print a command's result as JSON, or with `print_text` for people."""
    if as_json:
        print_json(result)
    else:
        print_text(result)


def print_json(result: Any) -> None:
    """Print plain data, which may contain dataclasses and paths, as one line of JSON, and flush it."""
    print(to_json(result), flush=True)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print a table with aligned columns. Without a `header`, there must be at least one row."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(show_header=header is not None, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    rows = list(rows)
    titles = header or [""] * len(rows[0])
    for title in titles:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        cells = [Text(printable(str(cell))) for cell in row]  # as Text, so that a label is never read as markup
        table.add_row(*cells)

    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
