"""Measures the compressed scorers at the size of C-GQA's open world: speed, memory and top-1 agreement.

python -m benchmarks.scripts.scorer_scaling RUN DATA GLOVE.txt
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.data import load_dataset
from czsl_core.data.public_benchmarks import COUNTS
from czsl_core.io.tensors import map_arrays, save_arrays
from czsl_core.io.text import read_text
from czsl_core.isolation import isolated
from czsl_core.memory import resident_mb
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, label_key
from czsl_runtime.backends.onnx_cpu import CpuScorer
from czsl_runtime.bundle import MATRICES
from czsl_runtime.calibration import calibrate
from czsl_runtime.scoring.confidence import GRAPH_TOP_K
from czsl_runtime.scoring.pair_matrix import ScorerForm
from czsl_runtime.scoring.scorer import Fusion, Scorer
from czsl_runtime.timing import measure_interleaved

_BATCH_SIZE = 32
# A memory-mapped matrix becomes resident only as it is read, so memory is measured after this many photos.
_PHOTOS_BEFORE_MEMORY = 100
# The forms that are timed. A shortlist needs log space.
_FUSIONS: dict[ScorerForm, Fusion] = {
    "dense": Fusion("probability", pair_queries=2, primitives=True),
    "int8": Fusion("probability", pair_queries=2, primitives=True),
    "shortlist": Fusion("log", pair_queries=1, primitives=True),
}


def agreement(run_folder: Path, data: Path, words: Path, sizes: tuple[int, int]) -> dict[str, Any]:
    """Measure each compressed scorer's top-1 agreement with the dense one, on the test photos.

    The GloVe file `words` pads the vocabulary to `sizes` states and objects, so the run's method must be able to
    encode new words. The unseen bias and the shortlist's length come from validation.
    """
    from czsl_export.inference.extend_vocabulary import load_with_vocabulary
    from czsl_export.quantization.scorer_compression import compress
    from czsl_train.run import Run
    from czsl_train.training.features import FeatureSource

    run = Run.open(run_folder)
    model = load_with_vocabulary(run, _pad_vocabulary(run.record.vocabulary, words, sizes))
    validation = run.validation()
    photos = load_dataset(data).split("test").paths
    features = FeatureSource(model, run.record.config)
    features.prepare((), photos)
    batches = np.array_split(features.queries(photos), math.ceil(len(photos) / _BATCH_SIZE))

    dense, _ = calibrate(model.build_scorer(model.vocabulary.all_pairs()), run.calibration_photos())
    dense_top = _top_columns(partial(dense.rank, top_k=1), batches)
    result: dict[str, Any] = {"pairs": len(dense.pairs), "width": dense.width, "photos": len(photos)}
    forms: tuple[ScorerForm, ...] = ("fp16", "int8", "shortlist")
    for form in forms:
        scorer, _ = compress(dense, form, validation.queries)
        with tempfile.TemporaryDirectory() as folder:
            _write_scorer(Path(folder), scorer)
            top = _top_columns(CpuScorer(Path(folder), scorer), batches)
        result[form] = float((top == dense_top).mean())
    result["shortlist_length"] = scorer.shortlist
    return result


def speed(sizes: tuple[int, int], width: int, shortlist: int, seconds: float) -> dict[str, Any]:
    """Measure each scorer's latency and memory at batch 1, on random embeddings of `sizes` states and objects.

    The baseline, `two_products`, is a matrix product and a softmax for each of HGRL's two pair queries. Its memory is
    not measured.
    """
    from czsl_export.quantization.scorer_compression import factorised

    random = np.random.default_rng(0)
    states, objects = sizes
    shapes = {"pairs": (states * objects, width), "states": (states, 5, width), "objects": (objects, 5, width)}
    matrices = {name: random.standard_normal(shape, np.float32) / width**0.5 for name, shape in shapes.items()}
    queries = random.standard_normal((1, 4, width), np.float32)

    calls: dict[str, Callable[[], object]] = {"two_products": lambda: _two_products(matrices["pairs"], queries[0])}
    memory: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as root:
        for form, fusion in _FUSIONS.items():
            scorer = _synthetic_scorer(sizes, form, matrices, shortlist)
            if form != "dense":
                scorer = factorised(scorer, form)
            folder = Path(root) / form
            folder.mkdir()
            _write_scorer(folder, scorer)
            memory[form] = isolated(_measure_memory, folder, sizes, form, shortlist)
            calls[form] = partial(_open_scorer(folder, sizes, form, shortlist), queries[:, -fusion.queries :])
        latencies = measure_interleaved(calls, seconds)

    baseline = latencies["two_products"].median
    return {
        name: {"ms": latency.median, "speed_up": baseline / latency.median, **memory.get(name, {})}
        for name, latency in latencies.items()
    }


def _top_columns(rank: Callable[[Array], Sequence[Array]], batches: Sequence[Array]) -> Array:
    """Find each photo's best column [N], where `rank` gives a batch's best scores and their columns."""
    top = []
    for batch in batches:
        _, columns = rank(batch)
        top.append(columns[:, 0])
    return np.concatenate(top)


def _two_products(matrix: Array, queries: Array) -> int:
    first = _softmax(matrix @ queries[0])
    second = _softmax(matrix @ queries[1])
    return int((first + second).argmax())


def _softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max())
    return exponentials / exponentials.sum()


def _measure_memory(folder: Path, sizes: tuple[int, int], form: ScorerForm, shortlist: int) -> dict[str, float]:
    """Measure how much a new process grows by opening and using the scorer. The system can reclaim mapped pages."""
    import onnxruntime  # noqa: F401

    before = resident_mb()
    width = map_arrays(folder / MATRICES)["states"].shape[2]
    scorer = _open_scorer(folder, sizes, form, shortlist)
    random = np.random.default_rng(1)
    photos = 1 if form == "dense" else _PHOTOS_BEFORE_MEMORY
    for _ in range(photos):
        scorer(random.standard_normal((1, _FUSIONS[form].queries, width), np.float32))
    return {f"{kind}_mb": megabytes - before[kind] for kind, megabytes in resident_mb().items()}


def _open_scorer(folder: Path, sizes: tuple[int, int], form: ScorerForm, shortlist: int) -> CpuScorer:
    """Open a scorer as a bundle would: dense matrices are read, and the others are mapped."""
    matrices = map_arrays(folder / MATRICES)
    if form == "dense":
        matrices = {name: matrix.copy() for name, matrix in matrices.items()}
    return CpuScorer(folder, _synthetic_scorer(sizes, form, matrices, shortlist))


def _synthetic_scorer(sizes: tuple[int, int], form: ScorerForm, matrices: dict[str, Array], shortlist: int) -> Scorer:
    """Make an open-world scorer whose words are numbers, and whose pairs are all unseen."""
    states, objects = sizes
    vocabulary = Vocabulary(tuple(map(str, range(states))), tuple(map(str, range(objects))))
    pairs = vocabulary.all_pairs()
    seen = np.zeros(len(pairs), dtype=bool)
    return Scorer(_FUSIONS[form], vocabulary, pairs, seen, matrices, shortlist=shortlist)


def _write_scorer(folder: Path, scorer: Scorer) -> None:
    from czsl_export.graph.scorer import write_scorer_graphs

    save_arrays(folder / MATRICES, scorer.matrices)
    write_scorer_graphs(folder, scorer, GRAPH_TOP_K)


def _pad_vocabulary(vocabulary: Vocabulary, glove_file: Path, sizes: tuple[int, int]) -> Vocabulary:
    """Add words of a GloVe file, drawn at random."""
    known = set(map(label_key, vocabulary.states + vocabulary.objects))
    words = [line.partition(" ")[0] for line in read_text(glove_file).splitlines()]
    unused = [word for word in words if word.isalpha() and word not in known]
    shuffled = np.random.default_rng(0).permutation(unused).tolist()
    states = (*vocabulary.states, *shuffled)[: sizes[0]]
    objects = (*vocabulary.objects, *reversed(shuffled))[: sizes[1]]
    return Vocabulary(states, objects)


if __name__ == "__main__":
    # The child process that measures memory must find its function under the module's real name.
    from . import scorer_scaling

    cgqa_sizes = (COUNTS["c-gqa"]["states"], COUNTS["c-gqa"]["objects"])
    run_path, data_path, words_path = map(Path, sys.argv[1:])
    agreed = agreement(run_path, data_path, words_path, cgqa_sizes)
    timed = scorer_scaling.speed(cgqa_sizes, width=768, shortlist=agreed["shortlist_length"], seconds=3)
    print(json.dumps({"agreement": agreed, "speed": timed}, indent=1))
