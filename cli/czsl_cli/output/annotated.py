"""Saves annotated copies of images, for `predict --save`."""

import io
import os
import re
from collections import Counter
from pathlib import Path

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.discovery import ANNOTATED_MARK, is_annotated
from czsl_core.io.files import write_atomically
from czsl_runtime import Answer, Frame
from czsl_runtime.media.annotate import annotate

_MAX_STEM_LENGTH = 60


def prepare_folder(folder: Path, inputs: list[str]) -> None:
    """Create the output folder and, if it is empty, mark it so that a search for photos skips it.

    One that contains the user's own files cannot be marked, so it is refused if it lies among the inputs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / ANNOTATED_MARK).touch()
        return
    if is_annotated(folder):
        return
    if any(folder.resolve().is_relative_to(os.path.realpath(name)) for name in inputs):
        raise CzslError(f"{folder} is among the inputs, so copies there would be read as photos. Save to a new folder.")


def save_annotated(folder: Path, frame: Frame, answers: list[Answer], copies: Counter[str]) -> Path | None:
    """Save an image as a JPEG with its predictions drawn on it. Return its path, or None if it could not be read.

    The file is named after its source, and numbered if that name is taken, so that no file is ever overwritten. This
    updates `copies`, the count of the numbers that each name has used. A failed write leaves no file.
    """
    if isinstance(frame.image, ImageError):
        return None
    jpeg = io.BytesIO()  # Pillow does not notice a short write to a file
    annotate(frame.image, answers).save(jpeg, "JPEG", quality=90)
    path = _claim_name(folder, _file_stem(frame), copies)
    try:
        write_atomically(path, jpeg.getvalue(), durable=False)
    except OSError as error:
        path.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from error
    return path


def _claim_name(folder: Path, stem: str, copies: Counter[str]) -> Path:
    """Create an empty file under the first name that is free."""
    while True:
        copies[stem] += 1
        number = copies[stem]
        path = folder / (f"{stem}.jpg" if number == 1 else f"{stem}-{number}.jpg")
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        if number == 1:  # an endless camera gives each name once, and must not fill the counter
            del copies[stem]
        return path


def _file_stem(frame: Frame) -> str:
    safe_name = re.sub(r"[^\w.-]+", "_", Path(frame.source).stem).lstrip(".")
    stem = safe_name[:_MAX_STEM_LENGTH] or "image"
    return stem if frame.index is None else f"{stem}-{frame.index:06}"
