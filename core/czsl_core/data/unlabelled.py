"""Photos without labels: recognises a folder of them, and sets some aside to judge a model on."""

from collections.abc import Sequence
from pathlib import Path

from czsl_core.data.benchmark_reader import PAIR_LISTS
from czsl_core.data.metadata_reader import METADATA_NAMES
from czsl_core.errors import CzslError
from czsl_core.images.checksum import photo_checksum
from czsl_core.images.discovery import is_photo

_HOLD_OUT_ONE_IN = 5
_MAX_HELD_OUT = 500


def is_unlabelled_folder(path: Path) -> bool:
    """Tell whether photos lie directly in a folder with no file that labels them, which no dataset reader accepts."""
    if not path.is_dir() or any((path / name).exists() for name in (*METADATA_NAMES, PAIR_LISTS)):
        return False
    return any(is_photo(file.name) for file in path.iterdir())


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
