"""Small data sets on disk. Their files are images only where a test needs that."""

import itertools

GRID = list(itertools.product(("red", "blue", "navy blue"), ("dress", "hat", "track pants", "shoe")))


def touch(root, *names):
    """Each file gets bytes of its own."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(name), encoding="utf-8")
    return root


def unsplit_csv(folder, pairs=GRID, each=6, group=None):
    rows = [(f"{i}-{n}.jpg", *pair) for i, pair in enumerate(pairs) for n in range(each)]
    touch(folder, *(row[0] for row in rows))
    lines = [",".join([*row, group(number) if group else ""]) for number, row in enumerate(rows)]
    (folder / "labels.csv").write_text("\n".join(["image,state,object,group", *lines, ""]))
    return folder / "labels.csv"


def assignments(dataset):
    return {
        path.name: (*dataset.vocabulary.name(label), name)
        for name, split in dataset.splits.items()
        for path, label in zip(split.paths, split.labels, strict=True)
    }
