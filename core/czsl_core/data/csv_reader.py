"""Reads a dataset from a CSV of labelled photos (`image,state,object`), or from a CSV of pairs (`state,object`)."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from czsl_core.data.csv_table import DELIMITERS, empty_cell_error, find_header, read_columns
from czsl_core.data.dataset import SPLITS, Listing, Photo, split_name
from czsl_core.data.label_checks import cell_fault, describe_similar_labels
from czsl_core.data.missing import MISSING_PHOTO_ADVICE, describe_missing
from czsl_core.errors import CzslError
from czsl_core.images.discovery import is_photo
from czsl_core.io.text import read_text
from czsl_core.log import log
from czsl_core.vocabulary import Descriptions, Vocabulary, label_key, pair_key

# How many paths are tried to see where they lie under an image root.
_SAMPLED_PATHS = 100
# With more rows than this, a sample tells whether the photos are there at all.
_MANY_ROWS = 20_000
# What Label Studio puts before the name of a file that is uploaded to it.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-(?=.)")


def read_csv(path: Path, image_root: str | None = None) -> Listing:
    """Read a CSV with the columns `image`, `state` and `object`, and optionally `split` and `group`.

    An image's path is absolute, or relative to the file. If `image_root` is given, the ends of the paths are looked for
    in that folder, which may also be relative to the file. A row that repeats another is read once.
    """
    folder = path.absolute().parent
    photos: dict[tuple[object, ...], Photo] = {}
    lines_without_split = []
    repeats = 0
    faults = []
    rows = list(read_columns(path, ("image", "state", "object"), optional=("split", "group")))
    images = [cells[0].replace("\\", "/") for _, cells in rows]
    locate = folder.joinpath if image_root is None else _under_root(images, folder / image_root)
    if len(images) > _MANY_ROWS and not any(locate(image).is_file() for image in _sample(images)):
        first = describe_missing(locate(images[0]))
        raise CzslError(f"{path}: a sample of its {len(images):,} photos found none. {first} {MISSING_PHOTO_ADVICE}")
    for (line, cells), image in zip(rows, images, strict=True):
        _, state, obj, split, group = cells
        if fault := cell_fault(f"{path}, line {line}", (state, obj)):
            faults.append(fault)
            continue
        if not split:
            lines_without_split.append(line)
        elif not split_name(split):
            raise CzslError(f"{path}, line {line}: the split is '{split}'. Use one of {', '.join(SPLITS)}.")
        photo = Photo(locate(image), (state, obj), split_name(split), group or None)
        key = (photo.path, pair_key(photo.pair), photo.split, label_key(group))
        if key in photos:
            repeats += 1
        else:
            photos[key] = photo
    if lines_without_split and any(photo.split for photo in photos.values()):
        raise CzslError(f"{path}, line {lines_without_split[0]}: the split is empty. Give every row a split, or none.")
    if not photos:
        raise CzslError(faults[0].message if faults else f"{path} lists no photos.")
    if repeats:
        log.info("%s: %d rows repeat others, and are read once", path, repeats)
    return Listing(path, tuple(photos.values()), faults=tuple(faults))


def read_pairs(path: Path) -> Listing:
    """Read a CSV of pairs, as a listing with no photos and with the pairs under `listed["test"]`.

    Its columns are `state` and `object`, and optionally `description`. A row with a description and only a state, or
    only an object, describes that word.
    """
    pairs = []
    descriptions = Descriptions()
    lines_describing_pairs = []
    for line, cells in read_columns(path, ("state", "object"), optional=("description",), may_be_empty=True):
        state, obj, description = cells
        word = state or obj
        if fault := cell_fault(f"{path}, line {line}", (state, obj)):
            raise CzslError(fault.message)
        if state and obj:
            pairs.append((state, obj))
            if description:
                lines_describing_pairs.append(line)
        elif word and description:
            described = descriptions.states if state else descriptions.objects
            first_description = described.setdefault(label_key(word), description)
            if first_description != description:
                raise CzslError(f"{path}, line {line} describes {word!r} again. Keep one description.")
        else:
            raise empty_cell_error(path, line, "object" if state else "state")
    if not pairs:
        raise CzslError(f"{path} lists no pairs.")
    if lines_describing_pairs:
        log.warning(
            "%s, line %d: the description of a whole pair is not used. "
            "To describe a state or an object, give it a row of its own, and leave the other cell empty.",
            path,
            lines_describing_pairs[0],
        )
    for message in describe_similar_labels(Vocabulary.of(pairs)):
        log.warning("%s: %s", path, message)
    return Listing(path, photos=(), listed={"test": pairs}, descriptions=descriptions)


def has_image_column(path: Path) -> bool:
    """Tell a CSV of photos from a CSV of pairs by its header, which must have a state and an object column."""
    header = find_header(path, read_text(path), ("state", "object"))
    return header.has("image")


def lists_only_pairs(path: Path) -> bool:
    """Tell whether some data is a CSV of pairs, and not a CSV of photos whose image column has an unknown name."""
    if not path.is_file() or has_image_column(path):
        return False
    cells = re.split(f"[{DELIMITERS}\n]", read_text(path))
    return not any(is_photo(cell.strip(' "')) for cell in cells)


def _sample(images: list[str]) -> list[str]:
    return images[:: len(images) // _SAMPLED_PATHS + 1]


def _under_root(images: list[str], root: Path) -> Callable[[str], Path]:
    """Work out how to find another machine's paths or URLs under a folder: by dropping some of their leading parts.

    All drop the same number, so that a missing photo is never taken for another of the same name.
    """
    sample = [_path_parts(image) for image in _sample(images)]

    def located(parts: tuple[str, ...], dropped: int) -> Path:
        path = root.joinpath(*(parts[dropped:] or parts[-1:]))
        is_renamed = parts[:2] == ("data", "upload") and not path.is_file()
        return path.with_name(_UPLOAD_PREFIX.sub("", path.name)) if is_renamed else path

    def count_found(dropped: int) -> int:
        return sum(located(parts, dropped).is_file() for parts in sample)

    best = max(range(max(map(len, sample), default=0) + 1), key=count_found)
    return lambda image: located(_path_parts(image), best)


def _path_parts(image: str) -> tuple[str, ...]:
    if "?d=" in image:  # Label Studio's local files
        image = unquote(image.partition("?d=")[2])
    elif "://" in image:
        image = unquote(image.partition("://")[2].partition("?")[0])
    return PurePosixPath(image.lstrip("/")).parts
