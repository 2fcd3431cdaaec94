"""Reads Hugging Face's image folders: a `metadata.csv` or `metadata.jsonl` at the top, or in each split's folder."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from czsl_core.data.csv_reader import read_csv
from czsl_core.data.dataset import Listing, Photo, split_name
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


def read_metadata(root: Path) -> Listing:
    """Read a dataset whose metadata files give `file_name`, `state` and `object`. A split's folder sets the split."""
    files = find_metadata(root)
    described = {file.parent for file in files}
    for folder in _split_folders(root):
        if described.isdisjoint({root, folder}) and find_photos(folder):
            raise CzslError(f"{folder} has no {' or '.join(METADATA_NAMES)}, so its photos have no labels. Add one.")

    photos: list[Photo] = []
    faulty_rows: list[str] = []
    for file, split in files.items():
        listing = read_csv(file) if file.suffix == ".csv" else Listing(file, tuple(_read_json_lines(file)))
        photos += [dataclasses.replace(photo, split=split or photo.split) for photo in listing.photos]
        faulty_rows += listing.faulty_rows
    return Listing(root, tuple(dict.fromkeys(photos)), faulty_rows=tuple(faulty_rows))


def _split_folders(root: Path) -> list[Path]:
    return sorted(folder for folder in root.iterdir() if split_name(folder.name) and folder.is_dir())


def _read_json_lines(path: Path) -> Iterator[Photo]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            raise CzslError(f"{path}, line {number} is not valid JSON.") from None
        match row:
            case {"file_name": str(image), "state": str(state), "object": str(obj)} if state.strip() and obj.strip():
                group = None if row.get("group") is None else str(row["group"])
                split = split_name(str(row.get("split")))
                yield Photo(path.absolute().parent / image, (state, obj), split, group)
            case _:
                raise CzslError(f"{path}, line {number} needs one text under each of file_name, state and object.")
