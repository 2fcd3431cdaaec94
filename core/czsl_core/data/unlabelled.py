"""Photos without labels: finds them, and sets some aside to judge a model on."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from czsl_core.data.benchmark_reader import PAIR_LISTS
from czsl_core.data.dataset import Dataset
from czsl_core.data.metadata_reader import METADATA_NAMES
from czsl_core.errors import CzslError
from czsl_core.images.checksum import photo_checksum
from czsl_core.images.discovery import find_photos, is_photo
from czsl_core.images.known_photos import KnownPhotos
from czsl_core.types import StrPath

_HOLD_OUT_ONE_IN = 5
_MAX_HELD_OUT = 500


def is_unlabelled_folder(path: Path) -> bool:
    """Tell whether photos lie directly in a folder with no file that labels them, which no dataset reader accepts."""
    if not path.is_dir() or any((path / name).exists() for name in (*METADATA_NAMES, PAIR_LISTS)):
        return False
    return any(is_photo(file.name) for file in path.iterdir())


def find_unlabelled_photos(folders: Sequence[StrPath], dataset: Dataset | None) -> list[Path]:
    """List the photos in `folders` but for the data set's and their copies, so that no held-out photo is trained on."""
    splits = dataset.splits.values() if dataset and folders else ()
    labelled = KnownPhotos.of([path for split in splits for path in split.paths if path.is_file()])
    photos = []
    for folder in folders:
        found = find_photos(Path(folder))
        found = list(itertools.compress(found, ~np.isin(labelled.identify(found), labelled.checksums)))
        if not found:
            raise CzslError(f"{folder} holds no images besides the data set's. Give --unlabelled a folder of others.")
        photos.extend(found)
    return photos


def fingerprint(source: str, photos: Sequence[Path]) -> str:
    """Identify a run or a data set together with the unlabelled photos that are added to it."""
    return hashlib.sha256(repr((source, [path.name for path in photos])).encode()).hexdigest()


def held_out_photos(photos: Sequence[Path], required: bool) -> list[Path]:
    """Set about a fifth of the photos aside: at most 500, and any copies of those.

    Their contents decide, so another machine sets aside the same ones. If `required`, setting none aside is an error.
    """
    checksums = {photo: int(photo_checksum(photo), 16) for photo in photos}
    eligible = sorted({checksum for checksum in checksums.values() if checksum % _HOLD_OUT_ONE_IN == 0})
    chosen = set(eligible[:_MAX_HELD_OUT])
    if required and not chosen:
        raise CzslError(f"{len(photos)} photos are too few to measure agreement on. Give a few hundred.")
    return [photo for photo in photos if checksums[photo] in chosen]
