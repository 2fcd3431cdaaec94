"""Reads a data set from any of the forms that it may take."""

from pathlib import Path

from czsl_core.dataset import Dataset
from czsl_core.errors import CzslError
from czsl_core.files import StrPath
from czsl_core.readers.benchmark import PAIR_LISTS, read_benchmark
from czsl_core.readers.table import has_photos, read_csv, read_pairs


def load_dataset(source: StrPath, pairs_suffice: bool = False) -> Dataset:
    """Read a CSV file, or a folder in the public benchmarks' layout. With `pairs_suffice`, a CSV needs no photos."""
    path = Path(source)
    if path.is_file():
        return read_pairs(path) if pairs_suffice and not has_photos(path) else read_csv(path)
    if not path.exists():
        raise CzslError(f"{path} does not exist. Give a CSV file or a benchmark's folder.")
    if (path / PAIR_LISTS).is_dir():
        return read_benchmark(path)
    tables = sorted(path.glob("*.csv"))
    advice = f"Did you mean {tables[0]}?" if tables else "Give a CSV file or a benchmark's folder."
    raise CzslError(f"{path} is not a data set: it has no {PAIR_LISTS} folder. {advice}")
