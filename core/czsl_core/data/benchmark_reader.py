"""The layout of MIT-States, UT-Zappos and C-GQA."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, NoReturn

from czsl_core.data.dataset import SPLITS, Listing, Photo
from czsl_core.errors import CzslError, first_line
from czsl_core.io.text import read_text
from czsl_core.types import NamedPair
from czsl_core.vocabulary import pair_key

PAIR_LISTS = "compositional-split-natural"
_METADATA = f"metadata_{PAIR_LISTS}.t7"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


def read_benchmark(folder: Path) -> Listing:
    listed = {name: read_pair_list(folder / PAIR_LISTS / f"{name}_pairs.txt") for name in SPLITS}
    known = {pair_key(pair) for pairs in listed.values() for pair in pairs}
    path = folder / _METADATA
    # UT-Zappos as downloaded has its photos under other names, until a script copies them into images/.
    images, key = ("_images", "_image") if _is_raw_zappos(folder) else ("images", "image")
    photos = []
    for number, row in enumerate(_read_t7(path), start=1):
        try:
            pair, split = _spelt(row["attr"], row["obj"]), row["set"]
            image = folder.absolute() / images / row[key]
        except (KeyError, TypeError, AttributeError):
            raise CzslError(f"{path}: row {number} needs text under {key}, attr, obj and set.") from None
        if row["attr"] == "NA" or split == "NA" or pair_key(pair) not in known:
            continue
        if split not in SPLITS:
            raise CzslError(f"{path}: row {number} has the set {split!r}. Use one of {', '.join(SPLITS)}.")
        photos.append(Photo(image, pair, split))
    return Listing(folder, tuple(photos), listed)


def read_pair_list(path: Path) -> list[NamedPair]:
    pairs = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        words = line.split()
        if len(words) == 2:
            pairs.append(_spelt(*words))
        elif words:
            raise CzslError(
                f"{path}, line {number}: expected a state and an object, with dots for spaces "
                f"inside a name, but found '{line}'."
            )
    return pairs


def _is_raw_zappos(folder: Path) -> bool:
    return (folder / "_images").is_dir() and not (folder / "images").is_dir()


def _spelt(state: str, obj: str) -> NamedPair:
    return state.replace(".", " "), obj.replace(".", " ")


class _PlainUnpickler(pickle.Unpickler):
    """Builds lists, dicts, strings and numbers only. A pickle can run code only through a class."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and only plain data is read")


def _read_t7(path: Path) -> list[Any]:
    """What `torch.save` wrote, in its zip form or its older one, without torch."""
    if not path.is_file():
        raise CzslError(f"{path} is missing. It comes with the benchmark's splits.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                with archive.open(name) as member:
                    rows = _PlainUnpickler(member, encoding="utf-8").load()
        else:
            with path.open("rb") as file:
                if _PlainUnpickler(file).load() != _TORCH_MAGIC:
                    raise ValueError("torch.save did not write it")
                _protocol, _system, rows = (_PlainUnpickler(file, encoding="utf-8").load() for _ in range(3))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CzslError(f"{path} cannot be read: {first_line(error)}. Download it again.") from error
    if not isinstance(rows, list):
        raise CzslError(f"{path} must hold a list of rows, not a {type(rows).__name__}.")
    return rows
