"""Results on standard output, for programs or for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from czsl_core.io.schema import to_json


def print_json(result: Any) -> None:
    print(to_json(result), flush=True)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(show_header=header is not None, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    rows = list(rows)
    for title in header or [""] * len(rows[0]):
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # as Text, so that a label is never read as markup
    console = Console()
    if not console.is_terminal:
        console.width = 200
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
