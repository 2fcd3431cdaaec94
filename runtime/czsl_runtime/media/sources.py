"""From what a user names to frames: files, folders, globs, a list on standard input, videos and cameras."""

import codecs
import glob
import itertools
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.discovery import find_photos, is_annotated, is_hidden, is_photo
from czsl_core.log import log
from czsl_runtime.media.video import Frame, is_live, is_video, live_frames, load_opencv, video_frames, without_secrets

_STDIN = "-"
_READ_BYTES = 1 << 16


def check_sources(names: Sequence[str], every: int) -> None:
    """Fail before any work is done."""
    if every < 1:
        raise CzslError(f"every must be at least 1, not {every}.")
    if any(map(is_live, names[:-1])):
        raise CzslError("A camera never ends, so nothing can follow it. Give each its own command or thread.")
    if _STDIN in names and sys.stdin is None:
        raise CzslError("Standard input is closed, so - has no list to read.")
    if every > 1 and any(map(is_live, names)):
        raise CzslError("--every is for video files. A camera already drops the frames that there is no time for.")
    if any(is_live(name) or is_video(name) for name in names):
        load_opencv()


def bursts(names: Sequence[str], every: int) -> Generator[Iterable[Frame], None, None]:
    """Runs of frames that are at hand. Each is answered before the next is asked for, which may take any time."""
    for waits, group in itertools.groupby(names, lambda name: name == _STDIN or is_live(name)):
        if not waits:
            yield (frame for name in group for frame in _expanded(name, every))
            continue
        for name in group:
            if name == _STDIN:
                yield from ((frame for line in lines for frame in _file(line, every)) for lines in _listed())
            else:
                yield from ([frame] for frame in live_frames(name))


def _expanded(name: str, every: int) -> Iterator[Frame]:
    if os.path.isdir(name):  # noqa: PTH112 (Path raises for a name that is too long, and takes "" for ".")
        files, problem = _in_folder(name), "holds no photos"
    elif os.path.lexists(name) or not re.search(r"[*?[]", name):
        files, problem = [name], ""
    else:
        matches = sorted(glob.glob(os.path.expanduser(name), recursive=True))  # noqa: PTH111, PTH207
        files, problem = list(dict.fromkeys(itertools.chain(*map(_matched, matches)))), "matches no photos or videos"
    if not files:
        yield Frame(name, ImageError(f"{name} {problem}."))
    for file in files:
        yield from _file(file, every)


def _matched(match: str) -> list[str]:
    path = Path(match)
    if is_annotated(path) or is_annotated(path.parent):
        return []
    if path.is_dir():
        return _in_folder(match)
    return [str(path)] if is_photo(path.name) or (is_video(match) and not is_hidden(path.name)) else []


def _in_folder(name: str) -> list[str]:
    """Spelt from the folder as it was given."""
    folder = Path(name)
    return [str(folder / path.relative_to(folder.absolute())) for path in find_photos(folder)]


def _file(name: str, every: int) -> Iterable[Frame]:
    if is_live(name):
        shown = without_secrets(name)
        return [Frame(shown, ImageError(f"{shown} is a camera, and a list holds only files. Give it as an input."))]
    return video_frames(name, every) if is_video(name) else [Frame(name, name)]


def _listed() -> Iterator[list[str]]:
    """The lines of standard input as they arrive, so that a program that writes one gets its answer."""
    unfinished, is_empty = b"", True
    while data := sys.stdin.buffer.read1(_READ_BYTES):  # type: ignore[union-attr]
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\xff\xd8", b"\x89PNG")):
            raise CzslError("Standard input must list the names of files, one to a line, in UTF-8.")
        *lines, unfinished = re.split(rb"[\r\n\0]", unfinished + data)
        is_empty = is_empty and not data.strip()
        yield _names(lines)
    if is_empty:
        log.warning("Standard input listed no files.")
    yield _names([unfinished])


def _names(lines: list[bytes]) -> list[str]:
    names = (os.fsdecode(line.removeprefix(codecs.BOM_UTF8)) for line in lines)
    return [name if os.path.lexists(name) else name.strip().strip('"') for name in names if name.strip()]
