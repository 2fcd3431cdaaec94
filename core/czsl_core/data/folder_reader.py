"""Reads photos in folders named `state_object` or `state/object`, optionally inside or around the splits' folders."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from czsl_core.data.dataset import Fault, Listing, Photo, split_name
from czsl_core.data.label_checks import looks_swapped
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos, is_photo, subfolders, warn_of_skipped_files
from czsl_core.log import log
from czsl_core.types import NamedPair
from czsl_core.vocabulary import label_key, pair_key

_LAYOUT_ADVICE = "Put each photo in a folder named state_object, or in state/object."
_WORD_SEPARATOR = re.compile(r"[_\s]+")
# As in PlantVillage, which names the object first.
_OBJECT_FIRST_SEPARATOR = "___"
# What labelling tools and file managers call a folder that nobody has sorted yet.
_NO_LABEL = re.compile(r"(no[ _-]label|unlabell?ed|unsorted|(new|untitled) folder)( ?\(?\d+\)?)?")
_NEVER_A_STATE = re.compile(r"(data(set)?|image|photo|picture|archive|export)s?")
# Room for a state, an object, a split and what unzipping adds. It also ends a loop of links.
_MAX_DEPTH = 6


@dataclass(frozen=True)
class _Leaf:
    """A folder with no photos in subfolders, and those of the names on its path that are not yet accounted for."""

    folder: Path
    names: tuple[str, ...]
    photos: list[Path]
    split: str | None = None


def read_folders(root: Path, object_first: bool | None = None) -> Listing:
    """Read a dataset whose labels are the names of its folders. With no `object_first`, a doubtful order is a fault."""
    leaves = list(_leaves(root.absolute(), ()))
    filled = [leaf for leaf in leaves if leaf.photos]
    if not filled:
        raise CzslError(f"{root} holds no photos. {_LAYOUT_ADVICE}")
    photos = _unwrapped_photos(filled, object_first)
    warn_of_skipped_files(root)

    faults = []
    if object_first is None and looks_swapped({photo.pair for photo in photos}):
        state, obj = photos[0].pair
        message = f"{photos[0].path.parent} is read as the state '{state}' and the object '{obj}', which looks swapped."
        faults.append(Fault("order of names", f"{message} Say which with --object-first or --state-first."))
    # An empty folder beside the splits is no pair.
    has_splits_on_top = split_name(filled[0].names[0]) is not None
    empty = [leaf.folder for leaf in leaves if not leaf.photos and (leaf.names[1:] or not has_splits_on_top)]
    return Listing(root, tuple(photos), empty_folders=tuple(empty), faults=tuple(faults))


def _leaves(parent: Path, names: tuple[str, ...]) -> Iterator[_Leaf]:
    loose = sorted(path for path in parent.iterdir() if is_photo(path.name) and path.is_file())
    if loose:
        raise CzslError(f"{loose[0]} is in no pair's folder. {_LAYOUT_ADVICE}")
    for folder in subfolders(parent):
        photos = find_photos(folder)
        if _NO_LABEL.fullmatch(label_key(folder.name)):
            log.info("%s names no label, so its %d photos are left out", folder, len(photos))
        elif all(photo.parent == folder for photo in photos) or len(names) == _MAX_DEPTH:
            yield _Leaf(folder, (*names, folder.name), photos)
        else:
            yield from _leaves(folder, (*names, folder.name))


def _unwrapped_photos(leaves: Sequence[_Leaf], object_first: bool | None) -> list[Photo]:
    """Label the photos, looking through one folder around them all if what is inside is a dataset by itself."""
    top_names = {leaf.names[0] for leaf in leaves}
    if len(top_names) == 1 and not split_name(*top_names) and all(leaf.names[1:] for leaf in leaves):
        inside = [replace(leaf, names=leaf.names[1:]) for leaf in leaves]
        if _NEVER_A_STATE.fullmatch(label_key(*top_names)):
            return _unwrapped_photos(inside, object_first)
        with contextlib.suppress(CzslError):  # then that folder is a state
            photos = _unwrapped_photos(inside, object_first)
            pairs = {pair_key(photo.pair) for photo in photos}
            states, objects = (set(words) for words in zip(*pairs, strict=True))
            if 1 < min(len(states), len(objects)) < len(pairs):
                return photos

    leaves = _with_splits(leaves)
    pairs_by_folder = {leaf.folder: _pair(leaf, object_first) for leaf in leaves}
    _check_nesting(leaves, pairs_by_folder)
    return [Photo(path, pairs_by_folder[leaf.folder], leaf.split) for leaf in leaves for path in leaf.photos]


def _with_splits(leaves: Sequence[_Leaf]) -> Sequence[_Leaf]:
    """Take each folder's split from the first of its names or from the last, if the splits are named there."""
    on_top = {label_key(leaf.names[0]) for leaf in leaves if split_name(leaf.names[0])}
    beside = [leaf for leaf in leaves if not split_name(leaf.names[0])]
    if not beside:
        return [replace(leaf, names=leaf.names[1:], split=split_name(leaf.names[0])) for leaf in leaves]
    if on_top - {"valid"}:  # which may be a state
        raise CzslError(f"{beside[0].folder} is beside the split folders. Move it into train, val or test.")
    inside = {split_name(leaf.names[-1]) for leaf in leaves}
    is_railway = inside == {"train"} and not all(_WORD_SEPARATOR.search(" ".join(leaf.names[:-1])) for leaf in leaves)
    if None in inside or is_railway:
        return leaves
    return [replace(leaf, names=leaf.names[:-1], split=split_name(leaf.names[-1])) for leaf in leaves]


def _pair(leaf: _Leaf, object_first: bool | None) -> NamedPair:
    match leaf.names:
        case [first, second]:
            pass
        case [name]:
            first, second = _split_in_two(name, leaf.folder)
            if object_first is None:
                object_first = _OBJECT_FIRST_SEPARATOR in name
        case _:
            problem = "is nested too deep" if leaf.names else "is in no pair's folder"
            raise CzslError(f"{leaf.photos[0]} {problem}. {_LAYOUT_ADVICE}")
    return (second, first) if object_first else (first, second)


def _split_in_two(name: str, folder: Path) -> NamedPair:
    """Split a name at its double underscore, or between its only two words."""
    name = name.strip()
    parts = name.split("__") if "__" in name else _WORD_SEPARATOR.split(name)
    parts = [part.strip("_ ") for part in parts]
    if len(parts) == 2 and all(parts):
        return parts[0], parts[1]

    words = [word for word in _WORD_SEPARATOR.split(name) if word]
    if len(words) < 3:
        raise CzslError(f"In {folder}, {name} is not a state and an object. {_LAYOUT_ADVICE}")
    middle = len(words) // 2  # only a guess, for the example in the message
    state = "_".join(words[:middle])
    obj = "_".join(words[middle:])
    raise CzslError(
        f"In {folder}, {name} does not say where the state ends. Mark that with two underscores, "
        f"as in {state}__{obj}, or nest the folders, as in {state}/{obj}."
    )


def _check_nesting(leaves: Sequence[_Leaf], pairs: dict[Path, NamedPair]) -> None:
    """Refuse a nested folder that shares no word with the flat ones, since it may be a pair's day or item."""
    flat_words = {word for leaf in leaves if len(leaf.names) == 1 for word in pair_key(pairs[leaf.folder])}
    for leaf in leaves:
        state, obj = pairs[leaf.folder]
        may_be_pair = _WORD_SEPARATOR.search(leaf.names[0]) is not None
        if may_be_pair and flat_words and flat_words.isdisjoint(pair_key((state, obj))):
            raise CzslError(
                f"Only some folders are nested, so {leaf.folder} may not be the state '{state}' and the object "
                f"'{obj}'. If it is, name it {'__'.join(leaf.names)}. If not, move its photos up."
            )
