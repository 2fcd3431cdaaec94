"""Saves unsure images for a person to label. They wait in `unsorted`, which no dataset reader takes for a label."""

import contextlib
import hashlib
import io
import itertools
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

from czsl_core.errors import CzslError, ImageError
from czsl_core.images.decoding import decode
from czsl_core.images.pixels import FULL_DEPTH
from czsl_core.io.files import write_atomically
from czsl_core.log import log
from czsl_core.options import ReadOptions
from czsl_core.types import NamedPair
from czsl_runtime.media.video import Frame
from czsl_runtime.results import Answer

UNSORTED = "unsorted"
LABEL_STUDIO = "czsl-label-studio.xml"
# With more pairs than this, only those that are guessed get a folder.
_MAX_FOLDERS = 100
_MAX_GUESS_LENGTH = 50
# A name that every file system takes, and that the folder reader gives back unchanged.
_FOLDER_WORD = re.compile(r'(?![_.@])(?!.*__)[^<>:"/\\|?*]{1,50}(?<![_.])')
_RECOUNT_SECONDS = 60
# Of a video's frames, which nearly repeat each other, one in this time is kept.
_FRAME_SECONDS = 1


class Collector:
    """Fills a folder until all that is in it takes `megabytes`. It never deletes or replaces a file."""

    def __init__(
        self, folder: Path, megabytes: float, inputs: Sequence[str] = (), bit_depth: int | None = None
    ) -> None:
        if any(folder.resolve().is_relative_to(os.path.realpath(name)) for name in inputs):
            raise CzslError(f"{folder} is among the inputs, so its images would be collected again. Choose another.")
        is_ours = (folder / UNSORTED).is_dir() or (folder / LABEL_STUDIO).exists()
        if folder.is_dir() and not is_ours and any(folder.iterdir()):
            raise CzslError(f"{folder} holds other files. Give --collect a new folder, or one that it made.")
        (folder / UNSORTED).mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._limit = megabytes * 1e6
        self._bit_depth = bit_depth
        self._is_laid_out = False
        self._problem = ""
        self._last_frame = ("", -math.inf)
        self._count_files()

    def add(self, frame: Frame, answers: Sequence[Answer]) -> None:
        """Save the image or the crop of each of a frame's answers that is unsure. A failure is logged once."""
        unsure = [answer for answer in answers if answer.unsure]
        if not unsure or isinstance(frame.image, ImageError) or self._repeats(frame, unsure[0]):
            return
        if time.monotonic() > self._counted_at + _RECOUNT_SECONDS:  # a person may have taken some away
            self._count_files()
        if self._is_full:
            return
        image = decode(frame.image, bit_depth=self._bit_depth or FULL_DEPTH)
        for answer in unsure:
            jpeg = io.BytesIO()
            (image.crop(answer.box) if answer.box else image).save(jpeg, "JPEG", quality=95, subsampling=0)
            try:
                self._save(jpeg.getvalue(), answer)
            except OSError as error:
                self._warn(f"{self._folder} cannot be written ({error.strerror}), so unsure images are not collected.")

    def _repeats(self, frame: Frame, answer: Answer) -> bool:
        if frame.seconds is None or answer.track is not None:
            return False
        source, seconds = self._last_frame
        if source == frame.source and 0 <= frame.seconds - seconds < _FRAME_SECONDS:
            return True
        self._last_frame = (frame.source, frame.seconds)
        return False

    def _save(self, jpeg: bytes, answer: Answer) -> None:
        digest = hashlib.sha256(jpeg).hexdigest()[:16]
        if digest in self._digests:
            return
        pair = answer.pair
        if not self._is_laid_out:
            self._lay_out(list(answer.states or [pair[0]]), list(answer.objects or [pair[1]]))
        if self._bytes + len(jpeg) > self._limit:
            self._is_full = True
            self._warn(f"{self._folder} is full, so no more is collected. Move it away, or raise --collect-mb.")
            return
        self._make_folders([pair])
        # The guess comes first, so that a file manager sorts like with like.
        guess = re.sub(r"[^\w-]+", "_", "-".join(pair)).strip("-")[:_MAX_GUESS_LENGTH]
        write_atomically(self._folder / UNSORTED / f"{guess}-{digest}.jpg", jpeg, durable=False)
        self._digests.add(digest)
        self._bytes += len(jpeg)
        self._problem = ""

    def _lay_out(self, states: list[str], objects: list[str]) -> None:
        """Make the folders to move files to, and a labelling interface whose CSV export `train` reads."""
        if len(states) * len(objects) <= _MAX_FOLDERS:
            self._make_folders(itertools.product(states, objects))
        ReadOptions(object_first=False).save(self._folder)
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image")
        for kind, names in (("state", states), ("object", objects)):
            choices = ElementTree.SubElement(view, "Choices", name=kind, toName="image", required="true")
            choices.extend([ElementTree.Element("Choice", value=name) for name in names])
        ElementTree.indent(view)
        if not (self._folder / LABEL_STUDIO).exists():
            write_atomically(self._folder / LABEL_STUDIO, ElementTree.tostring(view, encoding="utf-8"))
        self._is_laid_out = True
        self._count_files()

    def _make_folders(self, pairs: Iterable[NamedPair]) -> None:
        for pair in pairs:
            if all(_FOLDER_WORD.fullmatch(word) for word in pair):
                (self._folder / "__".join(pair)).mkdir(parents=True, exist_ok=True)

    def _count_files(self) -> None:
        self._digests = set()
        self._bytes = 0
        for parent, _, names in os.walk(self._folder):
            for path in (Path(parent, name) for name in names):
                self._digests.add(path.stem.rpartition("-")[2])
                with contextlib.suppress(OSError):  # it may have just been moved
                    self._bytes += path.stat().st_size
        self._is_full = False
        self._counted_at = time.monotonic()

    def _warn(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem
