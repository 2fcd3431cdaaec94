"""Expands the inputs that a user names into frames: files, folders, globs, standard input, videos and cameras."""

import codecs
import contextlib
import glob
import itertools
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from pathlib import Path

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.discovery import find_photos, is_annotated, is_hidden, is_photo, warn_of_skipped_files
from czsl_core.log import log
from czsl_runtime.media.camera import camera_frames, is_camera, redact_credentials
from czsl_runtime.media.video import Frame, is_video, video_frames

FrameGroups = Generator[Iterable[Frame], None, None]

_STDIN = "-"
_READ_BYTES = 1 << 16
# How UTF-16 text, a JPEG and a PNG start.
_NOT_A_LIST = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\xff\xd8", b"\x89PNG")


def check_sources(names: Sequence[str], every: int) -> None:
    """Check, before any work is done, that sources can be read in this order, using one in `every` video frames."""
    if every < 1:
        raise CzslError(f"every must be at least 1, not {every}.")
    if any(map(is_camera, names[:-1])):
        raise CzslError("A camera never ends, so nothing can follow it. Give each its own command or thread.")
    if _STDIN in names and sys.stdin is None:
        raise CzslError("Standard input is closed, so - has no list to read.")
    if every > 1 and any(map(is_camera, names)):
        raise CzslError("--every is for video files. A camera already drops the frames that arrive during inference.")


def frame_groups(names: Sequence[str], every: int) -> FrameGroups:
    """Read sources that have passed `check_sources` as lazy groups of frames that are available without waiting.

    The next group may take any time to arrive, so the caller should finish each one before it asks for another. A
    source that cannot be read gives a frame that holds the error, but a camera that cannot be opened raises, as does
    standard input that is not a list of names.
    """
    for may_block, group in itertools.groupby(names, lambda name: name == _STDIN or is_camera(name)):
        if not may_block:
            yield (frame for name in group for frame in _expand(name, every))
            continue
        for name in group:
            if name == _STDIN:
                for files in _read_stdin():
                    yield (frame for file in files for frame in _file_frames(file, every))
            else:
                for frame in camera_frames(name):
                    yield [frame]


def limited(groups: FrameGroups, limit: int | None) -> FrameGroups:
    """End after `limit` frames, if that is given, and wait for no further one."""
    taken = 0

    def counted(frames: Iterable[Frame]) -> Iterator[Frame]:
        nonlocal taken
        for frame in itertools.islice(frames, None if limit is None else max(limit - taken, 0)):
            taken += 1
            yield frame

    with contextlib.closing(groups):
        for frames in groups:
            yield list(counted(frames)) if isinstance(frames, Sized) else counted(frames)
            if limit is not None and taken >= limit:
                return


def _expand(name: str, every: int) -> Iterator[Frame]:
    """Yield the frames of a folder, a file or a glob pattern."""
    if os.path.isdir(name):  # noqa: PTH112 (Path raises for a name that is too long, and takes "" for ".")
        files = _photos_in(name)
        if not files:
            yield Frame(name, ImageError(f"{name} holds no photos."))
    elif os.path.lexists(name) or not re.search(r"[*?[]", name):
        files = [name]
    else:
        files = _glob_files(name)
        if not files:
            yield Frame(name, ImageError(f"{name} matches no photos or videos."))
    for file in files:
        yield from _file_frames(file, every)


def _glob_files(pattern: str) -> list[str]:
    """List the photos and videos that a pattern matches, and the photos in the folders that it matches, each once."""
    matches = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    files = []
    for match in sorted(matches):
        path = Path(match)
        if is_annotated(path) or is_annotated(path.parent):
            continue
        if path.is_dir():
            files.extend(_photos_in(match))
        elif is_photo(path.name) or (is_video(match) and not is_hidden(path.name)):
            files.append(str(path))
    return list(dict.fromkeys(files))


def _photos_in(name: str) -> list[str]:
    """List a folder's photos, with paths that start with the folder as the user wrote it."""
    folder = Path(name)
    warn_of_skipped_files(folder)
    return [str(folder / path.relative_to(folder.absolute())) for path in find_photos(folder)]


def _file_frames(name: str, every: int) -> Iterable[Frame]:
    if is_camera(name):
        shown = redact_credentials(name)
        return [Frame(shown, ImageError(f"{shown} is a camera, and a list holds only files. Give it as an input."))]
    if is_video(name):
        return video_frames(name, every)
    return [Frame(source=name, image=name)]


def _read_stdin() -> Iterator[list[str]]:
    """Yield the file names on standard input as they arrive, so that a program that writes one gets its answer."""
    unfinished_line = b""
    is_empty = True
    while data := sys.stdin.buffer.read1(_READ_BYTES):  # type: ignore[union-attr]
        if data.startswith(_NOT_A_LIST):
            raise CzslError("Standard input must list the names of files, one to a line, in UTF-8.")
        *lines, unfinished_line = re.split(rb"[\r\n\0]", unfinished_line + data)
        if data.strip():
            is_empty = False
        yield _file_names(lines)
    if is_empty:
        log.warning("Standard input listed no files.")
    yield _file_names([unfinished_line])


def _file_names(lines: list[bytes]) -> list[str]:
    names = []
    for line in lines:
        name = os.fsdecode(line.removeprefix(codecs.BOM_UTF8))
        if not name.strip():
            continue
        if not os.path.lexists(name):  # spaces and quotes may be part of a real name
            name = name.strip().strip('"')
        names.append(name)
    return names
