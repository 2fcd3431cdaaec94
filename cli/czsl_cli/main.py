"""Registers the commands, and turns errors into one message and an exit status."""

import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable

import typer

from czsl_cli.commands import data, diagnose, evaluate, export, optimize, predict, speed, train
from czsl_cli.flag_groups import expanded
from czsl_core.errors import CheckFailed, CzslError, is_out_of_memory
from czsl_core.formatting import printable
from czsl_core.log import is_main_process, log

app = typer.Typer(
    help="Train compositional zero-shot models, which recognise unseen state-object pairs, and export them to ONNX "
    "and TensorRT.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS_BY_TASK: dict[str, list[Callable[..., None]]] = {
    "From photos to predictions": [train.demo, data.check, train.train, export.export, predict.predict],
    "Measuring accuracy": [evaluate.evaluate, evaluate.report, data.split, train.reproduce],
    "Making it fast": [optimize.optimize, optimize.pick, train.distill, speed.bench, speed.compare],
    "Deploying": [predict.serve, diagnose.doctor, export.build, diagnose.verify, export.relabel, diagnose.inspect],
}
for task, commands in _COMMANDS_BY_TASK.items():
    for command in commands:
        app.command(rich_help_panel=task)(expanded(command))


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit with 0 for success, 1 for a failed check or 2 for a usage or input error.

    `arguments` leaves out the program's name, and defaults to the process's own.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow warns below our documented limit
    _configure_logging()
    try:
        app(arguments, prog_name="czsl-export")
    except Exception as error:
        message = _error_message(error)
        if message is None:
            raise
        if log.isEnabledFor(logging.DEBUG):
            traceback.print_exception(error)
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailed) else 2)


class _StderrHandler(logging.Handler):
    """Prints to standard error, which it looks up each time because a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _configure_logging() -> None:
    log.handlers = [_StderrHandler()]
    log.propagate = False
    if os.environ.get("CZSL_DEBUG"):
        log.setLevel(logging.DEBUG)
    elif is_main_process():
        log.setLevel(logging.INFO)
    else:
        log.setLevel(logging.ERROR)


def _error_message(error: Exception) -> str | None:
    """Word an error that the user can mend. Any other is a bug, and gets None."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, (CzslError, OSError)):
        return str(error)
    if is_out_of_memory(error):
        return "Memory ran out. Lower the batch size or the image size."
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # from pathlib, before Python 3.13
        return f"{error}."
    return None
