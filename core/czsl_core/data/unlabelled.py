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
    """Tell whether DATA is a plain folder of photos, which no reader of labelled data accepts.

    Args:
        path: A data set's file or folder.

    Returns:
        Whether photos lie directly in it, with no file that labels them.
    """
    if not path.is_dir() or any((path / name).exists() for name in (*METADATA_NAMES, PAIR_LISTS)):
        return False
    return any(is_photo(file.name) for file in path.iterdir())


def held_out_photos(photos: Sequence[Path], required: bool) -> list[Path]:
    """Set about a fifth of the photos aside. Their contents decide, so another machine sets aside the same ones.

    Args:
        photos: Unlabelled photos.
        required: Whether there are no others to judge a model on.

    Returns:
        At most 500 of them, and any copies of those.

    Raises:
        CzslError: If some are required, and there are too few to set any aside.
    """
    checksums = {photo: int(photo_checksum(photo), 16) for photo in photos}
    eligible = sorted({checksum for checksum in checksums.values() if checksum % _HOLD_OUT_ONE_IN == 0})
    chosen = set(eligible[:_MAX_HELD_OUT])
    if required and not chosen:
        raise CzslError(f"{len(photos)} photos are too few to measure agreement on. Give a few hundred.")
    return [photo for photo in photos if checksums[photo] in chosen]
