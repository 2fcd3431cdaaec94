"""The public benchmarks' sizes and the papers' test results. None of these was measured by this project.

Sizes and HPL's rows are from Wang, Yang, Wei and Deng, "Hierarchical Prompt Learning for Compositional Zero-Shot
Recognition", Tables 1 to 5. The other rows are from Rao, Guo, Li and Chen, arXiv 2501.10695, Tables 1 and 2.
"""

from czsl_core.data.benchmark_reader import PAIR_LISTS
from czsl_core.data.dataset import Dataset
from czsl_core.vocabulary import label_key

_COUNT_NAMES = (
    "states",
    "objects",
    "train pairs",
    "train photos",
    "val seen pairs",
    "val unseen pairs",
    "val photos",
    "test seen pairs",
    "test unseen pairs",
    "test photos",
)
# The published sizes, under the keys that `checks.count` gives.
COUNTS = {
    "mit-states": dict(zip(_COUNT_NAMES, (115, 245, 1262, 30338, 300, 300, 10420, 400, 400, 12995), strict=True)),
    "ut-zappos": dict(zip(_COUNT_NAMES, (16, 12, 83, 22998, 15, 15, 3214, 18, 18, 2914), strict=True)),
    "c-gqa": dict(zip(_COUNT_NAMES, (413, 674, 5592, 26920, 1252, 1040, 7280, 888, 923, 5098), strict=True)),
}
_FOLDER_PREFIXES = {"mit-states": "mitstates", "ut-zappos": "utzap", "c-gqa": "cgqa"}

# In percent, with CLIP ViT-L/14: closed-world best HM, closed-world AUC, open-world best HM, open-world AUC.
FIGURES: dict[str, dict[str, tuple[float, float, float, float]]] = {
    "mit-states": {
        "zero-shot": (26.1, 11.0, 12.8, 3.0),
        "coop": (29.8, 13.5, 12.3, 2.8),
        "csp": (36.3, 19.4, 17.4, 5.7),
        "hpl": (37.3, 20.2, 19.8, 6.9),
        "hgrl": (40.2, 23.3, 22.3, 8.7),
    },
    "ut-zappos": {
        "zero-shot": (15.6, 5.0, 11.2, 2.2),
        "coop": (34.6, 18.8, 28.9, 13.2),
        "csp": (46.6, 33.0, 38.9, 22.7),
        "hpl": (48.2, 35.0, 40.2, 24.6),
        "hgrl": (59.0, 46.8, 51.0, 37.5),
        "hgrl-no-gavr": (52.1, 39.4, 47.0, 33.0),
        "hgrl-no-word-graph": (55.5, 43.1, 50.1, 36.4),
        "hgrl-no-dgp": (52.8, 40.4, 48.5, 35.0),
        "hgrl-no-gape": (55.5, 43.4, 49.6, 36.0),
    },
    "c-gqa": {
        "zero-shot": (8.6, 1.4, 4.0, 0.3),
        "coop": (17.1, 4.4, 5.5, 0.7),
        "csp": (20.5, 6.2, 6.9, 1.2),
        "hpl": (22.4, 7.2, 7.5, 1.37),
        "hgrl": (34.6, 16.3, 15.2, 4.5),
        "hgrl-no-gavr": (28.9, 11.7, 12.5, 3.2),
        "hgrl-no-word-graph": (32.1, 14.4, 13.8, 3.9),
        "hgrl-no-dgp": (31.3, 13.8, 13.6, 3.7),
        "hgrl-no-gape": (33.3, 15.1, 13.5, 3.9),
    },
}


def identify(dataset: Dataset) -> str | None:
    """Recognize a public benchmark, by its numbers of states and objects or else by its folder's name.

    Args:
        dataset: Any dataset. Only one in the benchmarks' layout can be a benchmark.

    Returns:
        The benchmark's key in `COUNTS` and `FIGURES`, or None.
    """
    if not (dataset.source / PAIR_LISTS).is_dir():
        return None
    sizes = (len(dataset.vocabulary.states), len(dataset.vocabulary.objects))
    for name, counts in COUNTS.items():
        if sizes == (counts["states"], counts["objects"]):
            return name
    folder_name = label_key(dataset.source.resolve().name)
    alphanumeric = "".join(filter(str.isalnum, folder_name))
    for name, prefix in _FOLDER_PREFIXES.items():
        if alphanumeric.startswith(prefix):
            return name
    return None
