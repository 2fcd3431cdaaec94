"""Reads a data set from any of the forms that it may take."""

from pathlib import Path

from czsl_core.data.benchmark_reader import PAIR_LISTS, read_benchmark
from czsl_core.data.csv_reader import has_photos, read_csv, read_pairs
from czsl_core.data.dataset import Dataset, Listing
from czsl_core.data.folder_reader import read_folders
from czsl_core.data.split_file import SAVED_NAME, with_lasting_split, with_saved_split
from czsl_core.data.splitting import Holdout
from czsl_core.errors import CzslError
from czsl_core.types import StrPath


def load_dataset(source: StrPath) -> Dataset:
    """With its own splits, or those that training saved for it."""
    return Dataset.of(with_saved_split(read_listing(source)))


def load_for_training(source: StrPath, holdout: Holdout | None, seed: int, pairs_suffice: bool = False) -> Dataset:
    """Makes and saves a split where one is needed. With `pairs_suffice`, a CSV needs no photos."""
    path = Path(source)
    if pairs_suffice and path.is_file() and not has_photos(path):
        return Dataset.of(read_pairs(path))
    listing = read_listing(path)
    if pairs_suffice and all(photo.split for photo in listing.photos):
        return Dataset.of(with_saved_split(listing))
    return Dataset.of(with_lasting_split(listing, holdout, seed))


def read_listing(source: StrPath) -> Listing:
    path = Path(source)
    if path.is_file():
        return read_csv(path)
    if not path.exists():
        raise CzslError(f"{path} does not exist. Give a CSV file or a folder of photos.")
    if (path / PAIR_LISTS).is_dir():
        return read_benchmark(path)
    try:
        return read_folders(path)
    except CzslError as error:
        tables = sorted(table for table in path.glob("*.csv") if not table.name.endswith(SAVED_NAME))
        raise CzslError(f"{error} Did you mean {tables[0]}?" if tables else str(error)) from None
