"""Registers the commands, and turns errors into one message and an exit status."""

import io
import logging
import os
import sys
import traceback
import warnings

import typer

from czsl_cli.commands import data, evaluate, export, optimize, predict, train
from czsl_core.errors import CheckFailed, CzslError
from czsl_core.log import is_main_process, log

app = typer.Typer(
    help="From photos labelled with a state and an object to a fast, verified engine that names unseen pairs too.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    train.demo,
    data.check,
    data.split,
    train.train,
    train.reproduce,
    evaluate.evaluate,
    export.export,
    optimize.optimize,
    optimize.pick,
    train.distill,
    export.relabel,
    export.build,
    predict.predict,
    evaluate.report,
    evaluate.verify,
    evaluate.bench,
    optimize.compare,
    evaluate.inspect,
    evaluate.doctor,
    evaluate.gpu_check,
):
    app.command()(command)


class _Console(logging.Handler):
    """Looks standard error up each time, because a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's, under the limit that we state
    log.handlers, log.propagate = [_Console()], False
    log.setLevel(
        logging.DEBUG if os.environ.get("CZSL_DEBUG") else logging.INFO if is_main_process() else logging.ERROR
    )
    try:
        app(arguments, prog_name="czsl-export")
    except (CzslError, OSError) as error:
        log.debug("".join(traceback.format_exception(error)))
        print(f"Error: {_message(error)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailed) else 2)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)
