"""The commands that work on a data set: check and split."""

from typing import Annotated

import typer

from czsl_cli import options
from czsl_cli.output import print_result
from czsl_cli.output.data import print_data_check, print_data_summary


def check(
    data: options.Data,
    holdout: Annotated[options.Holdout, typer.Option(help=options.HOLDOUT_HELP)] = options.Holdout.pairs,
    *,
    reading: options.Reading,
    bit_depth: options.BitDepth = None,
    as_json: options.Json = False,
) -> None:
    """Report a data set's counts, coverage and faults. It reads every photo."""
    import czsl

    result = czsl.check(data, holdout=holdout.value, bit_depth=bit_depth, **reading)
    print_result(result, print_data_check, as_json)
    raise typer.Exit(1 if result.faults else 0)


def split(
    data: options.Data,
    holdout: Annotated[options.Holdout, typer.Option(help=options.HOLDOUT_HELP)] = options.Holdout.pairs,
    seed: Annotated[int, typer.Option(help="Another seed gives another split.")] = 0,
    *,
    reading: options.Reading,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Split a data set into train, val and test, and save the split beside it, for train --holdout."""
    import czsl

    result = czsl.split(data, holdout=holdout.value, seed=seed, force=force, **reading)
    print_result(result, print_data_summary, as_json)
