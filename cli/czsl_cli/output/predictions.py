"""Prints each result of `predict` as text, JSON or CSV. Each is flushed, since a reader may be waiting."""

import csv
import io
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from czsl_cli.output import print_json
from czsl_core.errors import ImageError
from czsl_core.formatting import escape_formula, percent, printable
from czsl_runtime import Answer, Frame

# Takes a frame, its answer or the error that it gave, and the path of its annotated copy if one was saved.
Printer = Callable[[Frame, Answer | ImageError, Path | None], None]

_BOX_COLUMNS = ("left", "top", "right", "bottom")
_CSV_COLUMNS = (
    "image",
    "frame",
    "seconds",
    "dropped",
    "rank",
    "state",
    "object",
    "confidence",
    "unsure",
    "score",
    "seen",
    "likeliest_state",
    "state_confidence",
    "likeliest_object",
    "object_confidence",
    "saved",
    "error",
    "track",
    *_BOX_COLUMNS,
    "model",
)


def start_printing(as_csv: bool, as_json: bool) -> Printer:
    """Print the format's header if it has one, and return the function to call with each result.

    CSV has a row for each predicted pair, and JSON a line for each image. With neither flag, the output is for people.
    """
    if as_csv:
        return _CsvPrinter()
    return _print_json_line if as_json else _print_text


def _print_text(frame: Frame, result: Answer | ImageError, saved: Path | None) -> None:
    if isinstance(result, ImageError):
        print(f"Error: {printable(str(result))}", file=sys.stderr)
        return
    lines = [_heading(frame, result)]
    for pair in result:
        value = f"{pair.score:8.3f}" if pair.confidence is None else f"{pair.confidence:6.1%}"
        mark = "" if pair.seen else "  (unseen)"
        lines.append(f"  {value}  {pair.state} {pair.object}{mark}")
    print("\n".join(map(printable, lines)), flush=True)


def _heading(frame: Frame, answer: Answer) -> str:
    heading = frame.source
    if frame.index is not None:
        heading += f", frame {frame.index}"
    if frame.seconds is not None:
        heading += f" at {frame.seconds:.2f} s"
    if answer.track is not None:
        heading += f", object {answer.track}"
    if answer.box:
        heading += f", box {','.join(map(str, answer.box))}"
    notes = ["unsure"] if answer.unsure else []
    # The likeliest state and object may not be the top pair's, which would read as a contradiction.
    for kind, name, probabilities in zip(
        ("state", "object"), answer.pair, (answer.states, answer.objects), strict=True
    ):
        if probabilities:
            notes.append(f"{kind} {name} {percent(probabilities[name], 0)}%")
    return f"{heading}: {', '.join(notes)}" if notes else heading


def _print_json_line(frame: Frame, result: Answer | ImageError, saved: Path | None) -> None:
    fields = _frame_fields(frame, saved)
    if isinstance(result, ImageError):
        print_json({**fields, "error": str(result)})
    else:
        print_json({**fields, **result.to_dict()})


class _CsvPrinter:
    """Prints the header when it is created, and then a row for each predicted pair or unreadable image."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        self._writer = csv.DictWriter(sys.stdout, _CSV_COLUMNS)
        self._writer.writeheader()

    def __call__(self, frame: Frame, result: Answer | ImageError, saved: Path | None) -> None:
        shared = _frame_fields(frame, saved)
        if isinstance(result, ImageError):
            self._write_row({**shared, "error": str(result)})
        else:
            shared |= {"unsure": result.unsure, "track": result.track, "model": result.model}
            shared |= zip(_BOX_COLUMNS, result.box or (), strict=False)
            for kind, marginal in _marginals(result).items():
                shared[f"likeliest_{kind}"] = marginal.name
                shared[f"{kind}_confidence"] = marginal.confidence
            for rank, pair in enumerate(result, start=1):
                self._write_row({**shared, "rank": rank, **asdict(pair)})
        sys.stdout.flush()

    def _write_row(self, row: dict[str, Any]) -> None:
        self._writer.writerow({column: _csv_cell(value) for column, value in row.items()})


def _frame_fields(frame: Frame, saved: Path | None) -> dict[str, Any]:
    """Collect the fields that say which image a result is for, leaving out those that do not apply."""
    fields = {
        "image": frame.source,
        "frame": frame.index,
        "seconds": frame.seconds,
        "dropped": frame.dropped,
        "saved": None if saved is None else str(saved),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _marginals(answer: Answer) -> dict[str, Any]:
    """Return the most likely state and the most likely object, each taken on its own."""
    return {"state": answer.state, "object": answer.object}


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 6)
    return value
