"""Each answer of predict as text, JSON, CSV or a picture. Each is flushed, since a reader may be waiting."""

import contextlib
import csv
import io
import itertools
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from czsl_cli.output import print_json
from czsl_core.errors import CzslError, ImageError
from czsl_core.formatting import escape_formula, percent
from czsl_core.images.discovery import ANNOTATED_MARK, is_annotated
from czsl_runtime import Answer, Frame
from czsl_runtime.media.annotate import annotate

_COLUMNS = (
    *("image", "frame", "seconds", "dropped", "rank", "state", "object", "confidence", "unsure", "score", "seen"),
    *("likeliest_state", "state_confidence", "likeliest_object", "object_confidence", "saved", "error"),
)


def print_text(frame: Frame, result: Answer | ImageError, saved: Path | None) -> None:
    if isinstance(result, ImageError):
        print(f"Error: {result}", file=sys.stderr)
        return
    title = frame.source + ("" if frame.index is None else f", frame {frame.index}")
    title += "" if frame.seconds is None else f" at {frame.seconds:.2f} s"
    notes = ["unsure"] if result.unsure else []
    if result[0].confidence is not None:
        notes += [f"{kind} {x.name} {percent(x.confidence, 0)}%" for kind, x in _alone(result).items()]
    lines = [f"{title}: {', '.join(notes)}" if notes else title]
    for pair in result:
        figure = f"{pair.score:8.3f}" if pair.confidence is None else f"{pair.confidence:6.1%}"
        lines.append(f"  {figure}  {pair.state} {pair.object}{'' if pair.seen else '  (unseen)'}")
    print("\n".join(lines), flush=True)


def print_json_line(frame: Frame, result: Answer | ImageError, saved: Path | None) -> None:
    if isinstance(result, ImageError):
        print_json({**_origin(frame, saved), "error": str(result)})
    else:
        print_json({**_origin(frame, saved), "predictions": result, **_alone(result), "unsure": result.unsure})


class CsvPrinter:
    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        self._writer = csv.DictWriter(sys.stdout, _COLUMNS)
        self._writer.writeheader()

    def __call__(self, frame: Frame, result: Answer | ImageError, saved: Path | None) -> None:
        shared = _origin(frame, saved)
        if isinstance(result, ImageError):
            rows: list[dict[str, Any]] = [{"error": str(result)}]
        else:
            rows = [{"rank": rank, **asdict(pair), "unsure": result.unsure} for rank, pair in enumerate(result, 1)]
            for kind, alone in _alone(result).items():
                shared |= {f"likeliest_{kind}": alone.name, f"{kind}_confidence": alone.confidence}
        self._writer.writerows({key: _cell(value) for key, value in (shared | row).items()} for row in rows)
        sys.stdout.flush()


def prepare_folder(folder: Path, inputs: list[str]) -> None:
    """Mark an empty folder, so that a search for photos passes over it. One with the user's files cannot be marked."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / ANNOTATED_MARK).touch()
    elif not is_annotated(folder) and any(folder.resolve().is_relative_to(os.path.realpath(name)) for name in inputs):
        raise CzslError(
            f"{folder} is among the inputs, so copies there would be taken for photos. Save to a new folder."
        )


def save_annotated(folder: Path, frame: Frame, result: Answer | ImageError) -> Path | None:
    """Under the source's name, numbered if that is taken, so that no file is ever replaced."""
    if isinstance(result, ImageError) or isinstance(frame.image, ImageError):
        return None
    stem = re.sub(r"[^\w.-]+", "_", Path(frame.source).stem).lstrip(".")[:60] or "image"
    stem += "" if frame.index is None else f"-{frame.index:06}"
    picture = annotate(frame.image, result)
    for path in (folder / f"{stem}{f'-{n}' if n > 1 else ''}.jpg" for n in itertools.count(1)):
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            picture.save(file, "JPEG", quality=90)
            break
    return path


def _origin(frame: Frame, saved: Path | None) -> dict[str, Any]:
    fields = {"image": frame.source, "frame": frame.index, "seconds": frame.seconds, "dropped": frame.dropped}
    return {key: value for key, value in {**fields, "saved": saved and str(saved)}.items() if value is not None}


def _alone(answer: Answer) -> dict[str, Any]:
    return {"state": answer.state, "object": answer.object}


def _cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return str(value).lower() if isinstance(value, bool) else round(value, 6) if isinstance(value, float) else value
