"""The commands that look at a data set, and split it."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_json, print_table

if TYPE_CHECKING:
    from czsl_core.data.checks import Coverage, DataReport

_FAULTS_SHOWN, _MOST_COLUMNS = 10, 120


def check(
    data: options.Data,
    holdout: Annotated[options.Holdout, typer.Option(help=options.HOLDOUT_HELP)] = options.Holdout.pairs,
    as_json: options.Json = False,
) -> None:
    """Report a data set's counts, coverage and faults. It reads every photo."""
    import czsl_benchmarks

    result = czsl_benchmarks.check(data, holdout=holdout.value)
    if as_json:
        print_json(result)
    else:
        _print_inventory(result)
        _print_faults(result)
    raise typer.Exit(1 if result.faults else 0)


def split(
    data: options.Data,
    holdout: Annotated[options.Holdout, typer.Option(help=options.HOLDOUT_HELP)] = options.Holdout.pairs,
    seed: int = 0,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Divide a data set into train, val and test, and save that beside it. train does this when it must."""
    import czsl_benchmarks

    result = czsl_benchmarks.split(data, holdout=holdout.value, seed=seed, force=force)
    (print_json if as_json else _print_inventory)(result)


def _print_inventory(result: DataReport) -> None:
    published = result.published or {}
    header = ("", "Count", f"Published for {result.benchmark}") if published else ("", "Count")
    print_table(header, [(name, n, published.get(name))[: len(header)] for name, n in result.counts.items()])
    if result.split == "proposed":
        print("The data gives no validation photos. train would make and save the split that is shown here.")
    elif result.split not in ("given", "none"):
        print(f"The split is saved in {result.split}.")
    print()
    _print_coverage(result.coverage)


def _print_coverage(coverage: Coverage) -> None:
    """The shorter list of names runs across, written downwards so that the columns stay narrow."""
    train, val, test = coverage.photos.values()
    cells = [
        [str(n) if n else ("v" * bool(v) + "t" * bool(t)) or "." for n, v, t in zip(*rows, strict=True)]
        for rows in zip(train, val, test, strict=True)
    ]
    down, across = coverage.states, coverage.objects
    if len(across) > len(down):
        down, across, cells = across, down, [list(column) for column in zip(*cells, strict=True)]
    if len(across) > _MOST_COLUMNS:
        print(f"The coverage grid would be {len(across)} columns wide. --json has it.")
        return
    margin, width, height = max(map(len, down)), 1 + max(len(c) for row in cells for c in row), max(map(len, across))
    heading = [("", [name.rjust(height)[line] for name in across]) for line in range(height)]
    for name, row in [*heading, *zip(down, cells, strict=True)]:
        print((name.ljust(margin) + "".join(cell.rjust(width + 1) for cell in row)).rstrip())
    never = sum(row.count(".") for row in cells)
    print(f"Numbers count training photos. v and t are only in val or test. Pairs with no photos (.): {never}.\n")


def _print_faults(result: DataReport) -> None:
    by_kind = defaultdict[str, list[str]](list)
    for fault in result.faults:
        by_kind[fault.kind].append(fault.message)
    for kind, messages in by_kind.items():
        for message in messages[:_FAULTS_SHOWN]:
            print(f"Fault, {kind}: {message}")
        if len(messages) > _FAULTS_SHOWN:
            print(f"... and {len(messages) - _FAULTS_SHOWN} more of this kind. --json lists all.")
    if not by_kind:
        print("No faults were found.")
