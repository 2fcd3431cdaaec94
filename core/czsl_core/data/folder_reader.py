"""Photos in folders named `state_object` or `state/object`, with or without train, val and test above them."""

import re
from pathlib import Path

from czsl_core.data.dataset import Listing, Photo, split_name
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos, is_hidden, is_photo
from czsl_core.log import log
from czsl_core.types import NamedPair

_LAYOUTS = "Put each photo in a folder named state_object, or in state/object."


def read_folders(root: Path) -> Listing:
    tops = _subfolders(root.absolute())
    splits = {folder: split_name(folder.name) for folder in tops}
    if not any(splits.values()):
        return _read_labels(root, {root.absolute(): None})
    _refuse_loose_photos(root)
    if others := [folder for folder, split in splits.items() if not split and find_photos(folder)]:
        raise CzslError(f"{others[0]} lies beside the splits' folders. Move it into train, val or test.")
    return _read_labels(root, {folder: split for folder, split in splits.items() if split})


def _read_labels(root: Path, splits: dict[Path, str | None]) -> Listing:
    photos, empty, examples = [], [], {}
    for top, split in splits.items():
        _refuse_loose_photos(top)
        for outer in _subfolders(top):
            inner = _subfolders(outer)
            is_nested = any(map(find_photos, inner))
            if is_nested:
                _refuse_loose_photos(outer)
            for folder in inner if is_nested else [outer]:
                found = find_photos(folder)
                if deeper := [path for path in found if path.parent != folder]:
                    raise CzslError(f"{deeper[0]} lies too deep. {_LAYOUTS}")
                if found:
                    pair = (outer.name, folder.name) if is_nested else _pair(folder)
                    examples[is_nested] = (folder, *pair)
                    photos += [Photo(path, pair, split) for path in found]
                else:
                    empty.append(folder)
    if not photos:
        raise CzslError(f"{root} holds no photos. {_LAYOUTS}")
    if len(examples) > 1:
        log.warning("Only some folders are nested. %s is read as the state '%s' and the object '%s'.", *examples[True])
    return Listing(root, tuple(photos), empty_folders=tuple(empty))


def _pair(folder: Path) -> NamedPair:
    name = folder.name.strip()
    parts = name.split("__") if "__" in name else re.split(r"[_\s]+", name)
    if len(parts) == 2 and all(part.strip("_ ") for part in parts):
        return parts[0].strip("_ "), parts[1].strip("_ ")
    words = [word for word in re.split(r"[_\s]+", name) if word]
    if len(words) < 3:
        raise CzslError(f"The name of {folder} is not a state and an object. {_LAYOUTS}")
    state, obj = "_".join(words[: len(words) // 2]), "_".join(words[len(words) // 2 :])
    raise CzslError(
        f"The name of {folder} does not say where the state ends. Mark that with two underscores, "
        f"as in {state}__{obj}, or nest the folders, as in {state}/{obj}."
    )


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())


def _refuse_loose_photos(folder: Path) -> None:
    if loose := sorted(path for path in folder.iterdir() if is_photo(path.name) and path.is_file()):
        raise CzslError(f"{loose[0]} is in no pair's folder. {_LAYOUTS}")
