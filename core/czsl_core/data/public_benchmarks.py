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

# In percent, with CLIP ViT-L/14, by benchmark, method and world: best seen, best unseen, best HM and AUC.
FIGURES: dict[str, dict[str, dict[str, tuple[float | None, ...]]]] = {
    "mit-states": {
        "zero-shot": {"closed": (30.2, 46.0, 26.1, 11.0), "open": (30.1, 14.3, 12.8, 3.0)},
        "coop": {"closed": (34.4, 47.6, 29.8, 13.5), "open": (34.6, 9.3, 12.3, 2.8)},
        "csp": {"closed": (46.6, 49.9, 36.3, 19.4), "open": (46.3, 15.7, 17.4, 5.7)},
        "hpl": {"closed": (47.5, 50.6, 37.3, 20.2), "open": (46.4, 18.9, 19.8, 6.9)},
        "hgrl": {"closed": (51.8, 53.0, 40.2, 23.3), "open": (51.4, 21.1, 22.3, 8.7)},
    },
    "ut-zappos": {
        "zero-shot": {"closed": (15.8, 49.1, 15.6, 5.0), "open": (15.7, 20.6, 11.2, 2.2)},
        "coop": {"closed": (52.1, 49.3, 34.6, 18.8), "open": (52.1, 31.5, 28.9, 13.2)},
        "csp": {"closed": (64.2, 66.2, 46.6, 33.0), "open": (64.1, 44.1, 38.9, 22.7)},
        "hpl": {"closed": (63.0, 68.8, 48.2, 35.0), "open": (63.4, 48.1, 40.2, 24.6)},
        "hgrl": {"closed": (73.2, 73.6, 59.0, 46.8), "open": (73.2, 59.6, 51.0, 37.5)},
        "hgrl-no-gavr": {"closed": (None, None, 52.1, 39.4), "open": (None, None, 47.0, 33.0)},
        "hgrl-no-word-graph": {"closed": (None, None, 55.5, 43.1), "open": (None, None, 50.1, 36.4)},
        "hgrl-no-dgp": {"closed": (None, None, 52.8, 40.4), "open": (None, None, 48.5, 35.0)},
        "hgrl-no-gape": {"closed": (None, None, 55.5, 43.4), "open": (None, None, 49.6, 36.0)},
    },
    "c-gqa": {
        "zero-shot": {"closed": (7.5, 25.0, 8.6, 1.4), "open": (7.5, 4.6, 4.0, 0.3)},
        "coop": {"closed": (20.5, 26.8, 17.1, 4.4), "open": (21.0, 4.6, 5.5, 0.7)},
        "csp": {"closed": (28.8, 26.8, 20.5, 6.2), "open": (28.7, 5.2, 6.9, 1.2)},
        "hpl": {"closed": (30.8, 28.4, 22.4, 7.2), "open": (30.1, 5.8, 7.5, 1.37)},
        "hgrl": {"closed": (44.6, 41.9, 34.6, 16.3), "open": (44.6, 11.8, 15.2, 4.5)},
        "hgrl-no-gavr": {"closed": (None, None, 28.9, 11.7), "open": (None, None, 12.5, 3.2)},
        "hgrl-no-word-graph": {"closed": (None, None, 32.1, 14.4), "open": (None, None, 13.8, 3.9)},
        "hgrl-no-dgp": {"closed": (None, None, 31.3, 13.8), "open": (None, None, 13.6, 3.7)},
        "hgrl-no-gape": {"closed": (None, None, 33.3, 15.1), "open": (None, None, 13.5, 3.9)},
    },
}


def identify(dataset: Dataset) -> str | None:
    """Find a public benchmark's key in `COUNTS` and `FIGURES`, or return None for any other dataset.

    It must be in the benchmarks' layout, and is recognized by its numbers of states and objects or its folder's name.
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
