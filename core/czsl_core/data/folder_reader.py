"""Reads photos in folders named `state_object` or `state/object`, optionally under train, val and test folders."""

import re
from collections.abc import Iterator
from pathlib import Path

from czsl_core.data.dataset import Listing, Photo, split_name
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos, is_hidden, is_photo, warn_of_skipped_files
from czsl_core.log import log
from czsl_core.types import NamedPair

_LAYOUT_ADVICE = "Put each photo in a folder named state_object, or in state/object."
_WORD_SEPARATOR = re.compile(r"[_\s]+")


def read_folders(root: Path, object_first: bool = False) -> Listing:
    """Read a dataset whose labels are the names of its folders."""
    photos: list[Photo] = []
    empty_folders = []
    last_nested = None
    has_flat_folders = False
    for split_folder, split in _split_folders(root).items():
        for folder, is_nested in _label_folders(split_folder):
            paths = _photos_directly_in(folder)
            if not paths:
                empty_folders.append(folder)
                continue
            if is_nested:
                pair = (folder.parent.name, folder.name)
            else:
                pair = _parse_folder_name(folder)
                has_flat_folders = True
            if object_first:
                pair = (pair[1], pair[0])
            if is_nested:
                last_nested = (folder, *pair)
            photos.extend(Photo(path, pair, split) for path in paths)
    if not photos:
        raise CzslError(f"{root} holds no photos. {_LAYOUT_ADVICE}")
    if last_nested and has_flat_folders:  # its subfolders may be days or items, and not objects
        log.warning("Only some folders are nested. %s is read as the state '%s' and the object '%s'.", *last_nested)
    warn_of_skipped_files(root)
    return Listing(root, tuple(photos), empty_folders=tuple(empty_folders))


def _split_folders(root: Path) -> dict[Path, str | None]:
    """Map each split's folder to its split. If there are none, map the root to None."""
    splits = {folder: split_name(folder.name) for folder in _subfolders(root.absolute())}
    split_like = [folder.name.casefold() for folder, split in splits.items() if split]
    others = [folder for folder, split in splits.items() if not split]
    is_state_called_valid = split_like == ["valid"] and any(map(find_photos, others))
    if not split_like or is_state_called_valid:
        return {root.absolute(): None}
    _refuse_unlabelled_photos(root)
    for folder, split in splits.items():
        if not split and find_photos(folder):
            raise CzslError(f"{folder} is beside the split folders. Move it into train, val or test.")
    return {folder: split for folder, split in splits.items() if split}


def _label_folders(parent: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each pair's folder, and whether it is nested as `state/object`."""
    _refuse_unlabelled_photos(parent)
    for outer in _subfolders(parent):
        inner_folders = _subfolders(outer)
        if any(find_photos(inner) for inner in inner_folders):
            _refuse_unlabelled_photos(outer)
            for inner in inner_folders:
                yield inner, True
        else:
            yield outer, False


def _photos_directly_in(folder: Path) -> list[Path]:
    """List a label folder's photos, and refuse any in its subfolders."""
    paths = find_photos(folder)
    for path in paths:
        if path.parent != folder:
            raise CzslError(f"{path} is nested too deep. {_LAYOUT_ADVICE}")
    return paths


def _parse_folder_name(folder: Path) -> NamedPair:
    """Split a name at its double underscore, or between its only two words."""
    name = folder.name.strip()
    parts = name.split("__") if "__" in name else _WORD_SEPARATOR.split(name)
    parts = [part.strip("_ ") for part in parts]
    if len(parts) == 2 and all(parts):
        return parts[0], parts[1]

    words = [word for word in _WORD_SEPARATOR.split(name) if word]
    if len(words) < 3:
        raise CzslError(f"The name of {folder} is not a state and an object. {_LAYOUT_ADVICE}")
    middle = len(words) // 2  # only a guess, for the example in the message
    state = "_".join(words[:middle])
    obj = "_".join(words[middle:])
    raise CzslError(
        f"The name of {folder} does not say where the state ends. Mark that with two underscores, "
        f"as in {state}__{obj}, or nest the folders, as in {state}/{obj}."
    )


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())


def _refuse_unlabelled_photos(folder: Path) -> None:
    unlabelled = sorted(path for path in folder.iterdir() if is_photo(path.name) and path.is_file())
    if unlabelled:
        raise CzslError(f"{unlabelled[0]} is in no pair's folder. {_LAYOUT_ADVICE}")
