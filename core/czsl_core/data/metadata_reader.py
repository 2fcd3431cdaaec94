"""Reads Hugging Face's image folders: a `metadata.csv` or `metadata.jsonl` at the top, or in each split's folder."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

from czsl_core.data.csv_reader import read_csv
from czsl_core.data.csv_table import find_header
from czsl_core.data.dataset import SPLITS, Fault, Listing, Photo, split_name
from czsl_core.data.label_checks import cell_fault
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_photos
from czsl_core.io.text import read_text

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")


def find_metadata(root: Path) -> dict[Path, str | None]:
    """Map each of a folder's metadata files to the split of its photos, which is None for a file at the top."""
    splits: dict[Path, str | None] = {}
    for folder in _split_folders(root):
        splits |= {folder / name: split_name(folder.name) for name in METADATA_NAMES if (folder / name).is_file()}
    return splits or {root / name: None for name in METADATA_NAMES if (root / name).is_file()}


def has_labels(file: Path) -> bool:
    """Tell whether a metadata file names states or objects. One that has only captions, say, leaves them to folders."""
    text = read_text(file)
    if file.suffix == ".jsonl":
        return re.search(r'"(state|object)"\s*:', text) is not None
    for column in ("state", "object"):
        with contextlib.suppress(CzslError):
            return find_header(file, text, (column,)).has(column)
    return False


def read_metadata(root: Path) -> Listing:
    """Read a dataset whose metadata files give `file_name`, `state` and `object`. A split's folder sets the split."""
    files = find_metadata(root)
    described = {file.parent for file in files}
    for folder in _split_folders(root):
        if described.isdisjoint({root, folder}) and find_photos(folder):
            raise CzslError(f"{folder} has no {' or '.join(METADATA_NAMES)}, so its photos have no labels. Add one.")

    photos: list[Photo] = []
    faults: list[Fault] = []
    for file, split in files.items():
        listing = read_csv(file) if file.suffix == ".csv" else _read_json_lines(file)
        photos += [dataclasses.replace(photo, split=split or photo.split) for photo in listing.photos]
        faults += listing.faults
    return Listing(root, tuple(dict.fromkeys(photos)), faults=tuple(faults))


def _split_folders(root: Path) -> list[Path]:
    return sorted(folder for folder in root.iterdir() if split_name(folder.name) and folder.is_dir())


def _read_json_lines(path: Path) -> Listing:
    photos = []
    faults = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            raise CzslError(f"{where} is not valid JSON.") from None
        match row:
            case {"file_name": str(image), "state": str(state), "object": str(obj)} if state.strip() and obj.strip():
                group = None if row.get("group") is None else str(row["group"])
                split = split_name(str(row.get("split")))
            case _:
                raise CzslError(f"{where} needs one text under each of file_name, state and object.")
        if row.get("split") and not split:
            raise CzslError(f"{where}: the split is '{row['split']}'. Use one of {', '.join(SPLITS)}.")
        if fault := cell_fault(where, (state, obj)):
            faults.append(fault)
        else:
            photos.append(Photo(path.absolute().parent / image, (state, obj), split, group))
    return Listing(path, tuple(photos), faults=tuple(faults))
