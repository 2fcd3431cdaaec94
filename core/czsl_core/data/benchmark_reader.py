"""Reads the folder layout of the public benchmarks MIT-States, UT-Zappos and C-GQA, without torch."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, NoReturn

from czsl_core.data.dataset import SPLITS, Listing, Photo
from czsl_core.errors import CzslError, first_line
from czsl_core.io.text import read_text
from czsl_core.types import NamedPair
from czsl_core.vocabulary import pair_key

PAIR_LISTS = "compositional-split-natural"  # the subfolder that has each split's list of pairs
_METADATA = f"metadata_{PAIR_LISTS}.t7"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


def read_benchmark(folder: Path) -> Listing:
    """Read a folder that contains the images, the pair lists and the `.t7` metadata file.

    Rows marked `NA`, and rows whose pair is in no list, are left out.
    """
    listed = {name: read_pair_list(folder / PAIR_LISTS / f"{name}_pairs.txt") for name in SPLITS}
    known_pairs = {pair_key(pair) for pairs in listed.values() for pair in pairs}
    # UT-Zappos as downloaded has its photos under other names, until a script copies them into images/.
    is_raw_zappos = (folder / "_images").is_dir() and not (folder / "images").is_dir()
    image_folder = folder.absolute() / ("_images" if is_raw_zappos else "images")
    image_key = "_image" if is_raw_zappos else "image"

    metadata = folder / _METADATA
    photos = []
    for number, row in enumerate(_read_t7(metadata), start=1):
        try:
            pair = _dots_to_spaces(row["attr"], row["obj"])
            split = row["set"]
            image = image_folder / row[image_key]
        except (KeyError, TypeError, AttributeError):
            raise CzslError(f"{metadata}: row {number} needs text under {image_key}, attr, obj and set.") from None
        if row["attr"] == "NA" or split == "NA" or pair_key(pair) not in known_pairs:
            continue
        if split not in SPLITS:
            raise CzslError(f"{metadata}: row {number} has the set {split!r}. Use one of {', '.join(SPLITS)}.")
        photos.append(Photo(_as_downloaded(image), pair, split))
    return Listing(folder, tuple(photos), listed)


def read_pair_list(path: Path) -> list[NamedPair]:
    """Read a text file with one "state object" on each line. Dots inside a name stand for spaces."""
    pairs = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        words = line.split()
        if len(words) == 2:
            pairs.append(_dots_to_spaces(*words))
        elif words:
            raise CzslError(
                f"{path}, line {number}: expected a state and an object, with dots for spaces "
                f"inside a name, but found '{line}'."
            )
    return pairs


def _as_downloaded(image: Path) -> Path:
    """Find a photo of MIT-States, whose folders have a space where its metadata has an underscore."""
    if image.parent.is_dir():
        return image
    spaced = image.parent.parent / image.parent.name.replace("_", " ")
    return spaced / image.name if spaced.is_dir() else image


def _dots_to_spaces(state: str, obj: str) -> NamedPair:
    return state.replace(".", " "), obj.replace(".", " ")


class _PlainUnpickler(pickle.Unpickler):
    """Builds only lists, dicts, strings and numbers, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        """Refuse every class and function, since looking one up is a pickle's only way to run code."""
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and only plain data is read")


def _read_t7(path: Path) -> list[Any]:
    """Read the list that `torch.save` wrote, in either of its formats."""
    if not path.is_file():
        raise CzslError(f"{path} is missing. It comes with the benchmark's splits.")
    try:
        rows = _load_zip_format(path) if zipfile.is_zipfile(path) else _load_legacy_format(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CzslError(f"{path} cannot be read: {first_line(error)}. Download it again.") from error
    if not isinstance(rows, list):
        raise CzslError(f"{path} must contain a list of rows, not a {type(rows).__name__}.")
    return rows


def _load_zip_format(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as member:
            return _PlainUnpickler(member, encoding="utf-8").load()


def _load_legacy_format(path: Path) -> Any:
    """Read the fourth pickle in the file. The first three are a magic number, a version and the system's details."""
    with path.open("rb") as file:
        if _PlainUnpickler(file).load() != _TORCH_MAGIC:
            raise ValueError("torch.save did not write it")
        for _ in range(2):
            _PlainUnpickler(file, encoding="utf-8").load()
        return _PlainUnpickler(file, encoding="utf-8").load()
