"""A data set's counts and faults."""

from dataclasses import dataclass

from czsl_benchmarks.published import COUNTS, identify
from czsl_core.dataset import Dataset
from czsl_core.files import StrPath
from czsl_core.readers import load_dataset


@dataclass(frozen=True)
class Inventory:
    """`published` holds the counts that the papers give, if the data is the public `benchmark`."""

    counts: dict[str, int]
    benchmark: str | None
    published: dict[str, int] | None
    faults: tuple[str, ...]


def check(data: StrPath) -> Inventory:
    dataset = load_dataset(data)
    counts, benchmark = count(dataset), identify(dataset)
    published, faults = COUNTS.get(benchmark or ""), []
    for name, split in dataset.splits.items():
        if missing := [path for path in split.paths if not path.is_file()]:
            faults.append(f"{len(missing)} {name} photos do not exist, starting with {missing[0]}.")
    for name, expected in (published or {}).items():
        if counts[name] != expected:
            faults.append(f"It has {counts[name]} {name}, and {benchmark} as published has {expected}.")
    return Inventory(counts, benchmark, published, tuple(faults))


def count(dataset: Dataset) -> dict[str, int]:
    vocabulary, train = dataset.vocabulary, dataset.splits["train"]
    counts = {"states": len(vocabulary.states), "objects": len(vocabulary.objects)}
    counts |= {"train pairs": len(train.pairs), "train photos": len(train.paths)}
    for name in ("val", "test"):
        split = dataset.splits[name]
        seen = int((vocabulary.locate(split.pairs, train.pairs) >= 0).sum())
        counts |= {f"{name} seen pairs": seen, f"{name} unseen pairs": len(split.pairs) - seen}
        counts[f"{name} photos"] = len(split.paths)
    return counts
